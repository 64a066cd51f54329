"""Checking a pull request out runs and installs nothing that it brings."""

import sys

import pytest

from standins.world import PACKAGE, TOOL, write


@pytest.fixture
def marker(world):
    """A file that must not come into being."""
    path = world.root / "it has run"
    yield path
    assert not path.exists()


@pytest.fixture
def code(marker):
    return f"open({str(marker)!r}, 'w').close()\n"


def push(upstream, files):
    upstream.git("switch", "--detach", "main")
    write(upstream.path, files)
    for name in files:
        (upstream / name).chmod(0o755)
    upstream.git("add", "--force", "--", *files)
    upstream.git("update-ref", "refs/pull/7/head", upstream.commit({}))
    upstream.git("switch", "main")


@pytest.mark.fast
def test_nothing_of_it_is_imported_until_run(tree, upstream, marker, code):
    push(upstream, {"torch/__init__.py": PACKAGE.format(name="torch") + code})
    assert "Skipping the import check" in tree.run("checkout", "--pr", "7").stderr
    tree.run("checkout", "--pr", "7")
    tree.run("sync")
    assert not marker.exists()
    tree.run("run", "--", "python", "-c", "import torch")
    marker.unlink()


def test_the_tools_are_those_of_the_builds_commit(world, tree, upstream):
    world.dev_tools = True
    world.release("stranger", "1"), world.release("known", "1")
    upstream.publish(19, {"requirements.txt": "known\n"})
    push(upstream, {"requirements.txt": "stranger\n"})
    tree.run("checkout", "--pr", "7")
    assert {"known", "stranger"} & tree.installed().keys() == {"known"}


@pytest.mark.parametrize("installer", ["pip", "uv"])
def test_an_installer_does_not_import_it(world, tree, upstream, code, installer):
    push(upstream, {"sitecustomize.py": code})
    tree.run("checkout", "--pr", "7")
    world.release("more", "1")
    upstream.publish(19, requires=("more",))
    tree.run("checkout", "--pr", "7", "--installer", installer)
    assert (tree.site / "more").is_dir()


def test_its_settings_do_not_reach_the_installer(world, tree, upstream):
    theirs = world.root / "theirs"
    theirs.mkdir()
    wheel = world.release("more", "9", nightly="cu999")
    wheel.rename(theirs / wheel.name)
    push(upstream, {"uv.toml": f"find-links = [{str(theirs)!r}]\n"})
    tree.run("checkout", "--pr", "7")
    world.release("more", "1")
    upstream.publish(19, requires=("more",))
    tree.run("checkout", "--pr", "7")
    assert tree.installed()["more"] == "1"


@pytest.mark.parametrize("folder", ["venv/lib", "nightly/log", ".nightly-undo", "cache/v1"])
def test_git_writes_into_none_of_our_folders(tree, upstream, code, folder):
    push(upstream, {f"{folder}/theirs.pth": code})
    env = {"NIGHTLY_CACHE_DIR": str(tree / "cache")}
    said = tree.run("checkout", "--pr", "7", "--force", env=env, code=1).stderr
    assert f"has files in or over {folder.partition('/')[0]}," in said
    assert (tree.branch, (tree / folder / "theirs.pth").exists()) == ("work", False)


def test_nor_does_it_put_a_file_in_place_of_the_venv(tree, upstream):
    push(upstream, {"venv": ""})
    assert "has files in or over venv" in tree.refuses("checkout", "--pr", "7", "--force")


@pytest.mark.posix
def test_hooks_that_lie_in_the_tree_do_not_run(tree, upstream, marker):
    tree.git("config", "core.hooksPath", "hooks")
    script = f"#!/bin/sh\ntouch '{marker}'\n"
    push(upstream, dict.fromkeys(["hooks/post-checkout", "hooks/reference-transaction"], script))
    tree.run("checkout", "--pr", "7")
    assert (tree / "hooks/post-checkout").exists()


@pytest.mark.posix
def test_a_tool_that_lies_in_the_tree_takes_no_code_from_it(tree, upstream, code):
    upstream.publish(19, {"tools/nightly.py": TOOL.read_bytes()})
    tree.run("pull")
    late_imports = [f"tools/{name}.py" for name in sys.stdlib_module_names]
    push(upstream, {"tools/nightly.py": TOOL.read_bytes() + code.encode(), **dict.fromkeys(late_imports, code)})
    tracked = {"launcher": (sys.executable, tree / "tools/nightly.py")}
    tree.run("hooks", "install", **tracked)
    tree.run("checkout", "--pr", "7", **tracked)
    tree.git("switch", "work")
    assert (tree / ".git/nightly/program/nightly.py").read_bytes() == TOOL.read_bytes()
