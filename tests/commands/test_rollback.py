"""rollback: binaries, requirements and git go back together."""

import pytest

from standins.world import day, version, write


@pytest.mark.parametrize("installer", ["pip", "uv"])
def test_everything_goes_back_without_the_network(world, tree, upstream, installer):
    tree.commit({"mine.txt": ""})
    before = tree.state()
    world.release("dep", "2.0", {"dep/__init__.py": "VERSION = '2.0'\n", "dep/new.py": ""})
    world.release("extra", "1.0")
    upstream.publish(19, requires=("dep==2.0", "extra"))
    tree.run("pull", "--installer", installer)
    after = tree.state()
    for server in (world.index, world.cdn, world.pypi):
        server.fail("", status=500)
    tree.run("rollback", "--offline", "--installer", installer)
    assert tree.state() == before
    assert tree.sees() == ("source 18", "cpu 18")
    tree.run("rollback")  # and forth again
    assert tree.state() == after


def test_a_checkout_goes_back_to_the_old_branch(tree, upstream):
    before = tree.state()
    upstream.publish(19)
    tree.run("checkout", "-b", "next")
    plan = tree.run("rollback", "--dry-run").stdout
    assert "git switch to work" in plan
    assert "git delete the branch next" in plan
    assert tree.branch == "next"
    tree.run("rollback")
    assert tree.state() == before


def test_a_run_that_changed_nothing_does_not_use_up_the_way_back(tree, upstream):
    upstream.publish(19)
    tree.run("pull")
    (tree / "torch/lib/libtorch.so").unlink()
    tree.run("pull")
    tree.run("rollback")
    assert tree.sees() == ("source 18", "cpu 18")


def test_later_commits_are_never_dropped(tree, upstream):
    upstream.publish(19)
    tree.run("pull")
    write(tree.path, {"README.md": "Uncommitted"})
    assert "uncommitted changes" in tree.refuses("rollback")
    tree.commit({"README.md": "Committed"})
    said = tree.refuses("rollback")
    assert f"sync --wheel-version {version(18)}" in said
    assert f"git rebase --onto {upstream.commits[18][:12]} {upstream.commits[19][:12]}" in said
    tree.git("rebase", "--onto", upstream.commits[18], upstream.commits[19])
    tree.run("sync")
    assert tree.sees() == ("source 18", "cpu 18")


def test_after_a_sync_git_stays(tree, upstream):
    upstream.publish(19)
    tree.run("pull")
    tree.run("sync", "--date", day(18))
    commit = tree.commit({"mine.txt": ""})
    tree.run("rollback")
    assert (tree.head, tree.sees()) == (commit, ("source 19", "cpu 19"))


def test_the_first_build_has_nothing_before_it(tree):
    assert "no earlier build" in tree.refuses("rollback")


def test_on_another_branch_no_rebase_is_suggested(tree, upstream):
    upstream.publish(19)
    tree.run("pull")
    tree.git("switch", "main")
    assert "rebase" not in tree.refuses("rollback")


def test_the_same_wheel_from_another_place_does_not_use_up_the_way_back(tree, upstream):
    tree.run("pull", "--wheel", upstream.publish(19))
    tree.run("sync")
    tree.run("rollback")
    assert tree.sees() == ("source 18", "cpu 18")


@pytest.mark.parametrize("doing", ["nothing", "bisect"])
def test_a_branch_that_another_worktree_has_taken_is_left_to_it(world, tree, upstream, doing):
    old = tree.commit({"mine.txt": ""})
    upstream.publish(19)
    tree.run("checkout", "-b", "next")
    tree.git("worktree", "add", "../second", "work")
    if doing == "bisect":
        tree.git("-C", "../second", "bisect", "start", "HEAD", upstream.first)
    assert "another worktree is on work now" in tree.run("rollback").stderr
    assert (tree.branch, tree.head, tree.sees()) == ("", old, ("source 18", "cpu 18"))
