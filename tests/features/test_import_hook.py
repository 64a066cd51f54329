"""In its venv the checkout wins, and an import says when the binaries may no longer fit."""

import pytest

from standins.world import version, write

OTHER = {"torch/__init__.py": "VALUE = 'another torch'\n"}


def imported(tree, **options):
    """The value that an import finds, and what it says."""
    done = tree.program("python", "-c", "import torch; print(torch.VALUE)", **options)
    return done.stdout.strip(), done.stderr


@pytest.mark.fast
def test_it_beats_pythonpath_and_the_current_folder(world, tree):
    write(world.root / "other", OTHER)
    assert imported(tree, env={"PYTHONPATH": str(world.root / "other")}) == ("source 18", "")
    assert imported(tree, cwd=world.root / "other") == ("source 18", "")


def test_type_checkers_find_a_plain_path(tree):
    assert (tree.site / "nightly-torch.pth").read_text() == f"{tree.path}\n"


def test_it_beats_a_second_torch_with_one_line_until_clean(world, tree):
    tree.install(world.release("torch", "2.0", OTHER))
    value, said = imported(tree)
    assert (value, said.count("\n"), "is not used; run `nightly.py sync`" in said) == ("source 18", 1, True)
    tree.run("clean")
    assert imported(tree) == ("another torch", "")


def test_it_steps_aside_once_the_checkout_is_uninstalled(tree):
    tree.program("pip", "uninstall", "-y", "torch")
    assert "No module named 'torch'" in imported(tree, check=False)[1]


@pytest.mark.parametrize("refs", ["files", "reftable"])
def test_it_says_when_head_has_left_the_build(world, tree, upstream, refs):
    if refs == "reftable":
        world.use_git("2.56")
        tree.git("refs", "migrate", "--ref-format=reftable")
    without_git = {"PATH": ""} if refs == "files" else {}
    tree.git("branch", "old")
    upstream.publish(19)
    tree.run("pull")
    tree.commit({"mine.txt": ""})
    tree.git("commit", "--amend", "-m", "Amended")
    tree.git("switch", "-c", "more")
    assert imported(tree, env=without_git)[1] == ""
    tree.git("switch", "old")
    assert "HEAD has moved, and the binaries may no longer fit it" in imported(tree, env=without_git)[1]
    assert tree.program("python", "-c", "import json").stderr == ""
    tree.run("run", "--", "python", "-c", "")
    assert imported(tree, env=without_git)[1] == ""


def test_it_says_when_a_native_change_is_not_compiled(tree):
    tree.commit({"torch/csrc/op.cpp": "// Mine\n"})
    tree.run("sync")
    assert "your changes to torch/csrc/op.cpp are not compiled; run `nightly.py build`" in imported(tree)[1]


def test_a_committed_version_py_is_not_taken_for_the_builds(tree, upstream):
    tree.commit({"torch/version.py": "__version__ = '2.9.0'\n"})
    assert f"gives its version as 2.9.0, and the build is {version(18)}" in tree.run("run", "--", "x", code=1).stderr
    upstream.publish(19)
    assert f"gives its version as 2.9.0, and the build is {version(19)}" in tree.refuses("pull")
