"""A failed run changes nothing, and a killed one is put right by the next command."""

import itertools
import mmap
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

from world import day, version, write

pytestmark = pytest.mark.posix
KILLER = Path(__file__).with_name("killer.py")


def signalled(name, step):
    return {"launcher": (sys.executable, KILLER, name, str(step))}


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def leftovers(tree):
    return [*tree.path.glob(".nightly-undo"), *tree.path.glob(".git/nightly/journal*"), *tree.path.glob(".git/*.lock")]


@pytest.fixture
def pending(world, tree, upstream):
    """A tree with a commit of its own, whose next pull changes git, files and a requirement."""
    tree.lighten()
    tree.commit({"mine.txt": "committed"})
    write(tree.path, {"notes.txt": "untracked"})
    world.release("dep", "2.0")
    upstream.publish(19, requires=("dep==2.0",), generated={"torch/include/new.h": ""})
    return tree


def every_step(tree, name, *arguments, start=1, stride=1):
    """Signal the command before each of its steps in turn, each time from the same start."""
    original = tree.world.root / "original"
    subprocess.run(["cp", "-a", tree.path, original], check=True)
    for step in itertools.count(start, stride):
        code = tree.run(*arguments, code=None, **signalled(name, step)).returncode
        if code == 0:
            assert step > 5
            return
        yield code
        shutil.rmtree(tree.path)
        subprocess.run(["cp", "-a", original, tree.path], check=True)


def old_or_new(tree):
    return tree.python("import torch, dep; print(torch.VALUE, torch.native(), dep.VERSION, torch.__version__)")


OLD, NEW = f"source 18 cpu 18 1.0 {version(18)}", f"source 19 cpu 19 2.0 {version(19)}"


@pytest.mark.parametrize("start", [1, 2])
def test_a_pull_killed_at_any_step_is_undone_or_has_finished(pending, start):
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


def test_a_recovery_that_is_killed_is_taken_up_again(world, pending):
    before = pending.state()
    kill_in_hook(pending, "post-merge", "pull")
    for step in itertools.count(1):
        if pending.run("sync", "--date", day(1), code=None, **signalled("SIGKILL", min(step, 4))).returncode == 1:
            break
    assert step > 2
    assert pending.state() == before


def kill_in_hook(tree, hook, *arguments, first=""):
    """Kill the tool and its git together, from inside one of git's hooks."""
    write(tree.path, {f".git/hooks/{hook}": f'#!/bin/sh\n{first}\nrm "$0"\nkill -9 0\n'})
    (tree / f".git/hooks/{hook}").chmod(0o755)
    tree.run(*arguments, code=-signal.SIGKILL, start_new_session=True)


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
def test_a_git_that_is_killed_midway_is_undone_and_later_edits_survive(pending, hook, arguments):
    head = pending.head
    pending.run(*arguments.split(), "--dry-run")  # so that the hook does not strike in the fetch
    kill_in_hook(pending, hook, *arguments.split())
    assert "A run was interrupted" in pending.status()["problems"][0]
    write(pending.path, {"README.md": "Edited since\n"})
    pending.run("sync")
    assert (pending.branch, pending.head, old_or_new(pending)) == ("work", head, OLD)
    assert pending.git("status", "--porcelain") == "M README.md\n?? notes.txt"
    assert (pending.git("branch", "--list", "next"), leftovers(pending)) == ("", [])


def test_a_half_written_checkout_is_undone(world, tree, upstream):
    """A filter kills git between two of the files that it writes."""
    upstream.publish(19, {"a.txt": "new", "torch/feature.py": "VALUE = 'source 19'\n", "z.txt": "new"})
    before = tree.state()
    write(tree.path, {".git/info/attributes": "z.txt filter=die\n"})
    tree.git("config", "filter.die.smudge", "kill -9 0")
    tree.run("pull", code=-signal.SIGKILL, start_new_session=True)
    assert (tree / "a.txt").exists()
    assert (tree / ".git/index.lock").exists()
    (tree / ".git/info/attributes").unlink()
    tree.run("sync")
    assert tree.state() == before


def test_a_commit_made_after_a_kill_is_kept(pending):
    kill_in_hook(pending, "post-merge", "pull")
    commit = pending.commit({"later.txt": ""})
    assert "git stays" in pending.run("sync").stderr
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
    world.fake_program("uv", f'case "$*" in *--dry-run*|--version) exit 0;; esac; {half_done}')
    pending.run("pull", code=-signal.SIGKILL, start_new_session=True)
    pending.run("sync", "--date", day(1), code=1)
    assert pending.state() == before


def test_a_build_that_will_not_import_is_undone(world, tree, upstream):
    world.release("dep", "2.0")
    upstream.publish(19, native="unloadable", requires=("dep==2.0",))
    said = tree.refuses("pull")
    assert "undefined symbol: at::oops" in said
    assert "--no-verify" in said
    assert old_or_new(tree) == OLD
    tree.run("pull", "--no-verify")
    assert "undefined symbol" in tree.run("status", "--check", code=1).stdout
    assert "undefined symbol" in tree.refuses("pull")


@pytest.mark.parametrize("same_tree", [True, False])
def test_two_runs_wait_for_each_other(world, tree, upstream, same_tree):
    second = tree if same_tree else world.clone(upstream, "second")
    wheel = upstream.publish(19)
    world.cdn.fail(r"\.whl", times=1, stall=100)
    first = tree.start("pull")
    wait_until(lambda: world.cdn.asked(f"{day(19):%Y%m%d}"))
    other = second.start("pull")
    assert "Waiting for another run" in next(line for line in other.stderr if "Selected" not in line)
    world.cdn.release.set()
    assert [(process.communicate(), process.returncode)[1] for process in (first, other)] == [0, 0]
    assert tree.sees() == second.sees() == ("source 19", "cpu 19")
    assert [request.path for request in world.cdn.requests if "Range" not in request.headers][1:] == [
        f"/whl/nightly/cpu/{wheel.name}"
    ]


def test_a_run_killed_in_the_download_blocks_nobody(world, tree, upstream):
    upstream.publish(19)
    world.cdn.fail(r"\.whl", times=1, stall=500)
    process = tree.start("pull")
    wait_until(lambda: [path.stat().st_size for path in world.cache.glob("v1/partial/*/*.whl")] == [500])
    process.kill()
    process.communicate()
    assert "Resuming" in tree.run("pull").stderr
    assert not list(world.cache.glob("v1/partial/*"))


def test_a_process_that_has_the_library_mapped_is_not_disturbed(pending):
    with (
        (pending / "torch/lib/libtorch.so").open("rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapped,
    ):
        pending.run("pull")
        assert (mapped[:], pending.sees()[1]) == (b"cpu 18", "cpu 19")


@pytest.fixture
def other_file_system(world):
    if not os.path.isdir("/dev/shm") or os.stat("/dev/shm").st_dev == world.root.stat().st_dev:
        pytest.skip("needs a second file system")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        yield Path(folder)


def test_with_the_cache_on_another_file_system_files_are_copied(world, clone, upstream, other_file_system):
    world.env["NIGHTLY_CACHE_DIR"] = str(other_file_system)
    assert clone.run("checkout").stderr.count("cannot hard-link") == 1
    assert os.access(clone / "torch/bin/helper", os.X_OK)
    upstream.publish(19)
    clone.run("pull")
    assert (clone.sees(), clone.status()["problems"]) == (("source 19", "cpu 19"), [])


def test_a_disk_that_fills_while_files_are_placed(world, tree, upstream, other_file_system):
    """The limit on a file's size lets the cached library be read, but not copied."""
    world.env["NIGHTLY_CACHE_DIR"] = str(other_file_system)
    upstream.publish(19, generated={"torch/lib/libzero.so": bytes(3_000_000)})
    resource = pytest.importorskip("resource")
    limit = {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (2_000_000, 2_000_000))}
    assert "Free some disk space" in tree.refuses("pull", **limit)  # in the unpacking
    assert not list(other_file_system.glob("v1/*/torch*/files"))
    tree.run("pull", "--dry-run")
    said = tree.refuses("pull", **limit)
    assert "Placing" in said
    assert "Free some disk space" in said


def test_free_space_is_checked_first(world, tree, upstream):
    small = world.root / "small"
    small.mkdir()
    mounted = ("unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=2m none "$0" && exec "$@"', small)
    if not shutil.which("unshare") or subprocess.run([*mounted, "true"], capture_output=True).returncode:
        pytest.skip("needs a mount namespace")
    upstream.publish(19, generated={"torch/lib/libzero.so": bytes(5_000_000)})
    said = tree.refuses(
        "pull", env={"NIGHTLY_CACHE_DIR": str(small)}, launcher=(*mounted, sys.executable, KILLER, "SIGINT", "0")
    )
    assert "not enough disk space to unpack" in said
