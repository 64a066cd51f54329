"""The development tools: which ones, at which versions, and whose choice counts."""

import shutil
import subprocess

import pytest

from nightly import _DEV_TOOLS
from standins.cutlass import Cutlass
from standins.wheels import PURE
from standins.world import SCRIPTS, TOOL, write

CI_LIST = ".ci/docker/requirements-ci.txt"
PYPROJECT = """\
[dependency-groups]
Lint_Tools = ["lintrunner ; platform_machine != 'nothing'", {include-group = "dev"}]
dev = [
    "spin<2",  # a comment
    "absent; python_version < '3'",
    {include-group = "lint-tools"},
]
"""


@pytest.fixture(autouse=True)
def tools(world):
    world.dev_tools = True
    for name in (*_DEV_TOOLS, "spin", "lintrunner", "pytest-xdist", "librosa"):
        for number in ("1", "2") if name in ("pytest", "ruff", "spin", "setuptools") else ("1",):
            world.release(name, number)
    world.release("pip", "25.1", {"pip_standin.py": ""})


def versions(tree, *names):
    installed = tree.installed()
    return [installed.get(name) for name in names]


@pytest.mark.parametrize("installer", ["pip", "uv"])
def test_the_dev_group_with_the_checkouts_pins(clone, upstream, installer):
    files = {
        "pyproject.toml": PYPROJECT,
        "requirements.txt": "librosa\n",
        CI_LIST: "librosa==1\npytest==1\n#Description: tests\npytest-xdist==1\nspin==2\n",
        ".lintrunner.toml": "init_command = [\n  # 'ruff==2',\n  'ruff==1', # sync\n  'pytest==2',\n]\n",
    }
    upstream.publish(19, files)
    assert "warning" not in clone.run("checkout", "--installer", installer).stderr
    names = ("spin", "lintrunner", "pytest", "pytest-xdist", "ruff", "pip", "librosa")
    assert versions(clone, *names) == ["1", "1", "1", "1", "1", "25.1", None]
    assert set(_DEV_TOOLS) <= set(clone.installed())


def test_the_linters_pins_in_the_inline_metadata_of_their_scripts(clone, upstream):
    script = "tools/linter/adapters/ruff_linter.py"
    metadata = '# /// script\r\n# dependencies = [\r\n#   "ruff==1",\r\n# ]\r\n# ///\r\nHINT = ["pytest==1"]\r\n'
    upstream.publish(19, {".lintrunner.toml": f"command = ['uv', 'run', '--script', '{script}']\n", script: metadata})
    clone.run("checkout")
    assert versions(clone, "ruff", "pytest", "parameterized") == ["1", "2", "1"]


@pytest.mark.linux
def test_a_pin_that_pips_extra_index_lacks(world, clone, upstream):
    world.list_release(world.release("ruff", "2"), "/extra")
    world.release(
        "uv", "1", {"uv-1.data/scripts/uv": f'#!/bin/sh\nexec {shutil.which("uv", path=world.env["PATH"])} "$@"\n'}
    )
    world.hide_program("uv")
    upstream.publish(19, {CI_LIST: "ruff==1\n"})
    said = clone.run("checkout", env={"PIP_EXTRA_INDEX_URL": f"{world.pypi.url}/extra"}).stderr
    assert ("(with uv)" in said, versions(clone, "ruff")) == (True, ["1"])


def test_the_oldest_python_reads_the_group_too(world, clone, upstream, pythons):
    upstream.publish(19, {"pyproject.toml": PYPROJECT}, tags=(PURE,))
    subprocess.run([pythons[min(pythons)], "-m", "venv", "--without-pip", world.root / "bare"], check=True)
    clone.run("checkout", launcher=(world.root / "bare" / SCRIPTS / "python", TOOL))
    assert versions(clone, "spin") == ["1"]


def test_requirements_txt_is_read_as_data(world, clone, upstream):
    lines = [
        "\ufeff--index-url http://127.0.0.1:1/",
        "-r more/build.txt",
        "-r ../outside.txt",
        "-e .",
        f"librosa @ {world.pypi.url}/files/librosa-1-py3-none-any.whl",
        "librosa-1-py3-none-any.whl",
        "torch>=1.4",
        "  spin \\",
        "==1 --hash=sha256:00  ",
    ]
    files = {"requirements.txt": "\r\n".join(lines), "more/build.txt": "lintrunner  # why\n-r build.txt\n"}
    upstream.publish(19, files | {"test/run_test.py": 'import pkg_resources\nneeded = ["pytest-xdist"]\n'})
    world.release("setuptools", "82")
    assert "warning" not in clone.run("checkout").stderr
    assert versions(clone, "spin", "lintrunner", "librosa", "pytest-xdist", "setuptools") == ["1", "1", None, "1", "2"]


def test_the_build_wins_over_a_pin_and_a_pin_that_fails_is_a_warning(clone, upstream):
    upstream.publish(19, {CI_LIST: "setuptools==1\npytest==7\nruff==1\n"}, requires=("setuptools>=2",))
    assert "could not install these development tools: pytest==7;" in clone.run("checkout").stderr
    assert versions(clone, "setuptools", "pytest", "ruff") == ["2", "2", "1"]
    assert "Installing" not in clone.run("pull").stderr


def test_a_tool_that_will_not_install_is_a_warning(world, clone):
    page = world.pypi.files.pop("/simple/clang-tidy/")
    assert "could not install these development tools: clang-tidy;" in clone.run("checkout").stderr
    assert set(_DEV_TOOLS) - set(clone.installed()) == {"clang-tidy"}
    assert "Installing" not in clone.run("pull").stderr
    world.pypi.files["/simple/clang-tidy/"] = page
    clone.run("sync")
    assert "clang-tidy" in clone.installed()


@pytest.mark.fast
def test_tools_follow_their_pins_unless_the_user_chose_a_version(world, clone, upstream):
    upstream.publish(19, {CI_LIST: "pytest==1\nruff==1\n"})
    clone.run("checkout")
    world.release("ruff", "3")
    clone.install("ruff==3")
    assert "warning" not in clone.run("pull").stderr
    upstream.publish(20, {CI_LIST: "pytest==2\nruff==2\n"})
    assert "keeping your ruff 3" in clone.run("pull").stderr
    assert versions(clone, "pytest", "ruff") == ["2", "3"]
    clone.run("rollback")
    assert versions(clone, "pytest", "ruff") == ["1", "3"]
    world.release("pytest", "3")
    clone.install("pytest==3")
    clone.run("rollback")
    assert versions(clone, "pytest", "ruff") == ["3", "3"]


def test_a_broken_pyproject_falls_back_to_requirements_txt(clone, upstream):
    upstream.publish(19, {"pyproject.toml": "[dependency-groups]\n<<<<<<< HEAD\n", "requirements.txt": "spin\n"})
    assert "cannot read the dependency groups" in clone.run("checkout").stderr
    assert versions(clone, "spin") == ["2"]


@pytest.mark.parametrize("name", ["torchvision", "torchaudio"])
def test_the_neighbours_get_their_own_tools(world, upstream, name):
    project = world.project(name)
    clone = world.clone(project)
    upstream.publish(18)
    project.publish(18, {"requirements.txt": "torch\nspin==1\n"}, requires=("torch",))
    clone.run("checkout")
    assert versions(clone, "spin", "pytest") == ["1", "2"]


def test_cutedsl_gets_pytest_alone(world):
    cutlass = Cutlass(world)
    write(cutlass.path, {"requirements.txt": "spin\n"})
    cutlass.git("add", "requirements.txt")
    cutlass.tag("4.7.0")
    cutlass.release("4.7.0")
    dsl = world.clone(cutlass)
    dsl.run("prep-editable")
    assert versions(dsl, "pytest", "spin", "ruff") == ["2", None, None]
