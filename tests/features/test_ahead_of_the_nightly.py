"""A branch that has other people's commits from after the nightly, and `pull --restack`."""

import pytest

from standins.world import PACKAGE, Repo, day, write

NEEDS_NEWER_BINARIES = {
    "torch/csrc/theirs.cpp": "// A new binding\n",
    "torch/__init__.py": PACKAGE.format(name="torch") + "raise ImportError('no such binding')\n",
}


@pytest.fixture
def ahead(tree, upstream):
    """`lower` and `work` have a commit each, on a main branch that the nightly cannot run."""
    tree.commit({"torch/lower.py": ""}, "Lower")
    tree.git("branch", "lower")
    tree.commit({"torch/csrc/op.cpp": "// Mine\n"}, "Upper")
    upstream.commit(NEEDS_NEWER_BINARIES)
    tree.git("-c", "rebase.updateRefs=true", "pull", "--rebase", "origin", "main")
    return tree


def subjects_since(tree, commit, branch="HEAD"):
    return tree.git("log", "--reverse", "--format=%s", f"{commit}..{branch}").split("\n")


def test_messages_tell_whose_the_changes_are(ahead):
    status = ahead.status()
    assert status["native_changes"] == ["torch/csrc/op.cpp", "torch/csrc/theirs.cpp"]
    assert status["upstream_changes"] == ["torch/csrc/theirs.cpp"]
    for said in (ahead.run("status").stdout, ahead.run("sync", "--no-verify").stderr):
        assert "are not compiled yet" in said
        assert "torch/csrc/op.cpp" in said
        assert "others have changed 1 native source" in said
        assert "`nightly.py pull --restack`" in said


@pytest.mark.parametrize("command", ["sync", "pull"])
def test_the_import_check_is_due_again(ahead, command):
    assert "`nightly.py pull --restack` puts your commits" in ahead.refuses(command)


@pytest.mark.fast
def test_restack_goes_backwards_with_a_stack_and_uncommitted_work_and_rollback_returns(ahead, upstream):
    ahead.git("config", "rebase.updateRefs", "true")
    write(ahead.path, {"torch/other.py": "OTHER = 'edited'\n"})
    before = ahead.git("for-each-ref", "refs/heads")
    ahead.run("pull", "--restack", "--autostash")
    assert subjects_since(ahead, upstream.commits[18]) == ["Lower", "Upper"]
    assert subjects_since(ahead, upstream.commits[18], "lower") == ["Lower"]
    assert (ahead.sees(), ahead.git("status", "--porcelain")) == (("source 18", "cpu 18"), "M torch/other.py")
    assert ahead.run("pull", "--restack", "--autostash").stdout.startswith("Already up to date.")
    ahead.run("rollback", "--autostash", "--no-verify", "--offline")
    assert ahead.git("for-each-ref", "refs/heads") == before


def test_restack_goes_forwards_and_to_an_older_day(tree, upstream):
    tree.commit({"mine.txt": ""}, "Mine")
    upstream.publish(19)
    said = tree.run("pull", "--restack").stderr
    assert (subjects_since(tree, upstream.commits[19]), tree.sees()) == (["Mine"], ("source 19", "cpu 19"))
    assert "origin/main is older than this build; `git fetch origin`" in said
    tree.run("pull", "--restack", "--date", day(18))
    assert (subjects_since(tree, upstream.commits[18]), tree.sees()) == (["Mine"], ("source 18", "cpu 18"))


def test_restack_of_a_branch_that_has_merged_main_and_pushed_to_its_forks_main(world, tree, upstream):
    tree.commit({"mine.txt": ""}, "Mine")
    upstream.commit(NEEDS_NEWER_BINARIES)
    tree.git("pull", "--no-rebase", "--no-edit", "origin", "main")
    tree.git("update-ref", "-d", "refs/remotes/origin/main")
    tree.git("remote", "add", "fork", "https://github.com/me/pytorch")
    tree.git("update-ref", "refs/remotes/fork/main", "HEAD")
    assert "without --offline" in tree.refuses("pull", "--restack", "--offline")
    tree.run("pull", "--restack")
    assert subjects_since(tree, upstream.commits[18]) == ["Mine"]


@pytest.mark.parametrize("named_by", ["--remote", "NIGHTLY_REMOTE"])
def test_commits_on_a_forks_main_are_the_users(world, ahead, upstream, named_by):
    fork = world.root / "fork.git"
    ahead.git("clone", "--bare", upstream.path, fork)
    ahead.git("remote", "add", "fork", fork.as_uri())
    ahead.git("push", "fork", "HEAD:main")
    if named_by == "--remote":
        said = ahead.run("pull", "--restack", "--remote", "fork").stderr
    else:
        said = ahead.run("pull", "--restack", env={named_by: "fork"}).stderr
    assert "fork may be a fork" in said
    assert subjects_since(ahead, upstream.commits[18]) == ["Lower", "Upper"]


def test_a_commit_is_the_users_whoever_committed_it(world, tree, upstream):
    by_the_bot = ("-c", "user.email=bot@example.invalid", "commit", "--all", "--amend", "--no-edit")
    upstream.commit({"later.txt": ""})
    upstream.git(*by_the_bot)
    upstream.publish(19, {})
    tree.run("pull")
    tree.commit({"torch/csrc/op.cpp": "// Mine\n"})
    tree.git(*by_the_bot)
    assert (tree.status()["native_changes"], tree.status()["upstream_changes"]) == (["torch/csrc/op.cpp"], [])


def test_a_tip_of_main_that_only_we_have_seen_counts(tree, upstream):
    later = upstream.commit({"torch/csrc/theirs.cpp": ""})
    tree.run("pull", "--restack")
    tree.git("merge", later)
    assert tree.status()["upstream_changes"] == ["torch/csrc/theirs.cpp"]


def test_a_commit_that_needs_the_others_conflicts(ahead, upstream):
    ahead.commit({"torch/csrc/theirs.cpp": "// Built upon\n"}, "Top")
    assert "conflicts in torch/csrc/theirs.cpp" in ahead.refuses("pull", "--restack")
    ahead.run("pull", "--restack", "--keep-conflicts", code=1)
    ahead.git("rebase", "--skip")
    assert subjects_since(ahead, upstream.commits[18]) == ["Lower", "Upper"]


def test_a_new_worktree_on_main_is_shown_the_way_back(world, ahead, upstream):
    ahead.git("worktree", "add", "--detach", "../review", "origin/main")
    review = Repo(world, world.root / "review")
    assert "pull --restack" in review.refuses("sync")
    review.run("pull", "--restack")
    assert (review.head, review.sees()) == (upstream.commits[18], ("source 18", "cpu 18"))
