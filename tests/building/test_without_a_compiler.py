"""build, where it has nothing to compile."""

import pytest

from standins.world import write

pytestmark = [pytest.mark.fast, pytest.mark.linux]


def test_without_a_build_it_names_sync(clone):
    assert "run `nightly.py sync`" in clone.refuses("build")


def test_without_a_change_it_needs_no_compiler(tree):
    write(tree.path, {"torch/_C/__init__.pyi.in": ""})
    assert "no native source" in tree.run("build", env={"CXX": "no-such-c++"}).stdout


def test_another_project_is_refused(world, upstream, vision):
    upstream.publish(18)
    vision.publish_on_torch(18)
    clone = world.clone(vision, "vision")
    clone.run("checkout")
    assert "does not know how to compile torchvision" in clone.refuses("build")
