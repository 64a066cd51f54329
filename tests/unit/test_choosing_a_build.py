"""Which variant, wheel and extra packages a command line leads to. The mirror is a folder of pages."""

import argparse
from types import SimpleNamespace

import pytest
from packaging.markers import default_environment

import nightly
from nightly import Error, Hardware, Variant
from standins.server import page
from standins.world import day, version, write

TAG = "cp312-cp312-linux"
PYTHON = nightly.Python("python", [TAG], default_environment())
LAST_DAYS = {"cu92": -300, "cu140": -300} | dict.fromkeys(["cpu", "cu126", "cu130", "rocm7.14", "rocm10.0", "xpu"], 19)


def wheel_name(number, variant="cpu", tag=TAG):
    return f"torch-{version(number, variant)}-{tag}.whl"


@pytest.fixture
def mirror(tmp_path):
    pages = {f"{name}/torch/index.html": page([wheel_name(last, name)]) for name, last in LAST_DAYS.items()}
    # cu150 is listed, with no torch yet.
    write(tmp_path, pages | {"index.html": page(f"{name}/" for name in [*LAST_DAYS, "cu150", "sympy"])})
    http = nightly.Http(nightly.PipSettings({}), offline=False)
    return nightly.Mirror(http, tmp_path.as_uri(), "torch")


@pytest.mark.parametrize(
    ("family", "text", "variant"),
    [
        ("cuda", "", "cu130"),
        ("cuda", "12", "cu126"),
        ("cuda", "12.6", "cu126"),
        ("cuda", "126", "cu126"),
        ("cuda", "cu126", "cu126"),
        ("cuda", " CU126 ", "cu126"),
        ("rocm", "", "rocm10.0"),
        ("rocm", "7.14", "rocm7.14"),
        ("xpu", "", "xpu"),
    ],
)
def test_variants_are_discovered(mirror, capsys, family, text, variant):
    asked_for = nightly._variant_argument(family, "1.0", text)
    assert str(nightly._highest_variant(mirror, PYTHON, asked_for)) == variant
    assert "warning" not in capsys.readouterr().err


@pytest.mark.parametrize("text", ["rocm7.14", "latest", "12,6"])
def test_what_is_no_cuda_version(text):
    with pytest.raises(argparse.ArgumentTypeError, match="is not a version like 13"):
        nightly._variant_argument("cuda", "13", text)


def test_a_variant_for_another_python_is_passed_over_with_a_warning(mirror, tmp_path, capsys):
    write(tmp_path, {"cu130/torch/index.html": page([wheel_name(19, "cu130", "cp39-cp39-linux")])})
    assert str(nightly._highest_variant(mirror, PYTHON, Variant("cuda"))) == "cu126"
    assert "cu130 has no wheel for this Python and platform; taking cu126" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("smi", "amd", "variant", "reason"),
    [
        ("580.65.06, 9.0", "", "cu130", "driver 580.65.06, compute capability 9.0"),
        ("570.133.07, 8.6", "", "cu126", "cu130 needs driver 580"),
        ("580.65.06, 7.0", "", "cu126", "cu130 does not support compute capability 7.0"),
        ("580.65.06, 9.0\n580.65.06, 6.1", "", "cu126", "capability 6.1"),
        ("570.133.07, 12.0", "", "cpu", "cu126 does not support compute capability 12.0"),
        ("470.57.02, 3.7", "gfx942", "rocm10.0", "needs driver 525.60.13"),
        ("", "gfx000\ngfx1100", "rocm10.0", "AMD gfx1100"),
        ("", "gfx90c\ngfx1100", "rocm10.0", "AMD gfx1100, gfx90c"),
        ("", "gfx90c", "cpu", "not known to have kernels for gfx90c"),
    ],
)
@pytest.mark.linux
def test_what_auto_picks_and_why(mirror, tmp_path, smi, amd, variant, reason):
    hardware = Hardware.from_kernel(tmp_path, smi, amd)._replace(is_arm=False)
    best, reasons = hardware.best_variant(nightly.LINUX, mirror.current_variants)
    assert str(best) == variant
    assert reason in "; ".join([str(hardware), *reasons])


@pytest.fixture
def candidates():
    wheels = [nightly.Wheel.at(f"https://index.test/{wheel_name(number)}") for number in (20, 18)]
    return nightly.Candidates("the index", wheels, wheels)


@pytest.mark.parametrize("pinned", [version(18), version(18, "")])
def test_a_version_is_pinned_with_or_without_its_variant(candidates, pinned):
    assert candidates.of_version(pinned).version == version(18)


@pytest.mark.parametrize(("number", "nearest"), [(19, (18, 20)), (1, (18,)), (21, (20,))])
def test_a_day_without_a_build_names_the_nearest(candidates, number, nearest):
    with pytest.raises(Error) as refusal:
        candidates.of_day(day(number))
    assert f"The nearest: {', '.join(str(day(other)) for other in nearest)}." in refusal.value.remedy


def wanted_extras(earlier, added, removed=()):
    receipt = nightly.Receipt(build=SimpleNamespace(extras=earlier))
    workspace = SimpleNamespace(project=nightly.project_named("torch"), receipt=receipt)
    return nightly.Selection(extras=added).with_earlier_extras(workspace, removed).extras


@pytest.mark.parametrize(
    ("earlier", "added", "removed", "wanted"),
    [
        (["scipy"], [], [], ("scipy",)),
        (["scipy<2"], ["scipy"], [], ("scipy",)),
        (["rocm[devel]"], ["rocm[a]", "rocm[b]"], [], ("rocm[a,b]",)),
        (["scipy", "torchvision"], ["timm"], ["SciPy"], ("timm", "torchvision")),
    ],
)
def test_with_is_remembered_until_without(earlier, added, removed, wanted):
    assert wanted_extras(earlier, added, removed) == wanted


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("torch", "cannot add torch"),
        ("timm @ https://index.test/timm.whl", "cannot add timm"),
        ("timm; os_name == 'nt'", "cannot add timm"),
        ("torchvision==0.1", "the version of torchvision follows the build"),
    ],
)
def test_what_with_refuses(text, cause):
    with pytest.raises(Error, match=cause):
        wanted_extras([], [text])
