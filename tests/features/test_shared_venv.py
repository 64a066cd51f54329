"""A torchvision checkout, or the user's own editable install, in the venv of a PyTorch tree."""

import pytest

from standins.world import day, version


def publish(project, number, **options):
    return project.publish(number, requires=(f"torch (=={version(number, '')})", "pillow"), **options)


@pytest.fixture
def vision(world):
    world.release("pillow", "1.0")
    return world.project("torchvision")


def join(world, vision, tree):
    beside = world.clone(vision, "vision")
    beside.run("checkout", "-b", "work", "-p", tree / "venv")
    return beside


def test_a_venv_shared_with_a_pytorch_tree(world, tree, upstream, vision):
    clone, venv = world.clone(vision, "vision"), tree / "venv"
    publish(vision, 18)
    upstream.publish(19)
    publish(vision, 19)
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
    publish(vision, 18)
    beside = join(world, vision, tree)
    tree.run("clean")
    if compiles:
        tree.install_editable("torch", "2.15.0a0+git1234567")
    assert words in beside.run("clean", "--all").stderr
    assert (tree / "venv").exists()
    beside.run("clean", "--all", "-y")
    assert (tree / "venv").exists() == compiles
