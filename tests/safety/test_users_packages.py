"""A package of the user's is not lost, and not broken in silence."""

import pytest

from standins.wheels import pack
from standins.world import version


def saved_libraries(tree):
    return [path.read_text() for path in tree.path.glob("nightly/saved/**/*.so")]


@pytest.mark.parametrize(
    ("name", "command"),
    [("torch", "sync"), ("torchvision", "pull"), ("dep", "pull"), ("unrelated", "sync --fresh -y")],
)
def test_one_from_a_file_is_not_removed_without_a_copy(world, tree, upstream, vision, name, command):
    vision.publish_on_torch(18)
    tree.run("sync", "--with", "torchvision")
    files = {f"{name}/__init__.py": "", f"{name}/_C.so": "hours of compiling"}
    tree.install("--no-deps", pack(world.root / "mine", name, "0.1+gitmine", files))
    world.release("dep", "2.0")
    upstream.publish(19, requires=("dep==2.0",))
    vision.publish_on_torch(19)
    assert "copies are in" in tree.run(*command.split()).stderr
    assert saved_libraries(tree) == ["hours of compiling"]


def test_one_that_is_installed_while_a_pull_fails_stays(world, tree, upstream):
    mine = pack(world.root / "mine", "mine", "1", {"mine.py": ""})
    world.release("more", "1")
    upstream.publish(19, native="unloadable", requires=("more",))
    world.pypi.fail("/simple/more/", times=1, then=lambda: tree.program("pip", "install", "--no-index", mine))
    tree.run("pull", code=1)
    assert (tree.installed()["mine"], tree.sees()) == ("1", ("source 18", "cpu 18"))


@pytest.mark.fast
def test_one_whose_requirement_a_pull_breaks_is_named_until_it_is_mended(world, tree, upstream):
    world.release("dep", "2.0")
    tree.install(world.release("trainer", "1", requires=["dep<2"]))
    tree.install("--no-deps", world.release("loose", "1", requires=["absent"]))
    upstream.publish(19, requires=("dep>=2",))
    said = tree.run("pull").stdout
    assert ("Your trainer 1 requires dep<2, and the venv has dep 2.0" in said, "loose" in said) == (True, False)
    tree.run("status", "--check", code=1)
    tree.run("run", "--", "python", "-c", "")
    tree.install(world.release("trainer", "2", requires=["dep"]))
    tree.run("status", "--check")


def test_a_nightly_companion_that_stays_behind_is_named_until_a_rollback(tree, upstream, vision):
    tree.install("--no-deps", vision.publish(18, requires=("torch>=2",)))
    upstream.publish(19)
    assert f"was built for another nightly than torch {version(19)}" in tree.run("pull").stdout
    tree.run("status", "--check", code=1)
    tree.run("rollback")
    tree.run("status", "--check")


def test_a_companion_of_the_same_name_and_another_hash_is_installed_again(world, tree, vision):
    for native in ("first", "second"):
        wheel = vision.publish(18, {}, native=native, requires=("torch",))
        world.unlist("torchvision")
        world.list_release(wheel, "/whl")
        world.index.files["/whl/nightly/cpu/torchvision/"] = world.pypi.files["/whl/torchvision/"].replace(
            "../..", world.pypi.url
        )
        world._links.pop((world.pypi, "/whl/torchvision/"))
        tree.run("sync", "--with", "torchvision")
        assert tree.python("import torchvision; print(torchvision.native())") == native
