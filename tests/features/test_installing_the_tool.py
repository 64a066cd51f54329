"""Every way to get the tool runs the main job, from outside this repository."""

import shutil
import subprocess
import sys

import pytest

from standins.wheels import PURE
from standins.world import SCRIPTS, TOOL, Repo


@pytest.fixture
def waiting(real_world):
    """A clone whose nightly fits any Python, and needs no package."""
    upstream = real_world.project()
    clone = real_world.clone(upstream)
    upstream.publish(18, tags=(PURE,), requires=())
    return clone


def last_log(clone):
    return max(clone.path.glob("nightly/log/*/nightly.log")).read_text()


def main_job(clone, *launcher):
    clone.run("checkout", "-b", "work", launcher=launcher)
    assert "inflater: isal" in last_log(clone)
    assert clone.sees() == ("source 18", "cpu 18")
    return clone.run("status", "--check", launcher=launcher).stdout


def bare_python(world, executable=sys.executable):
    subprocess.run([executable, "-m", "venv", "--without-pip", world.root / "bare"], check=True)
    return world.root / "bare" / SCRIPTS / "python"


@pytest.mark.parametrize("pick", [min, max])
@pytest.mark.parametrize("installer", ["pip", "uv"])
def test_the_lone_file_borrows_packaging_on_the_oldest_and_the_newest_python(world, upstream, pythons, pick, installer):
    clone = world.clone(upstream)
    upstream.publish(18, tags=(PURE,))
    launcher = bare_python(world, pythons[pick(pythons)]), shutil.copy(TOOL, world.root)
    clone.run("checkout", "--installer", installer, launcher=launcher)
    assert "inflater: zlib" in last_log(clone)
    assert clone.python("import sys, torch; print(sys.version_info[1], torch.native())") == f"{pick(pythons)} cpu 18"
    upstream.publish(19, tags=(PURE,))
    for command in ("pull", "rollback", "status", "list"):
        clone.run(command, launcher=launcher)
    assert clone.sees() == ("source 18", "cpu 18")


@pytest.mark.posix
def test_with_nothing_to_borrow_it_says_what_to_install(world, clone):
    """A standard library without ensurepip, as Debian's is."""
    library = world.root / "stripped/lib" / f"python3.{sys.version_info.minor}"
    library.mkdir(parents=True)
    for path in type(library)(shutil.__file__).parent.iterdir():
        if path.name not in ("ensurepip", "site-packages"):
            (library / path.name).symlink_to(path)
    said = clone.run(
        "status", launcher=(bare_python(world), "-S", TOOL), env={"PYTHONHOME": str(world.root / "stripped")}, code=1
    ).stderr
    assert "apt install python3-venv" in said


@pytest.mark.real
def test_uv_run(real_world, waiting):
    assert "venv" in main_job(
        waiting, sys.executable, "-m", "uv", "run", "--python", sys.executable, shutil.copy(TOOL, real_world.root)
    )


@pytest.mark.real
@pytest.mark.parametrize("source", ["wheel", "git URL"])
def test_an_install_gives_the_command_nightly(real_world, waiting, source):
    copy = Repo(real_world, real_world.root / "project")
    copy.path.mkdir()
    copy.git("init")
    copy.commit({name: (TOOL.parent / name).read_bytes() for name in ("nightly.py", "pyproject.toml", "README.md")})
    target, uv = f"git+{copy.path.as_uri()}", [sys.executable, "-m", "uv", "--quiet"]
    if source == "wheel":
        subprocess.run([*uv, "build", "--wheel", copy.path], env=real_world.env, check=True)
        (target,) = copy.path.glob("dist/*.whl")
    python = bare_python(real_world)
    subprocess.run([sys.executable, "-m", "pip", "--python", python, "install", "-qq", target], check=True)
    main_job(waiting, python.with_name("nightly"))
    assert waiting.run("--help", launcher=[python.with_name("nightly")]).stdout.startswith("usage: nightly [")
