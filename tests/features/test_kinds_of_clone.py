"""Every kind of clone gets the commit, and stays the kind it was."""

import pytest

from standins.world import Repo, day


def shape(clone):
    return (
        (clone / ".git/config").read_text(),
        clone.git("for-each-ref", "refs/remotes", "refs/tags"),
        (clone / ".git/shallow").exists(),
    )


@pytest.mark.parametrize("flags", [(), ("--depth=1",), ("--filter=blob:none",), ("--filter=tree:0",)])
def test_checkout_and_pull_leave_the_clones_shape_alone(world, upstream, flags):
    upstream.commit({"README.md": "Second\n"})
    clone = world.clone(upstream, "clone", *flags)
    before, root = shape(clone), clone.git("rev-list", "--max-parents=0", "HEAD")
    upstream.publish(18)
    upstream.git("tag", "v1")
    clone.run("checkout", "-b", "work")
    clone.commit({"mine.txt": ""})
    upstream.publish(19)
    clone.run("pull")
    assert clone.sees() == ("source 19", "cpu 19")
    assert (shape(clone), clone.git("rev-list", "--max-parents=0", "HEAD")) == (before, root)
    assert upstream.git("rev-parse", "nightly") not in clone.git("cat-file", "--batch-all-objects", "--batch-check")


@pytest.mark.parametrize("command", ["checkout", "pull", "sync"])
def test_a_shallow_clone_that_is_ahead_of_the_nightly_gets_no_more_history(world, upstream, command):
    upstream.publish(18)
    tip = upstream.commit({"README.md": "Later\n"})
    clone = world.clone(upstream, "clone", "--depth=1")
    clone.run(command)
    assert clone.head == (upstream.commits[18] if command == "checkout" else tip)
    assert clone.sees() == ("source 18", "cpu 18")
    assert upstream.first not in clone.git("cat-file", "--batch-all-objects", "--batch-check")
    assert clone.status()["problems"] == []


@pytest.mark.parametrize("name_upstream", [False, True])
def test_a_fork_gets_its_commits_from_upstream(world, upstream, name_upstream):
    Repo(world, world.root).git("clone", "--bare", upstream.path, "github/someone/pytorch.git")
    clone = world.clone(upstream)
    clone.git("remote", "set-url", "origin", "https://github.com/someone/pytorch.git")
    if name_upstream:
        clone.git("remote", "add", "up", "https://github.com/pytorch/pytorch")
    upstream.publish(18)
    said = clone.run("checkout").stderr
    assert f"from {'up' if name_upstream else 'https://github.com/pytorch/pytorch.git'}\n" in said
    assert clone.head == upstream.commits[18]


def test_remote_takes_a_name_a_path_or_the_variable(world, clone, upstream):
    upstream.path = upstream.path.rename(world.root / "elsewhere")
    assert "name a repository that has it with --remote" in clone.refuses("checkout")
    clone.run("checkout", "--remote", "../elsewhere")
    upstream.publish(19)
    clone.git("remote", "add", "other", "../elsewhere")
    clone.run("pull", env={"NIGHTLY_REMOTE": "other"}, cwd=clone / "torch")
    assert clone.head == upstream.commits[19]


def test_a_mirror_in_the_clones_own_config_applies(world, clone, upstream):
    moved = upstream.path.rename(world.root / "elsewhere")
    clone.git("config", f"url.{moved.as_uri()}.insteadOf", "https://github.com/pytorch/pytorch.git")
    clone.run("checkout")
    assert clone.head == upstream.commits[18]


def test_linked_worktrees_each_have_their_own_build(world, tree, upstream):
    upstream.publish(19, generated={"torch/include/new.h": ""})
    tree.git("worktree", "add", "../second")
    second = Repo(world, world.root / "second")
    second.run("pull")
    assert (tree.sees(), second.sees()) == (("source 18", "cpu 18"), ("source 19", "cpu 19"))
    assert second.git("status", "--porcelain") == ""
    second.run("clean")
    assert tree.git("status", "--porcelain") == ""
    assert tree.status()["date"] == str(day(18))


def test_gits_variables_from_a_hook_do_not_mislead(world, clone, upstream):
    clone.run("checkout", env={"GIT_DIR": str(upstream / ".git"), "GIT_INDEX_FILE": str(upstream / ".git/index")})
    assert (clone.head, upstream.branch) == (upstream.commits[18], "main")


def test_offline_a_partial_clone_fetches_nothing_by_itself(world, tree, upstream):
    upstream.publish(19)
    tree.run("pull")
    partial = world.clone(upstream, "partial", "--filter=blob:none")
    assert "git diff" in partial.refuses("checkout", "--offline", "--date", day(18))


@pytest.mark.linux
def test_a_worktree_starts_from_the_main_trees_choices(world, clone, upstream):
    world.release("scipy", "1.0")
    for variant in ("cu126", "cu130"):
        world.list_release(upstream.publish(19, {}, variants=(variant,)), "/flat")
    clone.run("checkout", "--index-url", f"{world.pypi.url}/flat", "--cuda", "12.6", "--with", "scipy")
    clone.git("worktree", "add", "../second")
    second = Repo(world, world.root / "second")
    second.run("sync")
    assert (second.status()["url"], second.installed()["scipy"]) == (clone.status()["url"], "1.0")


@pytest.fixture
def shallow(world, upstream):
    """A clone of depth 1, one commit after day 19, with the branch `old` at day 18."""
    for number in (18, 19):
        world.env["GIT_COMMITTER_DATE"] = f"{day(number)}T12:00:00Z"
        upstream.publish(number)
    del world.env["GIT_COMMITTER_DATE"]
    upstream.commit({"later.txt": ""})
    clone = world.clone(upstream, "shallow", "--depth=1")
    clone.run("sync")
    clone.run("checkout", "-b", "old", "--date", day(18))
    return clone


@pytest.mark.posix
def test_a_hook_knows_what_sync_has_learned_of_a_shallow_clones_history(shallow):
    shallow.run("hooks", "install")
    shallow.git("switch", "main")
    assert (shallow.sees(), shallow.status()["problems"]) == (("source 19", "cpu 19"), [])


def test_binaries_that_are_newer_than_a_shallow_clones_source_are_a_problem(world, shallow, upstream):
    upstream.commit({"between.txt": ""})
    upstream.publish(20)
    shallow.run("checkout", "-b", "new")
    shallow.git("switch", "old")
    assert "built from a later commit" in shallow.run("status", "--check", code=1).stdout
