"""A run that is interrupted is undone at once, and a killed one by the next command."""

import itertools
import shutil
import signal

import pytest

from standins.snapshots import every_step
from standins.world import day, signalled, version, write

pytestmark = pytest.mark.posix


def leftovers(tree):
    patterns = (".nightly-undo", ".git/nightly/journal*", ".git/worktrees", ".git/*.lock", ".git/ref*/**/*.lock")
    return [path for pattern in patterns for path in tree.path.glob(pattern)]


@pytest.fixture
def pending(world, tree, upstream):
    """A tree with a commit of its own, whose next pull changes git, files and a requirement."""
    tree.lighten()
    tree.commit({"mine.txt": "committed"})
    write(tree.path, {"notes.txt": "untracked"})
    world.release("dep", "2.0")
    upstream.publish(19, requires=("dep==2.0",), generated={"torch/include/new.h": ""})
    return tree


@pytest.fixture(params=["files", "reftable"])
def with_any_refs(request, world, pending):
    if request.param == "reftable":
        world.use_git("2.56")
        pending.git("refs", "migrate", "--ref-format=reftable")


def old_or_new(tree):
    return tree.python("import torch, dep; print(torch.VALUE, torch.native(), dep.VERSION, torch.__version__)")


OLD, NEW = f"source 18 cpu 18 1.0 {version(18)}", f"source 19 cpu 19 2.0 {version(19)}"


@pytest.mark.parametrize(
    ("with_any_refs", "start"), [("files", 1), ("files", 2), ("reftable", 1)], indirect=["with_any_refs"]
)
def test_a_pull_killed_at_any_step_is_undone_or_has_finished(pending, with_any_refs, start):
    before, outcomes = pending.state(), set()
    for code in every_step(pending, "SIGKILL", "pull", start=start, stride=2):
        assert code == -signal.SIGKILL
        pending.run("sync", "--date", day(1), code=1)  # it recovers, and then finds nothing to do it with
        outcomes.add(outcome := old_or_new(pending))
        assert outcome == NEW or pending.state() == before
        assert (pending.status()["problems"], leftovers(pending)) == ([], [])
    assert outcomes == {OLD, NEW}


def test_a_first_checkout_killed_along_the_way_can_be_run_again(clone):
    for _ in every_step(clone, "SIGKILL", "checkout", "-b", "work", stride=3):
        again = clone.run("checkout", "-b", "work", code=None)
        assert again.returncode == 0 or "work exists already" in again.stderr  # the killed run had finished
        assert (clone.branch, clone.sees(), clone.git("status", "--porcelain")) == ("work", ("source 18", "cpu 18"), "")
        assert leftovers(clone) == []


def test_a_new_package_that_outlasts_a_kill_shares_no_text_with_uv(world, tree, upstream):
    world.release("new", "1")
    upstream.publish(19, requires=("dep", "new"))
    uv = shutil.which("uv", path=world.env["PATH"])
    world.fake_program("uv", f'"{uv}" "$@" || exit; case "$*" in *install*) rm "$0"; kill -9 $PPID;; esac')
    tree.run("pull", code=-signal.SIGKILL)
    module = tree.site / "new/__init__.py"
    assert module.stat().st_nlink == 2
    tree.run("pull")
    assert (module.read_text(), module.stat().st_nlink) == ("VERSION = '1'\n", 1)


@pytest.mark.parametrize("command", [("rollback",), ("sync", "--fresh", "-y"), ("clean",)], ids=" ".join)
def test_other_commands_killed_along_the_way_are_mended_by_sync(pending, command):
    pending.run("pull")
    for _ in every_step(pending, "SIGKILL", *command, stride=3):
        pending.run("sync")
        assert old_or_new(pending) in (OLD, NEW)
        assert (pending.git("status", "--porcelain"), leftovers(pending)) == ("?? notes.txt", [])


@pytest.mark.parametrize(("name", "start"), [("SIGINT", 1), ("SIGTERM", 3)])
def test_ctrl_c_and_sigterm_undo_at_once(pending, name, start):
    before = pending.state()
    for code in every_step(pending, name, "pull", "--rebase", start=start, stride=4):
        assert code == 130
        assert (pending.state(), leftovers(pending)) == (before, [])


def test_a_disk_that_fills_at_any_step_is_recovered_from(pending):
    before = pending.state()
    for code in every_step(pending, "FULL", "pull", stride=2):
        assert code == 1
        pending.remove_git_locks()  # unlike a full disk, the limit on a file's size kills git
        pending.run("sync", "--date", day(1), code=1)
        assert old_or_new(pending) == NEW or pending.state() == before
        assert (pending.status()["problems"], leftovers(pending)) == ([], [])


def test_a_recovery_that_is_killed_is_taken_up_again(world, pending):
    before = pending.state()
    kill_in_hook(pending, "post-merge", "pull")
    for step in itertools.count(1):
        if pending.run("sync", "--date", day(1), code=None, **signalled("SIGKILL", min(step, 4))).returncode == 1:
            break
    assert step > 2
    assert pending.state() == before


def kill_in_hook(tree, hook, *arguments):
    """Kill the tool and its git together, from inside one of git's hooks."""
    tree.hook_once(hook, "kill -9 0")
    tree.run(*arguments, code=-signal.SIGKILL, start_new_session=True)
    tree.remove_git_locks()


@pytest.mark.parametrize(
    ("hook", "arguments"),
    [
        ("pre-merge-commit", "pull"),
        ("reference-transaction", "pull"),
        ("post-checkout", "pull --rebase"),
        ("post-rewrite", "pull --rebase"),
        ("post-checkout", "checkout -b next"),
    ],
)
def test_a_git_that_is_killed_midway_is_undone_and_later_edits_survive(pending, with_any_refs, hook, arguments):
    head = pending.head
    pending.run(*arguments.split(), "--dry-run")  # so that the hook does not strike in the fetch
    kill_in_hook(pending, hook, *arguments.split())
    assert "A run was interrupted" in pending.status()["problems"][0]
    write(pending.path, {"README.md": "Edited since\n"})
    pending.run("sync")
    assert (pending.branch, pending.head, old_or_new(pending)) == ("work", head, OLD)
    assert pending.git("status", "--porcelain") == "M README.md\n?? notes.txt"
    assert (pending.git("branch", "--list", "next"), leftovers(pending)) == ("", [])


@pytest.mark.fast
def test_a_half_written_checkout_is_undone(world, tree, upstream):
    """A filter kills git between two of the files that it writes."""
    upstream.publish(19, {"a.txt": "new", "torch/feature.py": "VALUE = 'source 19'\n", "z.txt": "new"})
    before = tree.state()
    write(tree.path, {".git/info/attributes": "z.txt filter=die\n"})
    tree.git("config", "filter.die.smudge", "kill -9 0")
    tree.run("pull", code=-signal.SIGKILL, start_new_session=True)
    assert (tree / "a.txt").exists()
    (tree / ".git/info/attributes").unlink()
    assert f"run `rm {tree.path}/.git/index.lock`" in tree.run("sync", code=1).stderr
    (tree / ".git/index.lock").unlink()
    tree.run("sync")
    assert tree.state() == before


def test_a_commit_made_after_a_kill_is_kept(pending):
    kill_in_hook(pending, "post-merge", "pull")
    commit = pending.commit({"later.txt": ""})
    assert "HEAD was not moved back" in pending.run("sync").stderr
    assert (pending.head, old_or_new(pending)) == (commit, NEW)


def test_an_edit_to_a_file_that_the_killed_move_wrote_is_saved(pending):
    kill_in_hook(pending, "post-merge", "pull")
    write(pending.path, {"torch/feature.py": "VALUE = 'precious'\n"})
    pending.run("sync")
    assert [path.read_text() for path in pending.path.glob("nightly/saved/*/torch/feature.py")] == [
        "VALUE = 'precious'\n"
    ]


def test_an_installer_that_is_killed_midway_is_undone(world, pending):
    before = pending.state()
    half_done = f'cd "{pending.site}"; rm -r dep*; mkdir dep; echo half > dep/half.py; kill -9 0'
    world.fake_program("uv", f'case "$*" in --version) exit 0;; esac; {half_done}')
    pending.run("pull", code=-signal.SIGKILL, start_new_session=True)
    pending.run("sync", "--date", day(1), code=1)
    assert pending.state() == before


def test_a_commit_survives_on_a_branch_that_the_user_has_left(pending, upstream):
    kill_in_hook(pending, "post-merge", "pull")
    commit = pending.commit({"later.txt": ""})
    pending.git("switch", "--detach", upstream.commits[19])
    pending.run("sync")
    assert pending.git("rev-parse", "work") == commit


def test_what_was_staged_after_a_kill_stays_staged(pending):
    kill_in_hook(pending, "post-merge", "pull")
    write(pending.path, {"README.md": "Staged"})
    pending.git("add", "README.md")
    write(pending.path, {"README.md": "Edited again"})
    pending.run("sync")
    assert (pending.git("show", ":README.md"), (pending / "README.md").read_text()) == ("Staged", "Edited again")


def test_an_edit_stays_in_place_after_the_user_took_the_killed_rebase_back(pending):
    kill_in_hook(pending, "post-checkout", "pull", "--rebase")
    pending.git("reset", "--hard", "work@{1}")
    write(pending.path, {"mine.txt": "Edited"})
    pending.run("sync")
    assert ((pending / "mine.txt").read_text(), old_or_new(pending)) == ("Edited", OLD)


def test_a_package_installed_after_a_kill_is_not_mixed_with_the_old_one(world, pending):
    kill_in_hook(pending, "post-merge", "pull")
    wheel = world.release("dep", "3.0")
    pending.install(wheel)
    pending.run("sync")
    assert ([path.name for path in pending.site.glob("dep-*")], old_or_new(pending)) == (["dep-1.0.dist-info"], OLD)


def test_a_folder_made_where_the_killed_runs_venv_was_is_kept(world, clone):
    kill_in_hook(clone, "post-checkout", "checkout", "-p", "../env")
    shutil.rmtree(world.root / "env")
    write(world.root, {"env/thesis.tex": "years"})
    clone.run("checkout")
    assert (world.root / "env/thesis.tex").read_text() == "years"


def test_an_undoing_that_cannot_finish_does_the_rest_and_is_tried_again(tree, upstream):
    before = tree.state()
    upstream.publish(19, {"README.md": "New"})
    write(tree.path, {".git/info/attributes": "README.md filter=broken\n"})
    for key, value in (("smudge", "false"), ("clean", "cat"), ("required", "true")):
        tree.git("config", f"filter.broken.{key}", value)
    said = tree.run("pull", code=1).stderr
    assert "git could not merge" in said
    assert "could not undo the changes" in said
    assert tree.sees() == ("source 18", "cpu 18")
    assert "could not undo its changes" in tree.status()["problems"][0]
    assert "could not undo the changes" in tree.run("sync", code=1).stderr
    (tree / ".git/info/attributes").unlink()
    tree.run("sync")
    assert (tree.state(), leftovers(tree)) == (before, [])


def test_a_kill_while_recovery_moves_git_back(tree, upstream):
    before = tree.state()
    upstream.publish(19, {"a.txt": "new", "torch/feature.py": "VALUE = 'source 19'\n", "torch/other.py": ""})
    kill_in_hook(tree, "post-merge", "pull")
    write(tree.path, {".git/info/attributes": "torch/other.py filter=die\n"})
    tree.git("config", "filter.die.smudge", "kill -9 0")
    tree.run("sync", code=-signal.SIGKILL, start_new_session=True)
    (tree / ".git/info/attributes").unlink()
    tree.remove_git_locks()
    tree.run("sync")
    assert (tree.state(), leftovers(tree)) == (before, [])


def test_a_file_that_git_had_half_written_is_restored(pending):
    before = pending.state()
    kill_in_hook(pending, "reference-transaction", "pull")
    write(pending.path, {"torch/feature.py": "VALUE = 'source 19"})
    pending.run("sync")
    assert pending.state() == before


def test_a_killed_clean_all_is_finished_or_undone(tree):
    tree.lighten()
    for _ in every_step(tree, "SIGKILL", "clean", "--all"):
        tree.run("clean", "--all")
        assert sorted(path.name for path in tree.path.iterdir()) == [".git", ".gitignore", "README.md", "torch"]


def test_the_lock_of_a_killed_fetch_and_another_gits_are_left_alone(world, upstream):
    clone = world.clone(upstream, "clone", "--depth=1")
    upstream.publish(18)
    write(clone.path, {".git/theirs.lock": ""})
    git = shutil.which("git")
    world.fake_program("git", f'[ "$1 $GIT_DIR" = "fetch " ] && : > .git/shallow.lock && kill -9 0\nexec {git} "$@"')
    clone.run("checkout", code=-signal.SIGKILL, start_new_session=True)
    (world.root / "programs/git").unlink()
    clone.run("checkout")
    assert sorted(path.name for path in clone.path.glob(".git/*.lock")) == ["shallow.lock", "theirs.lock"]


def test_what_the_user_takes_from_upstream_after_a_kill_in_a_hook_stays(pending, upstream):
    kill_in_hook(pending, "pre-merge-commit", "pull")
    pending.git("cherry-pick", "--no-commit", upstream.commits[19])
    pending.run("sync")
    assert pending.git("diff", "--cached", "--name-only") == "torch/feature.py"


@pytest.mark.parametrize("ref", ["work", "lower"])
def test_a_kill_while_git_has_a_branch_of_a_stack_locked(pending, with_any_refs, ref):
    pending.git("branch", "lower")
    pending.commit({"upper.txt": ""})
    pending.git("config", "rebase.updateRefs", "true")
    before = pending.state()
    hook = pending / ".git/hooks/reference-transaction"
    write(
        hook.parent, {hook.name: f'#!/bin/sh\n[ "$1" = prepared ] && grep -q heads/{ref} || exit 0\nrm "$0"; kill -9 0'}
    )
    hook.chmod(0o755)
    pending.run("pull", "--rebase", code=-signal.SIGKILL, start_new_session=True)
    pending.remove_git_locks()
    pending.run("sync")
    assert (pending.state(), leftovers(pending)) == (before, [])


def test_a_branch_that_another_worktree_took_after_a_kill_is_left_to_it(pending):
    kill_in_hook(pending, "post-checkout", "checkout", "-b", "next")
    pending.git("worktree", "add", "../second", "work")
    assert "worked in the tree since (next" in pending.run("sync").stderr
    assert (pending.branch, old_or_new(pending)) == ("next", NEW)
