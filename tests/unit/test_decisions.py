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
    assert nightly._corrected_tags(tags, is_free_threaded=True) == ["cp314-cp314t-linux", "cp314-none-linux"]


@pytest.mark.parametrize(("text", "size"), [("20GiB", 20 * 2**30), ("1TB", 10**12), (" 1.5 g", 1.5e9), ("7", 7)])
def test_sizes(monkeypatch, text, size):
    monkeypatch.setenv("NIGHTLY_CACHE_MAX_SIZE", text)
    assert nightly.Cache.size_limit() == size


@pytest.mark.parametrize(
    ("name", "text", "declares"),
    [
        ("at::native::gemv<short>", "namespace at::native {\ntemplate <class T>\nvoid gemv(T);", True),
        ("at::native::gemv", "namespace at {\nnamespace native {\n  vector<int>gemv();", True),
        ("at::native::AVX2::gemv", "namespace at::native { inline namespace CPU_CAPABILITY { void gemv();", True),
        ("torch::only::gemv", "HIDDEN_NAMESPACE_BEGIN(torch, only)\nvoid gemv();", True),
        ("c10::Pool::grow", "struct C10_API\n    Pool : Base {\n  void grow();", True),
        ("c10::Pool<int>::grow", "namespace c10 {\ntemplate <class T> class Pool;", True),
        ("c10::operator<<", "namespace c10 {\nostream& operator<<(ostream&, Type);", True),
        ("gemv", "void gemv();", True),
        ("at::native::gemv", "#include <ATen/native/A.h>\nnamespace at {\nstruct Iterator { void gemv(); };", False),
        ("at::native::gemv", "namespace at::native {\nvoid f() { Iterator::gemv(); it.gemv(); my_gemv(); }", False),
    ],
)
def test_which_files_may_declare_a_hidden_function(name, text, declares):
    assert nightly._Spelling.of(name, ["AVX2"]).may_be_declared_in(text) == declares


@pytest.mark.parametrize(
    ("line", "uses"),
    [
        ("void gemv(int n);", False),
        ("extern const int64_t gemv[MAXDIM];", False),
        ("extern float *gemv;", False),
        ("f(); // gemv", False),
        ("  gemv(1);", True),
        ("return gemv(1);", True),
        ("int n = gemv[0];", True),
        ("extern int sizes[gemv];", True),
        ("TORCH_API void gemv(int n);", True),
        ("extern TORCH_API int gemv;", True),
    ],
)
def test_which_lines_may_use_a_hidden_name(line, uses):
    assert ("gemv" in nightly._words_used("a.h", line)) == uses


@pytest.mark.parametrize(
    ("path", "libraries"),
    [
        ("c10/util/A.cpp", "c10"),
        ("c10/util/A.h", "c10 torch_cpu torch_cuda"),
        ("aten/src/ATen/native/native_functions.yaml", "c10 torch_cpu torch_cuda"),
        ("aten/src/ATen/native/mps/A.cpp", ""),
        ("aten/src/ATen/cuda/A.h", "torch_cuda"),
        ("torch/include/ATen/cuda/A.h", "torch_cuda"),
        ("c10/cuda/A.h", "torch_cuda"),
        ("caffe2/core/a.cc", "c10 torch_cpu torch_cuda"),
    ],
)
def test_which_libraries_may_have_a_files_code(path, libraries):
    recipe = nightly.project_named("torch").recipe
    names = ("c10", "torch_cpu", "torch_cuda")
    assert [name for name in names if nightly._may_be_part_of(recipe, f"lib{name}.so", path)] == libraries.split()


@pytest.mark.parametrize(
    ("symbol", "name", "is_shared"),
    [
        ("_ZN2at4gemvIfEEvT_", "at::gemv<float>", True),
        ("_ZN2at4gemvEf", "at::gemv", False),
        ("_ZNSt6vectorIiE5clearEv", "std::vector<int>::clear", False),
        ("_ZZN2at4gemvEfENKUlT_E_clIiEEDaS0_", "at::gemv(float)::{lambda(auto:1)#1}::operator()<int>", False),
    ],
)
def test_which_weak_functions_other_files_may_use(symbol, name, is_shared):
    assert nightly._is_shared_instance(symbol, name) == is_shared
