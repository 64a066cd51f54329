"""checkout: from a clone to a working tree."""

import os

import pytest

from standins.world import Repo, version, write


def test_an_edit_shows_in_the_import(clone, upstream):
    done = clone.run("checkout", "-b", "fix")
    assert (clone.branch, clone.head) == ("fix", upstream.commits[18])
    assert version(18) in done.stdout
    assert upstream.commits[18][:12] in done.stdout
    assert clone.sees() == ("source 18", "cpu 18")
    assert clone.git("status", "--porcelain") == ""
    write(clone.path, {"torch/feature.py": "VALUE = 'edited'\n"})
    assert clone.sees() == ("edited", "cpu 18")


def test_without_a_branch_it_detaches(clone, upstream):
    clone.run("checkout")
    assert (clone.branch, clone.head) == ("", upstream.commits[18])
    assert clone.run("checkout").stdout.startswith("Already up to date.")


def test_works_from_a_subfolder_and_from_outside(world, clone):
    clone.run("checkout", cwd=clone / "torch/csrc")
    assert version(18) in clone.run("-C", clone.path, "status", cwd=world.root).stdout
    assert version(18) in clone.run("status", "-C", clone.path, cwd=world.root).stdout


@pytest.mark.parametrize(
    ("shell", "hint"),
    [
        ("/bin/zsh", "/activate\n"),
        ("/usr/bin/fish", "/activate.fish\n"),
        ("/bin/tcsh", "/activate.csh\n"),
        ("pwsh", "Activate.ps1'\n"),
    ],
)
def test_the_activation_hint_fits_the_shell(clone, shell, hint):
    assert clone.run("checkout", env={"SHELL": shell}).stdout.endswith(hint)


def test_bad_input_is_refused_before_any_download(world, clone):
    clone.git("branch", "taken")
    assert "taken exists already" in clone.refuses("checkout", "-b", "taken")
    assert "both taken/more and" in clone.refuses("checkout", "-b", "taken/more")
    for name in ("two words", "a..b", "--orphan", "@{-1}", "", "HEAD", "@"):
        assert "not a valid branch name" in clone.refuses("checkout", f"--branch={name}")
    assert "not a remote of this clone" in clone.refuses("checkout", "--remote=--upload-pack=x")
    write(clone.path, {"README.md": "Changed\n"})
    assert "uncommitted changes to README.md" in clone.refuses("checkout")
    assert "uncommitted changes to README.md" in clone.refuses("pull")
    assert not world.cdn.requests


def test_a_merge_in_progress_is_refused(world, clone):
    clone.git("switch", "-c", "side")
    clone.commit({"README.md": "Side\n"})
    clone.git("switch", "main")
    clone.commit({"README.md": "Main\n"})
    clone.git("merge", "side", check=False)
    assert "git merge --abort" in clone.refuses("checkout")
    assert not world.cdn.requests


def test_other_folders_are_refused(world):
    (world.root / "other").mkdir()
    other = Repo(world, world.root / "other")
    ceiling = {"GIT_CEILING_DIRECTORIES": str(world.root)}
    assert "not in a git checkout" in other.run("checkout", code=1, env=ceiling).stderr
    other.git("init")
    assert "not a checkout of a project" in other.run("checkout", code=1).stderr
    other.commit({"file": ""})
    assert "not a checkout of a project" in other.refuses("pull")
    assert "is not a folder" in other.run("-C", "nowhere", "status", code=1).stderr
    assert sorted(os.listdir(other.path)) == [".git", "file"]


def test_commits_on_a_detached_head_are_not_left_behind(clone, upstream):
    clone.run("checkout")
    clone.commit({"mine.txt": "work"})
    upstream.publish(19)
    assert "git branch NAME" in clone.refuses("checkout")
    clone.git("branch", "kept")
    clone.run("checkout")
    assert clone.head == upstream.commits[19]


def test_dry_run_prints_the_plan_and_changes_nothing(clone, upstream):
    before = clone.state()
    plan = clone.run("checkout", "-b", "fix", "--dry-run").stdout
    assert clone.state() == before
    assert not (clone / "nightly").exists()
    for line in (
        "create the venv",
        f"git switch to fix at {upstream.commits[18][:12]}",
        "install pip, dep",
        "place 4 files",
    ):
        assert line in plan
    assert "Placing 4 files" in clone.run("checkout", "-b", "fix").stderr
    assert "nothing to do" in clone.run("pull", "--dry-run").stdout


@pytest.mark.parametrize("locale", [{"LC_ALL": "C.UTF-8", "LANGUAGE": "de"}, {"LC_ALL": "C"}])
def test_odd_paths_and_a_foreign_git(world, upstream, locale):
    world.env |= locale | {"NIGHTLY_CACHE_DIR": str(world.root / "cäche dir")}
    clone = world.clone(upstream, "Zoë's py torch $x")
    upstream.publish(18, generated={"torch/include/größe [1].h": ""})
    clone.run("checkout", "-b", "größe")
    clone.commit({"torch/other.py": "OTHER = 1\n"})
    upstream.publish(19)
    clone.run("pull", "--installer", "pip")
    assert clone.sees() == ("source 19", "cpu 19")
    assert clone.program("torchrun").stdout == "launched\n"
    clone.program("pip", "install", "dep")
    clone.run("rollback")
    assert clone.git("status", "--porcelain") == ""
    assert clone.status()["problems"] == []


@pytest.mark.parametrize("flags", [(), ("-b", "next")])
def test_git_switch_dash_returns_to_the_branch_before(tree, upstream, flags):
    tree.git("switch", "-c", "mine")
    upstream.publish(19)
    tree.run("checkout", *flags)
    tree.git("switch", "-")
    assert tree.branch == "mine"
