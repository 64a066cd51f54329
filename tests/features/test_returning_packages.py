"""What becomes of the venv's packages when a tree returns to a build, by `rollback` or by a hook."""

import subprocess
import sys

import pytest

from nightly import _DEV_TOOLS
from standins.world import day, version

WITHOUT_A_CACHE = ("--offline", "--installer", "pip")


def test_a_package_that_was_removed_and_installed_again_comes_back_whole(world, tree, upstream):
    """Nothing tells beforehand that the new `kernels` needs `helper` too."""
    world.release("helper", "1.0")
    for number in (19, 20):
        world.release("kernels", str(number), requires=["helper==1.0"])
        upstream.publish(number, requires=(f"kernels=={number}",))
        tree.run("pull", "--installer", "uv")
    tree.run("rollback", "--offline")
    assert tree.python("import helper, kernels; print(helper.VERSION, kernels.VERSION)") == "1.0 19"
    tree.run("status", "--check")


@pytest.mark.parametrize("by", ["rollback", pytest.param("hook", marks=pytest.mark.posix)])
def test_what_the_user_has_installed_since_stays(world, tree, upstream, by):
    for name in ("dep", "kernels", "loose", "added", "needless"):
        for number in ("1.0", "2.0", "3.0"):
            world.release(name, number)
    world.release("mine", "1.0", requires=["added"])
    upstream.publish(19, requires=("dep==1.0", "kernels==1.0", "loose==1.0"))
    tree.run("pull")
    upstream.publish(20, requires=("dep>=1.0", "kernels==2.0", "loose==2.0", "added", "needless"))
    tree.run("pull")
    tree.install("mine")
    tree.install_editable("kernels", "9.0")
    if by == "hook":
        tree.run("hooks", "install")
        tree.git("switch", "--detach", "HEAD^")
    else:
        tree.run("rollback", "--offline")
    installed = tree.installed()
    assert [installed.get(name) for name in ("kernels", "loose", "added", "needless")] == ["9.0", "1.0", "3.0", None]
    assert (tree.sees()[1], (tree.site / "_kernels.so").exists()) == ("cpu 19", True)


def test_a_build_of_triton_does_not_return_over_the_users_editable(world, tree, upstream):
    for number in (19, 20):
        world.release("triton-rocm", str(number), {"triton/__init__.py": "VERSION = 'theirs'"}, nightly="cpu")
        upstream.publish(number, requires=(f"triton-rocm=={number}",))
        tree.run("pull")
    tree.program("pip", "uninstall", "-y", "triton-rocm")
    tree.install_editable("triton", "9.0")
    tree.run("rollback")
    assert tree.python("import triton; print(triton.VERSION)") == "mine"


@pytest.mark.parametrize("command", ["rollback", "pull --without torchvision"])
def test_the_users_earlier_package_outlives_a_companion(world, tree, command):
    for name in ("pillow", "codecs"):
        world.release(name, "1.0")
    world.project("torchvision").publish(18, requires=(f"torch=={version(18, '')}", "pillow", "codecs"))
    tree.install("pillow")
    before = tree.installed()
    tree.run("pull", "--with", "torchvision")
    tree.run(*command.split())
    assert tree.installed() == before | ({} if command == "rollback" else {"codecs": "1.0"})


@pytest.mark.parametrize("helper", ["helper", "helper==1.0"])
def test_a_package_that_comes_back_keeps_what_it_needs(world, tree, upstream, helper):
    world.release("helper", "1.0")
    for number in ("1.0", "2.0"):
        world.release("lib", number, requires=[helper])
    tree.install("lib==1.0")
    before = tree.installed()
    upstream.publish(19, requires=("dep", "lib==2.0"))
    tree.run("pull")
    tree.run("rollback", *WITHOUT_A_CACHE)
    assert tree.installed() == before


def test_a_package_that_was_installed_since_keeps_the_version_that_it_needs(world, tree, upstream):
    world.release("dep", "2.0")
    world.release("mine", "1.0", requires=["dep>=2"])
    upstream.publish(19, requires=("dep>=2",))
    tree.run("pull")
    tree.install("mine")
    tree.run("rollback")  # to a build that takes any dep
    assert (tree.sees()[1], tree.installed()["dep"]) == ("cpu 18", "2.0")


def test_the_builds_pin_wins_over_the_users_version_without_an_index(world, tree, upstream):
    for number in (19, 20, 21):
        world.release("kernels", str(number))
    for number, text in ((19, "kernels==19"), (20, "kernels>=20")):
        upstream.publish(number, requires=(text,))
        tree.run("pull", "--installer", "pip")
    tree.install("kernels==20")
    tree.run("rollback", *WITHOUT_A_CACHE)
    assert tree.installed()["kernels"] == "19"


@pytest.fixture
def other_venv(world):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", world.root / "other"], check=True)
    return world.root / "other"


def test_what_both_builds_need_stays_in_a_venv_that_the_pull_moved_to(tree, upstream, other_venv):
    upstream.publish(19)
    tree.run("pull", "-p", other_venv, "--installer", "pip")
    before = tree.installed(venv=other_venv)
    tree.run("rollback", *WITHOUT_A_CACHE)
    assert tree.installed(venv=other_venv) == before | {"torch": version(18)}


@pytest.fixture
def tools(world):
    world.dev_tools = True
    for name in _DEV_TOOLS:
        world.release(name, "1")
    world.release("ruff", "2")
    world.release("pip", "25.1", {"pip_standin.py": ""})


@pytest.mark.posix
def test_a_hook_leaves_the_tools_and_the_extras_to_rollback(world, tree, upstream, tools):
    world.release("dep", "2.0")
    world.release("extra", "1.0")
    upstream.publish(19, requires=("dep==1.0",))
    tree.run("pull", "--no-dev-tools")
    before = tree.installed()
    upstream.publish(20, requires=("dep==2.0",))
    tree.run("pull", "--with", "extra", "--installer", "pip")
    tree.run("hooks", "install")
    after = tree.installed()
    assert {"ruff", "extra"} < after.keys()
    tree.git("switch", "--detach", upstream.commits[19])
    assert tree.installed() == after | {"torch": version(19), "dep": "1.0"}
    tree.git("switch", "work")
    assert tree.installed() == after
    tree.run("rollback", *WITHOUT_A_CACHE)
    assert tree.installed() == before


@pytest.mark.posix
@pytest.mark.parametrize("pin_moves", [False, True])
def test_a_hook_brings_back_the_users_package_that_the_pull_upgraded(world, tree, upstream, pin_moves):
    world.release("dep", "2.0")
    world.release("lib", "1.0", requires=["dep<2"])
    world.release("lib", "2.0", requires=["dep>=2"] if pin_moves else [])
    tree.install("lib==1.0")
    upstream.publish(19, requires=("dep==1.0",))
    tree.run("pull")
    before = tree.installed()
    upstream.publish(20, requires=("dep==2.0" if pin_moves else "dep==1.0", "lib>=2"))
    tree.run("pull", "--installer", "pip")
    tree.run("hooks", "install")
    tree.git("switch", "--detach", upstream.commits[19])
    assert tree.installed() == before
    tree.git("switch", "work")
    tree.run("rollback", *WITHOUT_A_CACHE)
    assert tree.installed() == before


def test_what_a_pull_added_to_one_venv_is_not_taken_from_another(world, tree, upstream, other_venv):
    world.release("extra", "1.0")
    tree.install("extra", venv=other_venv)
    upstream.publish(19, requires=("dep", "extra"))
    tree.run("pull")
    tree.run("sync", "-p", other_venv)
    tree.run("rollback")
    assert "extra" in tree.installed(venv=other_venv)


def test_the_users_version_of_a_tool_is_theirs_again_when_it_comes_back(world, tree, upstream, tools):
    world.release("ruff", "0.5")
    tree.commit({".ci/docker/requirements-ci.txt": "ruff==1\n"})
    tree.install("ruff==0.5")
    upstream.publish(19, requires=("dep", "ruff>=2"))
    tree.run("pull")
    tree.run("rollback")
    tree.run("sync", "--date", day(18))
    assert tree.installed()["ruff"] == "0.5"


@pytest.mark.parametrize("by", ["rollback", pytest.param("hook", marks=pytest.mark.posix)])
def test_what_the_user_upgrades_after_going_back_stays_on_the_way_forward(world, tree, upstream, by):
    for number in ("1.0", "2.0"):
        world.release("lib", number)
    tree.install("lib==1.0")
    upstream.publish(19, requires=("dep", "lib>=2"))
    tree.run("pull")
    tree.run("hooks", "install")

    def go_to(*place):
        if by == "hook":
            tree.git("switch", *place)
        else:
            tree.run("rollback")

    go_to("--detach", upstream.commits[18])
    world.release("lib", "3.0")
    tree.install("lib==3.0")
    go_to("work")
    assert (tree.sees()[1], tree.installed()["lib"]) == ("cpu 19", "3.0")


@pytest.mark.posix
def test_a_hook_keeps_a_newer_package_that_suits_the_older_build(world, tree, upstream):
    upstream.publish(19)
    tree.run("pull")
    world.release("dep", "2.0")
    upstream.publish(20, requires=("dep>=2",))
    tree.run("pull", "--installer", "pip")
    tree.run("hooks", "install")
    for number in (19, 18, 20):
        tree.git("switch", "--detach", upstream.commits[number])
        assert (tree.sees()[1], tree.installed()["dep"]) == (f"cpu {number}", "2.0")


@pytest.mark.posix
def test_a_rollback_needs_no_index_after_the_hooks_went_to_a_third_build_and_back(world, tree, upstream):
    tree.git("branch", "old")
    for number in (19, 20):
        world.release("kernels", str(number))
        upstream.publish(number, requires=("dep", f"kernels=={number}"))
        tree.run("pull", "--installer", "pip")
    tree.run("hooks", "install")
    tree.git("switch", "old")
    tree.git("switch", "work")
    tree.run("rollback", *WITHOUT_A_CACHE)
    assert (tree.sees()[1], tree.installed()["kernels"]) == ("cpu 19", "19")


def test_the_tools_follow_their_pins_after_a_visit_to_another_venv(tree, upstream, tools, other_venv):
    upstream.publish(19, {".ci/docker/requirements-ci.txt": "ruff==1\n"})
    tree.run("pull")
    tree.run("sync", "-p", other_venv)
    upstream.publish(20, {".ci/docker/requirements-ci.txt": "ruff==2\n"})
    tree.run("pull", "-p", "venv")
    assert tree.installed()["ruff"] == "2"
