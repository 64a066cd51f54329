"""checkout --pr: a pull request's own commits, on the newest build."""

import pytest


def push(upstream, *commits, refs=("refs/pull/7/head",), message="Their work"):
    """Commits on top of main, which only those refs hold."""
    upstream.git("switch", "--detach", "main")
    for files in commits:
        upstream.commit(files, message)
    for ref in refs:
        upstream.git("update-ref", ref, "HEAD")
    upstream.git("switch", "main")


def changed(tree):
    return tree.git("diff", "--name-only", tree.status()["commit"], "HEAD").split()


@pytest.fixture(autouse=True)
def later_main(tree, upstream):
    upstream.commit({"torch/csrc/op.cpp": "// After the nightly\n"})
    push(upstream, {"torch/other.py": "OTHER = 7\n"}, {"dropped.txt": ""})


@pytest.mark.fast
def test_it_runs_at_once_and_rollback_takes_the_branch_away(tree):
    tree.run("checkout", "--pr", "7")
    assert (tree.branch, changed(tree)) == ("pr-7", ["dropped.txt", "torch/other.py"])
    assert (tree.python("import torch.other as o; print(o.OTHER)"), tree.status()["native_changes"]) == ("7", [])
    assert tree.run("checkout", "--pr", "#7").stdout.startswith("Already up to date.")
    tree.run("rollback")
    assert (tree.branch, tree.git("branch", "--list", "pr-7")) == ("work", "")


@pytest.mark.parametrize("start", ["review", "work"])
def test_again_it_takes_the_new_push_and_the_new_build_and_keeps_the_users_commits(tree, upstream, start):
    tree.run("checkout", "--pr", "7", "-b", "review")
    old_tip = tree.commit({"mine.txt": ""})
    tree.git("switch", start)
    push(upstream, {"torch/other.py": "OTHER = 8\n"})
    upstream.publish(19, requires=("nowhere",))
    tree.refuses("checkout", "--pr", "7", "-b", "review")
    upstream.publish(20)
    tree.run("checkout", "--pr", "7", "-b", "review")
    assert (tree.branch, changed(tree), tree.sees()[1]) == ("review", ["mine.txt", "torch/other.py"], "cpu 20")
    assert (tree / "torch/other.py").read_text() == "OTHER = 8\n"
    tree.run("rollback")
    assert (tree.branch, tree.git("rev-parse", "review")) == (start, old_tip)


def test_a_commit_that_the_user_has_amended_is_not_dropped(tree, upstream):
    tree.run("checkout", "--pr", "7")
    (tree / "torch/other.py").write_text("OTHER = 'mine'\n")
    tree.git("commit", "--all", "--amend", "--no-edit")
    push(upstream, {"torch/other.py": "OTHER = 8\n"})
    assert "your commits on pr-7 do not apply to the new push" in tree.refuses("checkout", "--pr", "7")


def test_one_that_does_not_apply_is_offered_as_it_stands(tree, upstream):
    push(upstream, {"torch/csrc/op.cpp": "// Built upon\n"})
    said = tree.refuses("checkout", "--pr", "7")
    assert "does not apply to the build" in said
    tree.git(*said.split("`")[1].split()[1:])
    assert (tree / "torch/csrc/op.cpp").read_text() == "// Built upon\n"


def test_of_ghstacks_branches_the_authors_own_commits_are_taken(tree, upstream):
    stack = ({"lower.txt": ""}, {"upper.txt": ""})
    push(upstream, *stack, refs=["refs/pull/7/head", "refs/heads/gh/me/3/head"], message="Update\n\n[ghstack-poisoned]")
    push(upstream, *stack, refs=["refs/heads/gh/me/3/orig"], message="The real message")
    tree.run("checkout", "--pr", "7")
    assert (changed(tree), tree.git("log", "-1", "--format=%s")) == (["lower.txt", "upper.txt"], "The real message")


def test_a_commit_that_was_added_on_top_of_ghstacks_counts(tree, upstream):
    push(upstream, {"stack.txt": "1"}, refs=["refs/heads/gh/me/3/orig"])
    push(upstream, {"stack.txt": "1"}, {"stack.txt": "2"}, refs=["refs/pull/7/head", "refs/heads/gh/me/3/head"])
    tree.run("checkout", "--pr", "7")
    assert (tree / "stack.txt").read_text() == "2"


def test_one_with_an_edit_in_a_merge_commit_becomes_one_commit(tree, upstream):
    upstream.publish(19)
    upstream.git("switch", "--detach", "refs/pull/7/head")
    upstream.git("merge", "--no-commit", "main")
    upstream.git("update-ref", "refs/pull/7/head", upstream.commit({"in the merge.txt": ""}))
    upstream.git("switch", "main")
    tree.run("checkout", "--pr", "7")
    assert tree.git("diff", "--name-only", upstream.commits[19], "HEAD").split("\n") == [
        "dropped.txt",
        "in the merge.txt",
        "torch/other.py",
    ]
    assert tree.git("log", "--format=%s, by %an", f"{upstream.commits[19]}..") == "Pull request 7, by Tester"
    assert tree.run("checkout", "--pr", "7").stdout.startswith("Already up to date.")


def test_one_that_landed_and_was_reverted_is_applied_again(tree, upstream):
    upstream.git("cherry-pick", "-x", "main..refs/pull/7/head")
    upstream.git("revert", "--no-edit", "HEAD~2..")
    upstream.publish(19)
    tree.run("checkout", "--pr", "7")
    assert changed(tree) == ["dropped.txt", "torch/other.py"]


def test_one_that_main_has_and_the_build_lacks_is_refused(tree, upstream):
    upstream.git("merge", "refs/pull/7/head")
    assert "was merged after the build" in tree.refuses("checkout", "--pr", "7")
    upstream.publish(19)
    assert "the build has all of pull request 7" in tree.run("checkout", "--pr", "7").stderr


def test_one_that_reverts_what_the_build_lacks_is_refused(tree, upstream):
    push(upstream, {"torch/csrc/op.cpp": "// 0\n", "more.txt": ""})
    assert "would lose changes to torch/csrc/op.cpp" in tree.refuses("checkout", "--pr", "7")


def test_one_against_a_release_is_refused_and_one_from_before_the_cut_is_not(tree, upstream):
    upstream.publish(19, {"version.txt": "2.15.0a0\n"})
    push(upstream, {"for main.txt": ""}, refs=["refs/pull/8/head"])
    push(upstream, {"picked.txt": ""}, refs=["refs/heads/release/2.15"])
    upstream.git("switch", "--detach", "release/2.15")
    upstream.git("update-ref", "refs/pull/7/head", upstream.commit({"fix.txt": ""}))
    upstream.git("switch", "main")
    assert "is against release/2.15" in tree.refuses("checkout", "--pr", "7")
    tree.run("checkout", "--pr", "8")
    assert (tree / "for main.txt").exists()


def test_upstreams_commits_on_the_branch_are_not_replayed_on_a_new_push(tree, upstream):
    tree.run("checkout", "--pr", "7")
    tree.git("pull", "--no-rebase", "--no-edit", "origin", "main")
    push(upstream, {"torch/other.py": "OTHER = 8\n"})
    assert "as if they were yours" in tree.refuses("checkout", "--pr", "7")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (("--pr", "8"), "has no refs/pull/8/head"),
        (("--pr", "7", "-b", "work"), "exists, and is not from pull request 7"),
        (("--pr", "7", "--offline"), "without --offline"),
    ],
)
def test_refusals(tree, arguments, words):
    assert words in tree.refuses("checkout", *arguments)
