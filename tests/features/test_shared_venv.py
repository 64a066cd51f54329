"""A torchvision checkout, or the user's own editable install, in the venv of a PyTorch tree."""

import re
import sys

import pytest

from standins.world import day, version


def join(world, vision, tree):
    beside = world.clone(vision, "vision")
    beside.run("checkout", "-b", "work", "-p", tree / "venv")
    return beside


def test_a_venv_shared_with_a_pytorch_tree(world, tree, upstream, vision):
    clone, venv = world.clone(vision, "vision"), tree / "venv"
    vision.publish_on_torch(18)
    upstream.publish(19)
    vision.publish_on_torch(19)
    clone.run("checkout", "-p", venv)
    where = "import torch, torchvision; print(torch.__file__, torchvision.__file__, torchvision.native())"
    assert tree.python(where) == f"{tree / 'torch/__init__.py'} {clone / 'torchvision/__init__.py'} cpu 18"
    assert f"run `nightly.py pull` in {clone.path}" in tree.run("pull").stderr
    assert f"goes with torch {version(18, '')}, and the venv has {version(19)}" in clone.status()["problems"][0]
    clone.run("pull")
    assert tree.sees("torchvision") == ("source 19", "cpu 19")
    assert "warning: torchvision" in clone.run("checkout", "--date", day(18)).stderr
    assert "keeping the venv" in clone.run("clean", "--all").stderr
    assert f"torch=={version(19)}" in (venv / "nightly-constraints.txt").read_text()
    tree.run("status", "--check")


@pytest.mark.parametrize(("compiles", "words"), [(True, "uses too"), (False, "lies in another checkout")])
def test_clean_all_keeps_the_venv_of_a_pytorch_that_was_cleaned(world, tree, vision, compiles, words):
    vision.publish_on_torch(18)
    beside = join(world, vision, tree)
    tree.run("clean")
    if compiles:
        tree.install_editable("torch", "2.15.0a0+git1234567")
    assert words in beside.run("clean", "--all").stderr
    assert (tree / "venv").exists()
    beside.run("clean", "--all", "-y")
    assert (tree / "venv").exists() == compiles


@pytest.mark.parametrize("command", ["pull", "pull --without torchvision", "sync", "rollback"])
def test_the_users_editable_takes_the_place_of_a_companion(tree, upstream, vision, command):
    vision.publish_on_torch(18)
    tree.run("pull", "--with", "torchvision")
    tree.install_editable("torchvision", "9.0")
    upstream.publish(19)
    vision.publish_on_torch(19)
    tree.run(*command.split())
    assert tree.installed()["torchvision"] == "9.0"


@pytest.mark.parametrize(("extra", "installer"), [("torchvision", "uv"), ("torchvision", "pip"), ("timm", "uv")])
def test_pytorch_pulls_first_although_an_extra_leads_to_the_checkout(world, tree, upstream, vision, extra, installer):
    world.release("timm", "1", requires=["torch", "torchvision"])
    world.release("dep", "2.0")
    vision.publish_on_torch(18)
    tree.run("sync", "--with", "torchvision")
    beside = join(world, vision, tree)
    tree.run("sync", "--with", extra)
    upstream.publish(19, requires=("dep==2.0",))
    vision.publish_on_torch(19)
    assert f"run `nightly.py pull` in {beside.path}" in tree.run("pull", "--installer", installer).stderr
    beside.run("pull")
    assert (tree.sees(), tree.sees("torchvision")) == (("source 19", "cpu 19"),) * 2
    assert (tree.status()["problems"], beside.status()["problems"]) == ([], [])


@pytest.mark.parametrize("stand_in", ["checkout", "editable"])
def test_a_rollback_brings_no_companion_back_over_a_checkout(world, tree, upstream, vision, stand_in):
    upstream.publish(19)
    for number in (18, 19):
        vision.publish_on_torch(number)
    tree.run("sync", "--with", "torchvision")
    tree.run("pull")
    if stand_in == "checkout":
        join(world, vision, tree)
    else:
        tree.install_editable("torchvision", "9.0")
    where = "import torchvision; print(torchvision.__file__)"
    before = tree.python(where)
    tree.run("rollback")
    assert (tree.sees()[1], tree.python(where)) == ("cpu 18", before)
    assert "pillow" in tree.installed()


def follow_advice(beside, said):
    command = re.search(rf"run `nightly.py (\w+)` in {re.escape(str(beside.path))}", said)[1]
    beside.run(command)


def test_sync_keeps_to_the_build_that_goes_with_pytorch(world, tree, upstream, vision):
    vision.publish_on_torch(18)
    beside = join(world, vision, tree)
    upstream.publish(19)
    vision.publish_on_torch(19, changes={})  # a day without a commit
    beside.run("sync")
    assert (beside.status()["date"], beside.status()["problems"]) == (str(day(18)), [])


def test_the_checkout_can_follow_pytorch_back(world, tree, upstream, vision):
    vision.publish_on_torch(18)
    upstream.publish(19)
    vision.publish_on_torch(19)
    tree.run("pull")
    beside = join(world, vision, tree)
    follow_advice(beside, tree.run("rollback").stderr)
    assert (tree.sees("torchvision"), beside.status()["problems"]) == (("source 19", "cpu 18"), [])


@pytest.mark.skipif(sys.platform == "darwin", reason="macOS has one variant")
def test_the_checkout_can_follow_pytorch_to_another_variant(world, tree, upstream, vision):
    upstream.publish(19, variants=("cpu", "cu130"))
    vision.publish_on_torch(19, variants=("cpu", "cu130"))
    tree.run("pull")
    beside = join(world, vision, tree)
    said = tree.run("sync", "--cuda").stderr
    assert "The build is for cpu" in beside.status()["problems"][0]
    follow_advice(beside, said)
    assert (tree.sees("torchvision")[1], beside.status()["problems"]) == ("cu130 19", [])


def test_a_checkout_that_pins_yesterdays_torch_is_in_step(world, tree, vision):
    vision.publish(19, requires=(f"torch=={version(18, '')}",))
    assert join(world, vision, tree).status()["problems"] == []
    assert "torchvision" not in tree.run("pull").stderr


def test_a_rollback_leaves_what_the_checkout_needs(world, tree, upstream, vision):
    upstream.publish(19)
    vision.publish_on_torch(19)
    tree.run("pull", "--with", "torchvision")
    join(world, vision, tree)
    tree.run("rollback")
    assert "pillow" in tree.installed()


@pytest.mark.parametrize("installer", ["pip", "uv"])
def test_a_first_extra_that_needs_the_checkout_comes_with_a_pull(world, tree, upstream, vision, installer):
    world.release("timm", "1", requires=["torch", "torchvision"])
    vision.publish_on_torch(18)
    beside = join(world, vision, tree)
    upstream.publish(19)
    tree.run("pull", "--with", "timm", "--installer", installer)
    assert tree.python("import timm, torchvision; print(torchvision.__path__[0])") == str(beside / "torchvision")
