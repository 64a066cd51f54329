"""--autostash: uncommitted work comes along, or everything stays as it was."""

import shutil
import signal

import pytest

from standins.snapshots import every_step
from standins.world import day, write

LINES = [f"# {number}\n" for number in range(20)]


def text(**changes):
    return "".join(changes.get(f"line{number}", line) for number, line in enumerate(LINES))


@pytest.fixture
def busy(tree, upstream):
    """Every kind of uncommitted work, some of it in a file that the next build's commit changes too."""
    tree.lighten()
    upstream.publish(19, {"torch/long.py": text(), "gone.txt": "", "unstaged.txt": ""})
    tree.run("pull")
    tree.commit({"mine.txt": ""})
    write(tree.path, {"torch/long.py": text(line5="# staged\n"), "new.txt": "added", "README.md": "only staged"})
    tree.git("add", "torch/long.py", "new.txt", "README.md")
    tree.git("rm", "gone.txt")
    edits = {"torch/long.py": text(line5="# staged\n", line10="# unstaged\n"), "README.md": "Read me\n"}
    write(tree.path, edits | {"unstaged.txt": None, "notes.txt": "untracked"})
    upstream.publish(20, {"torch/long.py": text(line15="# theirs\n")})
    return tree


def work(tree):
    """The staged and the unstaged lines, and what is kept on the side."""
    diffs = [tree.git("diff", "--unified=0", *flags).split("\n") for flags in (["--cached"], [])]
    lines = [[line for line in diff if line.startswith(("+", "-"))] for diff in diffs]
    return lines, tree.git("status", "--porcelain"), tree.git("for-each-ref", "refs/stash", "refs/nightly")


@pytest.mark.parametrize("flags", [pytest.param((), marks=pytest.mark.fast), ("--rebase",)])
def test_staged_and_unstaged_work_comes_along_as_it_was(busy, flags):
    before = work(busy)
    assert "--autostash" in busy.refuses("pull", *flags)
    assert "warning" not in busy.run("pull", "--autostash", *flags).stderr
    assert (work(busy), busy.sees()[1]) == (before, "cpu 20")
    assert (busy / "torch/long.py").read_text() == text(line5="# staged\n", line10="# unstaged\n", line15="# theirs\n")


def test_a_rollback_takes_the_work_back_with_it(busy):
    before = busy.state(), work(busy)
    busy.run("pull", "--autostash", "--rebase")
    assert "--autostash" in busy.refuses("rollback")
    busy.run("rollback", "--autostash", "--offline")
    assert (busy.state(), work(busy)) == before


def test_a_conflict_or_a_broken_build_changes_nothing(busy, upstream):
    before = work(busy)
    upstream.publish(21, native="unloadable")
    assert "undefined symbol" in busy.refuses("pull", "--autostash")
    upstream.publish(22, {"torch/long.py": text(line10="# theirs\n")})
    assert "uncommitted changes would have conflicts in torch/long.py" in busy.refuses("pull", "--autostash")
    assert (work(busy), (busy / "nightly/saved").exists()) == (before, False)


@pytest.mark.posix
def test_a_kill_at_any_step_is_put_right(busy):
    before, state = work(busy), busy.state()
    for _ in every_step(busy, "SIGKILL", "pull", "--autostash"):
        busy.run("sync", "--date", day(1), code=1)  # it recovers, and then finds no such build
        assert work(busy) == before
        assert busy.state() == state or busy.sees()[1] == "cpu 20"


@pytest.mark.posix
def test_work_that_cannot_go_back_is_in_the_stash_even_after_gc(busy):
    busy.hook_once("post-merge", "kill -9 0")
    busy.run("pull", "--autostash", code=-signal.SIGKILL, start_new_session=True)
    busy.commit({"later.txt": ""})
    busy.git("gc", "--prune=now")
    assert "is kept in `git stash`, as 'nightly.py autostash'" in busy.run("sync").stderr
    busy.git("stash", "pop")
    assert "# unstaged" in (busy / "torch/long.py").read_text()


@pytest.mark.parametrize(("path", "code"), [("torch/long.py", 1), ("torch/feature.py", 1), ("new.txt", 0)])
def test_an_edit_while_the_installer_runs_stops_it_only_if_the_move_changes_that_file(
    world, busy, upstream, path, code
):
    world.release("more", "1.0")
    upstream.publish(21, requires=("more",))
    world.pypi.fail("/simple/more/", times=1, then=lambda: write(busy.path, {path: "# later"}))
    busy.run("pull", "--autostash", code=code)
    assert ((busy / path).read_text(), busy.git("stash", "list")) == ("# later", "")


def test_a_file_that_was_added_by_name_only_stays_so(busy):
    busy.git("add", "--intent-to-add", "notes.txt")
    before = work(busy)
    busy.run("pull", "--autostash")
    assert work(busy) == before


@pytest.mark.posix
def test_only_work_on_what_the_move_changes_leaves_the_tree_and_is_under_a_ref_meanwhile(world, busy):
    untouched = (busy / "new.txt").stat()
    held = "$(git for-each-ref --format='%(refname)' refs/nightly)"
    busy.hook_once("post-merge", f"(git stash list; git stash show --name-only {held}; cat new.txt) > ../seen")
    busy.run("pull", "--autostash")
    assert (world.root / "seen").read_text() == "torch/long.py\nadded"
    assert (busy / "new.txt").stat().st_mtime_ns == untouched.st_mtime_ns


@pytest.mark.posix
@pytest.mark.parametrize("native", ["cpu 21", "unloadable"])
def test_stashes_that_another_worktree_pushes_meanwhile_stay(busy, upstream, native):
    busy.git("worktree", "add", "--detach", "../other")
    upstream.publish(21, native=native)
    push = "unset GIT_DIR GIT_INDEX_FILE; cd ../other; echo theirs > README.md; git stash push --quiet -m theirs"
    busy.hook_once("post-merge", push)
    busy.run("pull", "--autostash", code=None)
    assert busy.git("stash", "list", "--format=%s") == "On (no branch): theirs"
    assert busy.git("for-each-ref", "refs/nightly") == ""


@pytest.mark.posix
def test_the_work_outlives_a_deleted_journal(busy):
    busy.hook_once("post-merge", "kill -9 0")
    busy.run("pull", "--autostash", code=-signal.SIGKILL, start_new_session=True)
    shutil.rmtree(busy / ".git/nightly/journal")
    busy.git("gc", "--prune=now")
    assert "is kept in `git stash`" in busy.run("sync", "--force").stderr
    assert "# unstaged" in busy.git("stash", "show", "--patch")


@pytest.mark.posix
def test_a_git_that_was_killed_among_the_files_is_undone_after_gc(busy):
    """The merge commit is on no ref yet, so it is pruned."""
    before = busy.state(), work(busy)
    write(busy.path, {".git/info/attributes": "torch/long.py filter=die\n"})
    busy.git("config", "filter.die.smudge", "tee ../written; if grep -q theirs ../written; then kill -9 0; fi")
    busy.run("pull", "--autostash", code=-signal.SIGKILL, start_new_session=True)
    (busy / ".git/info/attributes").unlink()
    busy.remove_git_locks()
    busy.git("gc", "--prune=now")
    busy.run("sync", "--date", day(1), code=1)
    assert (busy.state(), work(busy)) == before


@pytest.mark.posix
def test_ctrl_c_again_and_again_does_not_stop_the_undoing(world, busy):
    before = busy.state(), work(busy)
    busy.hook_once("post-merge", "touch ../interrupted; kill -INT 0")
    write(busy.path, {".git/info/attributes": "torch/long.py filter=impatient\n"})
    busy.git("config", "filter.impatient.smudge", "trap '' INT; [ ! -e ../interrupted ] || kill -INT 0; cat")
    busy.run("pull", "--autostash", code=130, start_new_session=True)
    assert (busy.state(), work(busy)) == before


def test_no_autostash_overrules_the_setting(busy):
    busy.git("config", "merge.autoStash", "true")
    assert "there are uncommitted changes" in busy.refuses("pull", "--no-autostash")


def test_checkout_takes_the_work_along(busy):
    before = work(busy)
    assert "--autostash" in busy.refuses("checkout", "-b", "next")
    busy.run("checkout", "-b", "next", "--autostash")
    assert (busy.branch, work(busy), busy.sees()[1]) == ("next", before, "cpu 20")


def test_unresolved_conflicts_are_refused(tree, upstream):
    write(tree.path, {"README.md": "Stashed"})
    tree.git("stash")
    tree.commit({"README.md": "Committed"})
    tree.git("stash", "pop", check=False)
    upstream.publish(19)
    assert "unresolved conflicts in README.md" in tree.refuses("pull", "--autostash")


def test_an_ignored_file_where_git_has_to_write_is_not_deleted(tree, upstream):
    (tree / "README.md").unlink()
    write(tree.path, {"README.md/built.so": "An hour"})
    upstream.publish(19, {"README.md": None})
    assert "git has to write where you have README.md/built.so" in tree.run("pull", "--autostash", code=1).stderr
    assert ((tree / "README.md/built.so").read_text(), tree.git("stash", "list")) == ("An hour", "")
