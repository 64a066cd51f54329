"""prep-editable, on small wheels of every layout."""

import subprocess
import sys

import pytest

from standins.cutlass import NAME, SOURCE, Cutlass, project_files
from standins.world import write


@pytest.fixture
def cutlass(world):
    cutlass = Cutlass(world)
    for version in ("4.3.5", "4.5.2", "4.7.0"):
        cutlass.tag(version)
        cutlass.release(version)
    return cutlass


@pytest.fixture
def dsl(world, cutlass):
    return world.clone(cutlass)


def placed(dsl):
    return {path.removeprefix(SOURCE) for path in dsl.git("ls-files", "--others", "-x", "__pycache__", SOURCE).split()}


def test_each_layout_in_turn_and_back_leaves_nothing_stale(dsl):
    common = {"VERSION.EDITABLE", "cutlass/_mlir/__init__.py"}
    flat = common | {"lib/libruntime.so", "lib/stubs/libruntime.so"}
    split = common | {
        "cu12/lib/libruntime.so",
        "cu12/lib/stubs/libruntime.so",
        "cutlass/_mlir/ir.cu12.so",
        "cutlass/helpers",
    }
    for version, flavour, files in (
        ("4.3.5", "only", flat),
        ("4.5.2", "cu13", flat),
        ("4.7.0", "cu12", split),
        ("4.3.5", "only", flat),
    ):
        dsl.git("switch", "--detach", f"v{version}")
        assert f"{version}, from include/cutlass/version.h" in dsl.run("prep-editable", cwd=dsl / "include").stderr
        assert dsl.sees("cutlass") == (f"source {version}", f"{flavour} {version}")
        assert (placed(dsl), dsl.git("status", "--porcelain")) == (files, "")
        assert {name: number for name, number in dsl.installed().items() if name != "pip"} == {
            NAME: f"{version}.dev0",
            "dep": "1.0",
        }
        dsl.run("status", "--check")


def test_an_edit_beside_the_package_takes_effect(dsl):
    dsl.run("prep-editable")
    write(dsl.path, {f"{SOURCE}helpers/__init__.py": "VALUE = 'edited'\n"})
    assert dsl.sees("cutlass")[0] == "edited"
    assert "No broken requirements" in dsl.program("pip", "check").stdout


def test_the_flavour_is_chosen_remembered_and_rolled_back(world, dsl):
    dsl.run("prep-editable", "--cuda", "13")
    assert not world.pypi.asked("cu12-4|qnx")
    assert dsl.run("prep-editable", "--offline").stdout.startswith("Already up to date.")
    dsl.run("prep-editable", "--cuda", "12")
    assert (dsl.sees("cutlass")[1], (dsl / f"{SOURCE}cu13").exists()) == ("cu12 4.7.0", False)
    dsl.run("rollback", "--offline")
    assert dsl.sees("cutlass")[1] == "cu13 4.7.0"
    assert "It has: cu12, cu13" in dsl.refuses("prep-editable", "--cuda", "11")
    dsl.run("clean")
    assert placed(dsl) == set()
    dsl.git("switch", "--detach", "v4.5.2")
    assert "leaves no choice" in dsl.run("prep-editable", "--cuda", "12").stderr


def test_status_notices_a_switch_of_tags(dsl):
    dsl.run("prep-editable")
    dsl.git("switch", "--detach", "v4.5.2")
    assert dsl.status()["problems"] == [
        "The checkout is at 4.5.2, and the wheels are of 4.7.0: run `nightly.py prep-editable`."
    ]


def test_a_tag_without_a_wheel_falls_back_to_the_pin(world, cutlass):
    cutlass.tag("4.7.1", pin="4.7.0")
    dsl = world.clone(cutlass)
    write(dsl.path, {f"{SOURCE}requirements.txt": f"\ufeff\r\n  {NAME} == 4.7.0 \r\n"})
    assert f"4.7.0, from {SOURCE}requirements.txt (4.7.1 has no wheel)" in dsl.run("prep-editable").stderr
    assert dsl.status()["commit"] == dsl.git("rev-parse", "v4.7.0")
    dsl.run("prep-editable", "--offline")
    dsl.run("status", "--check")


@pytest.mark.parametrize(
    ("header", "pin", "taken"),
    [("4.7.0", "4.8.0.dev0", "4.8.0.dev0"), ("4.8.0", "4.8.0.dev0", "4.8.0.dev0"), ("4.8.0", "4.7.0", "4.8.0")],
)
def test_between_tags_the_file_that_lags_does_not_count(dsl, cutlass, header, pin, taken):
    cutlass.release("4.8.0.dev0")
    cutlass.release("4.8.0")
    dsl.commit(project_files(header, pin))
    dsl.run("prep-editable")
    assert (dsl.status()["version"], dsl.status()["problems"]) == (taken, [])


def test_where_both_files_lag_the_versions_to_try_are_named(dsl, cutlass):
    cutlass.release("4.8.0.dev0")
    cutlass.release("4.8.0")
    dsl.commit({f"{SOURCE}helpers/__init__.py": "from cutlass._mlir import of_a_later_release\n"})
    assert "Try --wheel-version with: 4.8.0.dev0, 4.8.0." in dsl.refuses("prep-editable")


def test_a_later_release_that_was_chosen_between_tags_is_no_problem(dsl, cutlass):
    cutlass.release("4.8.0")
    dsl.commit({"README.md": "After the tag"})
    dsl.run("prep-editable", "--wheel-version", "4.8.0")
    assert dsl.status()["problems"] == []
    dsl.commit(project_files("4.6.0"))
    assert "The checkout is at 4.6.0" in dsl.status()["problems"][0]


def test_overrides(world, dsl, cutlass):
    cutlass.release("4.8.0.dev3")
    assert "warning: the checkout is at 4.7.0" in dsl.run("prep-editable", "--wheel-version", "4.8.0.dev3").stderr
    assert ((dsl / f"{SOURCE}VERSION.EDITABLE").read_text(), dsl.status()["commit"]) == ("4.8.0.dev4\n", dsl.head)
    root = cutlass.release("4.7.0")
    world.pypi.fail("cutlass", status=500)
    dsl.run("prep-editable", "--wheel", root, "--editable-version", "4.7.0+editable")  # its siblings lie beside it
    assert (dsl.installed()[NAME], dsl.sees("cutlass")[1]) == ("4.7.0+editable", "cu12 4.7.0")


def test_another_index(world, dsl):
    index, world.env["PIP_INDEX_URL"] = world.env["PIP_INDEX_URL"], f"{world.pypi.url}/empty"
    dsl.run("prep-editable", "--no-install", "--index-url", index, "--editable-version", "4.7.0+mine")
    (dsl / f"{SOURCE}VERSION.EDITABLE").unlink()
    dsl.run(*dsl.status()["problems"][0].split("`")[1].split()[1:])
    assert (dsl / f"{SOURCE}VERSION.EDITABLE").read_text() == "4.7.0+mine\n"
    assert "cutlass/helpers" in placed(dsl)
    assert (not (dsl / "venv").exists(), dsl.status()["venv"]) == (True, None)


def test_dry_run(dsl):
    assert "place 6 files" in dsl.run("prep-editable", "--dry-run").stdout
    assert placed(dsl) == set()


def test_an_installed_copy_with_a_path_file_is_removed(world, dsl):
    files = {
        "nvidia_cutlass_dsl/python_packages/cutlass/__init__.py": "",
        "a.pth": "nvidia_cutlass_dsl/python_packages",
    }
    old = world.release(f"{NAME}-libs-base", "4.4.0", files)
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", dsl / "venv"], check=True)
    dsl.install(old)
    assert f"Removing {NAME}-libs-base 4.4.0" in dsl.run("prep-editable").stderr
    assert dsl.sees("cutlass") == ("source 4.7.0", "cu12 4.7.0")


def test_leftovers_of_another_script_that_would_win(dsl):
    write(
        dsl.path, {f"{SOURCE}lib/libruntime.so": "stale", f"{SOURCE}cutlass/helpers/__init__.py": "VALUE = 'a copy'\n"}
    )
    assert f"{SOURCE}cutlass/helpers/__init__.py, {SOURCE}lib/libruntime.so" in dsl.refuses("prep-editable")
    dsl.run("prep-editable", "--force")
    assert dsl.sees("cutlass") == ("source 4.7.0", "cu12 4.7.0")


def test_bad_input(world, dsl, cutlass, upstream):
    assert "It has: 4.7.0, 4.5.2, 4.3.5" in dsl.refuses("prep-editable", "--wheel-version", "4.6.0")
    cutlass.release("4.8.0", tag="cp39-cp39-manylinux_2_28_aarch64")
    assert "manylinux_2_28_aarch64: cp39" in dsl.refuses("prep-editable", "--wheel-version", "4.8.0")
    for version, lacking, words in (
        ("4.8.1", "_mlir", "no cutlass/_mlir"),
        ("4.8.2", "lib/libruntime", "no runtime library"),
    ):
        cutlass.release(version, without=lacking)
        assert words in dsl.refuses("prep-editable", "--wheel-version", version)
    world.release(NAME, "5.0.0", {"elsewhere/cutlass/__init__.py": ""})
    assert "layout is unknown" in dsl.refuses("prep-editable", "--wheel-version", "5.0.0")
    assert "use prep-editable" in dsl.refuses("pull")
    assert "needs a checkout of CUTLASS" in world.clone(upstream, "torch").refuses("prep-editable")
    dsl.commit({"include/cutlass/version.h": None, f"{SOURCE}requirements.txt": None})
    assert "--wheel-version" in dsl.refuses("prep-editable")


def test_a_chosen_flavour_outlives_a_release_that_has_none(dsl):
    dsl.run("prep-editable", "--cuda", "13")
    for tag in ("v4.3.5", "v4.7.0"):
        dsl.git("switch", "--detach", tag)
        dsl.run("prep-editable")
    assert dsl.sees("cutlass")[1] == "cu13 4.7.0"


def test_a_placeholder_for_the_version_gets_a_warning(dsl):
    assert "placeholder" not in dsl.run("prep-editable").stderr
    with (dsl / f"{SOURCE}cutlass/__init__.py").open("a") as file:
        file.write('__version__ = "@CUTLASS_IR_WHEEL_RELEASE_VERSION@"\n')
    assert "has the placeholder '@CUTLASS" in dsl.run("prep-editable").stderr
