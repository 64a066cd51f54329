"""Which requirements are unmet, which tools a checkout asks for, and what becomes of those in the venv."""

from dataclasses import dataclass
from types import SimpleNamespace

import pytest
from packaging.markers import default_environment

import nightly

MARKERS = default_environment()
TORCH = nightly.project_named("torch")
CI_LIST = ".ci/docker/requirements-ci.txt"
LINTER = "tools/linter/adapters/ruff_linter.py"


@dataclass
class Package:
    name: str
    version: str
    requires: tuple = ()
    is_editable: bool = False
    is_users_editable: bool = False

    @property
    def metadata(self):
        return nightly.Metadata("".join(f"Requires-Dist: {text}\n" for text in self.requires))


def by_name(*packages):
    return {package.name: package for package in packages}


VENV = by_name(
    Package("a", "1", ("b>=2", "gone; extra == 'more'", "gone; python_version < '3'")),
    Package("b", "2.1rc1", ("a",)),
    Package("c", "1", ("a[more]",)),
    Package("triton", "0+mine", is_editable=True, is_users_editable=True),
    Package("torchvision", "1", ("torch==1", "scipy; extra == 'io'"), is_editable=True),
)


@pytest.mark.parametrize(
    ("wanted", "unmet"),
    [
        ("a a>1 B c gone", "a>1 c gone"),
        ("triton==3.8 triton-rocm==3.8", ""),  # the user's editable stands for any build of its source
        ("torchvision", ""),  # a checkout sees to its own requirements
        ("torchvision[io]", "torchvision[io]"),
    ],
)
def test_a_requirement_is_met_only_with_all_that_it_needs(wanted, unmet):
    assert nightly.unmet_requirements(wanted.split(), VENV, MARKERS) == unmet.split()


@pytest.mark.parametrize(
    ("wanted", "versions"),
    [("x", {"x": "2", "y": "2"}), ("x==1", {"x": "1", "y": "1"}), ("x==3", {"x": "2", "y": "2"})],
)
def test_a_replaced_package_comes_back_only_if_it_is_needed(wanted, versions):
    present = by_name(Package("x", "2", ("y==2",)), Package("y", "2"))
    spares = by_name(Package("x", "1", ("y==1",)), Package("y", "1"), Package("z", "1"))
    assert nightly.versions_of(nightly._fill_unmet_from(present, [wanted], spares, MARKERS)) == versions


def tools_of(files):
    """Those that differ from the tools of a checkout without such files."""

    def read(files):
        git = SimpleNamespace(read_files=lambda commit, paths: {path: files[path] for path in paths if path in files})
        return set(nightly._tools_of_checkout(SimpleNamespace(project=TORCH, git=git), "HEAD", MARKERS))

    return read(files) - read({})


@pytest.mark.parametrize(
    ("files", "tools"),
    [
        ({"requirements.txt": "spin\n", CI_LIST: "spin==1\nlibrosa==1\n"}, "spin==1"),
        ({"requirements.txt": "spin<2\n", CI_LIST: "spin==2\n"}, "spin<2"),
        ({"requirements.txt": "spin\n", "pyproject.toml": "[dependency-groups]\ndev = ['build']\n"}, "build"),
        ({"requirements.txt": "spin\n", "pyproject.toml": "[dependency-groups]\ndocs = ['build']\n"}, "spin"),
        ({"requirements.txt": "-r a/b.txt\n", "a/b.txt": "-r c.txt\n", "a/c.txt": "spin\n-r b.txt\n"}, "spin"),
        ({"requirements.txt": "-e .\nx @ https://index.test/x.whl\nx.tar.gz\nx; python_version < '3'\n"}, ""),
        ({CI_LIST: "ruff==1\n", ".lintrunner.toml": "init_command = ['ruff==2']\n"}, "ruff==1"),
        (
            {
                ".lintrunner.toml": f"command = ['uv', 'run', '--script', '{LINTER}']\n",
                LINTER: '# /// script\n# dependencies = [\n#   "ruff==1",\n# ]\n# ///\nHINT = ["pytest==1"]\n',
            },
            "ruff==1",
        ),
        ({"requirements.txt": "spin\n" + "-r requirements.txt\n" * 60}, "spin"),
        (
            {"tools/linter/adapters/s3_init_config.json": '"/mac/15.0.6/clang-tidy" "/linux64/17.0.6/clang-tidy"'},
            "clang-tidy<=17.0.6,>=17",
        ),
        ({"test/run_test.py": "import pkg_resources\nneeded = ['pytest-xdist']\n"}, "setuptools<82 pytest-xdist"),
    ],
)
def test_the_tools_that_a_checkout_asks_for(files, tools):
    assert tools_of(files) == set(tools.split())


def build_of(version):
    return nightly.Build(version, "cpu", "", (nightly.Wheel(f"torch-{version}-py3-none-any.whl", ""),))


def test_the_build_wins_over_a_tools_pin():
    tools = ["setuptools==1", "numpy<3", "ruff==1", "torch>=1", "torchvision"]
    assert nightly._tools_beside_build(TORCH, tools, ["setuptools>=2", "numpy"]) == ["numpy<3", "ruff==1"]


@pytest.mark.parametrize(
    ("installed", "mark", "last_time", "install", "keep", "warns"),
    [
        (None, None, "ruff==1", ["ruff==2"], [], False),
        ("2", "users", "ruff==1", [], ["ruff==2"], False),
        ("1", "requested", "ruff==1", ["ruff==2"], [], False),
        ("3", "users", "ruff==1", [], ["ruff==3"], True),
        ("3", "users", "ruff==2", [], ["ruff==3"], False),
    ],
)
def test_a_tool_follows_its_pin_unless_the_user_chose_a_version(
    monkeypatch, capsys, installed, mark, last_time, install, keep, warns
):
    monkeypatch.setattr(nightly, "log", nightly.Log())  # which gives each warning once
    dists = (
        {"ruff": SimpleNamespace(name="ruff", version=installed, is_ours=mark in ("requested", "requirement"))}
        if installed
        else {}
    )
    target = SimpleNamespace(tools=["ruff==2"], build=build_of("1"))
    plan = nightly._plan_tools(nightly.Receipt(tools=(last_time,)), target, dists, retry_failed=False)
    assert (plan.install, plan.keep, "keeping your" in capsys.readouterr().err) == (install, keep, warns)


@pytest.mark.parametrize(("version", "retry", "install"), [("1", False, []), ("1", True, ["x"]), ("2", False, ["x"])])
def test_a_tool_that_failed_is_tried_again_by_sync_or_with_another_build(version, retry, install):
    receipt = nightly.Receipt(build=build_of("1"), failed_tools=("x",))
    target = SimpleNamespace(tools=["x"], build=build_of(version))
    assert nightly._plan_tools(receipt, target, VENV, retry).install == install
