"""Without uv on PATH, its wheel comes from pip's index."""

import shlex
import shutil
import sys
from pathlib import Path

import pytest

from nightly import _DEV_TOOLS
from standins.world import day

pytestmark = pytest.mark.posix

UV = shutil.which("uv", path=Path(sys.executable).parent)
WORKING = f'exec {shlex.quote(str(UV))} "$@"'
FAILING = '[ "$1" = --version ]'


def release_uv(world, number="1.0", script=WORKING):
    world.release("uv", number, {f"uv-{number}.data/scripts/uv": f"#!/bin/sh\n{script}\n"})


@pytest.fixture(autouse=True)
def no_uv_on_path(world):
    world.hide_program("uv")


@pytest.mark.fast
def test_it_is_fetched_once_and_only_when_there_is_something_to_install(world, clone, upstream):
    release_uv(world, "0.9", "exit 1")
    release_uv(world, "1.0")
    release_uv(world, "2.0rc1", "exit 1")
    clone.run("checkout", "--dry-run")
    assert not world.pypi.asked("uv")
    assert "(with uv)" in clone.run("checkout").stderr
    world.pypi.requests.clear()
    second = world.clone(upstream, "second")
    assert "(with uv)" in second.run("checkout").stderr
    assert (second.installed()["dep"], world.pypi.asked("uv")) == ("1.0", [])
    assert "uv" not in second.installed()
    clone.run("cache", "prune")
    upstream.publish(19)
    clone.run("pull")
    assert not world.pypi.asked("uv")


@pytest.mark.parametrize(
    ("script", "env", "reason"),
    [
        (None, {}, "no wheel of it for this machine"),
        ("exit 9", {}, "does not run (exit status 9)"),
        (FAILING, {}, "uv failed"),
        (WORKING, {"PIP_KEYRING_PROVIDER": "import"}, "would ignore these settings of pip: keyring-provider"),
    ],
)
def test_pip_takes_over_and_says_why(world, clone, script, env, reason):
    if script:
        release_uv(world, script=script)
    said = clone.run("checkout", env=env).stderr
    assert reason in said.partition("Using pip, because")[2].partition("\n")[0]
    assert clone.installed()["dep"] == "1.0"


def test_pip_takes_over_when_only_tools_are_to_be_installed(world, tree):
    release_uv(world, script=FAILING)
    world.dev_tools = True
    world.release("pip", "25.1", {"pip_standin.py": ""})
    for name in _DEV_TOOLS:
        world.release(name, "1.0", {})
    assert "warning" not in tree.run("sync").stderr
    assert set(_DEV_TOOLS) <= set(tree.installed())


def test_a_wheel_with_the_wrong_hash_is_never_run(world, clone):
    release_uv(world)
    link = next(name for name in world.pypi.files if name.startswith("/files/uv-"))
    other = world.release("other", "1.0", {"uv-1.0.data/scripts/uv": f"#!/bin/sh\ntouch {world.root}/ran\n"})
    world.pypi.files[link] = other
    assert "was expected" in clone.run("checkout").stderr
    assert not (world.root / "ran").exists()


def test_a_chosen_installer_is_kept_to(world, clone):
    assert "could not be downloaded" in clone.refuses("checkout", "--installer=uv")
    release_uv(world, script=FAILING)
    assert "uv could not install" in clone.refuses("checkout", "--installer=uv")
    said = clone.run("checkout", "--installer=pip", "--date", day(18)).stderr
    assert ("(with pip)" in said, "uv" in said.split()) == (True, False)


def test_the_users_own_uv_hands_over_only_for_a_setting_that_it_lacks(world, clone):
    world.fake_program("uv", FAILING)
    assert "uv could not install" in clone.refuses("checkout", env={"PIP_PRE": "false"})
    assert "Using pip" in clone.run("checkout", env={"PIP_KEYRING_PROVIDER": "subprocess"}).stderr
