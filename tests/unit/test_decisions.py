"""Decisions that are plain functions."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from packaging.markers import default_environment

import nightly
from nightly import Hardware, Variant

MARKERS = default_environment()


@pytest.mark.parametrize(
    ("version", "variant", "day"),
    [
        ("2.15.0.dev20260820+cu126", "cu126", "2026-08-20"),
        ("2.6.0+cpu.cxx11.abi", "cpu", "None"),
        ("2.6.0+rocm6.2.4", "rocm6.2.4", "None"),
        ("2.10.0+rocm7.14.0a20260617", "rocm7.14", "2026-06-17"),
        ("2.15.0.dev20261301", "None", "None"),
    ],
)
def test_what_a_version_tells(version, variant, day):
    assert (str(Variant.of_version(version)), str(nightly.date_of(version))) == (variant, day)


def test_the_best_variant_and_why_not_a_better_one():
    offered = [Variant("cuda", (13, 0)), Variant("cuda", (12, 6)), Variant("rocm", (7, 14))]

    def best(hardware, system=nightly.LINUX):
        variant, reasons = hardware.best_variant(system, lambda kind: list(filter(kind.covers, offered)))
        return str(variant), reasons

    assert best(Hardware("580.1", ("6.1",))) == ("cu126", ["cu130 does not support compute capability 6.1"])
    assert best(Hardware(amd=("gfx942",))) == ("rocm7.14", [])
    assert best(Hardware(amd=("gfx942",)), nightly.WINDOWS) == ("cpu", [])
    assert best(Hardware(intel=("0000:03:00.0",))) == ("cpu", ["there is no current xpu build for this Python"])


def test_the_best_wheel_of_each_version():
    python = nightly.Python("python", ["cp312-cp312-linux", "py3-none-any"], MARKERS)
    names = ["9-py3-none-any", "9-cp312-cp312-linux", "10-1-py3-none-any", "10-2-py3-none-any", "11-cp39-cp39-linux"]
    wheels = [nightly.Wheel.at(f"https://index.test/torch-{name}.whl") for name in names]
    assert python.best_wheels(wheels) == [wheels[3], wheels[1]]
    ties = [
        nightly.Wheel.at(f"https://index.test/torch-{name}.whl")
        for name in ("9-py3-none-any", "9+cpu-cp312-cp312-linux")
    ]
    assert python.best_wheels(ties) == ties[::-1]


@given(st.integers(2, 40), st.data())
def test_narrowing_keeps_the_boundary_whatever_is_skipped(size, data):
    first_bad = data.draw(st.integers(1, size - 1))
    skipped = data.draw(st.sets(st.integers(1, size - 1))) - {size - 1}

    def verdict(item, steps_left):
        if item in skipped:
            return "skip"
        return "good" if item < first_bad else "bad"

    good, *between, bad = nightly._narrow(range(size), verdict)
    assert good < first_bad <= bad
    assert set(between) <= skipped
    assert not {good, bad} & skipped


@pytest.mark.parametrize(("capability", "on_x86", "on_arm"), [("7.5", True, False), ("8.0", True, True)])
def test_aarch64_has_its_own_compute_capabilities(capability, on_x86, on_arm):
    machines = [Hardware("580.1", (capability,), is_arm=is_arm) for is_arm in (False, True)]
    assert [not machine.objection_to(Variant("cuda", (13, 0))) for machine in machines] == [on_x86, on_arm]


@pytest.mark.parametrize("abi", ["cp314", "cp314t"])
def test_a_free_threaded_python_gets_its_own_tags_from_any_packaging(abi):
    tags = [f"cp314-{abi}-linux", "cp314-abi3-linux", "cp314-none-linux"]
    python = nightly._probed_python("python", tags, {}, "lib", is_free_threaded=True, wheel_folder="")
    assert python.tags == ("cp314-cp314t-linux", "cp314-none-linux")


@pytest.mark.parametrize(("text", "size"), [("20GiB", 20 * 2**30), ("1TB", 10**12), (" 1.5 g", 1.5e9), ("7", 7)])
def test_sizes(monkeypatch, text, size):
    monkeypatch.setenv("NIGHTLY_CACHE_MAX_SIZE", text)
    assert nightly.CACHE.size_limit == size


@pytest.mark.parametrize(
    ("source", "library", "families"),
    [
        ("c10/util/A.cpp", "libc10.so", "cpu cuda rocm xpu"),
        ("c10/cuda/A.cpp", "libc10_cuda.so", "cuda rocm"),
        ("c10/test/A.cpp", None, ""),
        ("aten/src/ATen/native/A.cpp", "libtorch_cpu.so", "cpu cuda rocm xpu"),
        ("aten/src/ATen/native/cuda/A.cu", "libtorch_cuda.so", "cuda rocm"),
        ("aten/src/ATen/native/mps/A.mm", None, ""),
        ("aten/src/ATen/hip/impl/A.cpp", None, "rocm"),
        ("torch/csrc/jit/codegen/cuda/interface.cpp core_sources", "libtorch_cpu.so", "cpu cuda rocm xpu"),
        ("torch/csrc/jit/python/init.cpp libtorch_python_core_sources", "libtorch_python.so", "cpu cuda rocm xpu"),
        ("torch/csrc/cuda/Module.cpp libtorch_python_cuda_sources", "libtorch_python.so", "cuda rocm"),
        ("torch/csrc/cuda/nccl.cpp", "libtorch_cuda.so", "cuda rocm"),
        ("torch/csrc/itt.cpp", "libtorch_python.so", "cpu cuda rocm xpu"),
        ("torch/csrc/profiler/stubs/itt.cpp", "libtorch_cpu.so", "cpu cuda rocm xpu"),
        ("aten/src/ATen/native/cuda/linalg/BatchLinearAlgebra.cpp", "libtorch_cuda_linalg.so", "cuda rocm"),
        ("build_variables.bzl", None, ""),
    ],
)
def test_which_library_and_which_builds_have_a_source(source, library, families):
    kind = nightly.project_named("torch").recipe.kind_of(source)
    assert (kind.library, kind.families) == (library, tuple(families.split()))
