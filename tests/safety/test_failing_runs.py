"""Broken builds, other runs, a busy user and troubled disks."""

import mmap
import os
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import pytest

from standins.world import LAUNCHER, contents, day, write

pytestmark = pytest.mark.posix


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.mark.fast
def test_a_build_that_will_not_import_is_undone(world, tree, upstream):
    world.release("dep", "2.0")
    upstream.publish(19, native="unloadable", requires=("dep==2.0",))
    said = tree.refuses("pull")
    assert "undefined symbol: at::oops" in said
    assert "--no-verify" in said
    assert (tree.sees(), tree.installed()["dep"]) == (("source 18", "cpu 18"), "1.0")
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


def test_a_process_that_has_the_library_mapped_is_not_disturbed(tree, upstream):
    upstream.publish(19)
    with (
        (tree / "torch/lib/libtorch.so").open("rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapped,
    ):
        tree.run("pull")
        assert (mapped[:], tree.sees()[1]) == (b"cpu 18", "cpu 19")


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
    assert [path for path in other_file_system.glob("v1/*/torch*/files/**/*") if path.is_file()] == []
    world.clone(upstream, "second").run("checkout")  # which unpacks it
    said = tree.refuses("pull", **limit)
    assert "Placing" in said
    assert "Free some disk space" in said


@pytest.mark.linux
@pytest.mark.parametrize(("program", "step"), [("uv", "pip"), ("git", "merge")])
def test_a_disk_that_fills_just_after_a_step(world, tree, upstream, program, step):
    world.release("added", "1.0")
    upstream.publish(19, requires=("dep", "added"))
    real = shutil.which(program, path=world.env["PATH"])
    fill = (
        f'for n in 1 2 3 4 5 6 7 8 9; do ln -s /dev/full "{tree.path}/.git/nightly/journal/00$n.json.$PPID.tmp"; done'
    )
    world.fake_program(program, f'"{real}" "$@" || exit\ncase "$*" in "{step} "*) {fill};; esac')
    assert "No space left on device" in tree.refuses("pull")


def test_free_space_is_checked_first(world, tree, upstream):
    small = world.root / "small"
    small.mkdir()
    mounted = ("unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=2m none "$0" && exec "$@"', small)
    if not shutil.which("unshare") or subprocess.run([*mounted, "true"], capture_output=True).returncode:
        pytest.skip("needs a mount namespace")
    upstream.publish(19, generated={"torch/lib/libzero.so": bytes(5_000_000)})
    said = tree.refuses("pull", env={"NIGHTLY_CACHE_DIR": str(small)}, launcher=(*mounted, *LAUNCHER))
    assert "not enough disk space to unpack" in said


def own_merge(tree):
    tree.git("switch", "-c", "side", "main")
    tree.commit({"torch/feature.py": "VALUE = 'side'\n"})
    tree.git("switch", "work")
    tree.git("merge", "side", check=False)
    write(tree.path, {"torch/feature.py": "VALUE = 'resolved'\n"})
    tree.git("add", "torch/feature.py")


MEANWHILE = {
    "an edit": ("pull", lambda tree: write(tree.path, {"torch/feature.py": "VALUE = 'mine'\n"})),
    "a merge": ("pull", own_merge),
    "another git": ("pull", lambda tree: write(tree.path, {".git/index.lock": ""})),
    "the same branch": ("checkout -b fix", lambda tree: tree.git("branch", "fix")),
    "a commit": ("pull", lambda tree: tree.commit({"torch/new.h": "mine"})),
    "a new file": ("pull", lambda tree: write(tree.path, {"torch/new.h": "mine"})),
}


@pytest.mark.parametrize("what", MEANWHILE)
def test_what_the_user_does_while_the_installer_runs_is_left_alone(world, tree, upstream, what):
    command, act = MEANWHILE[what]
    upstream.publish(19, requires=("more",), generated={"torch/new.h": "generated"})
    world.release("more", "1.0")
    world.pypi.fail("/simple/more/", times=1, hold=True)
    venv = contents(tree / "venv")
    process = tree.start(*command.split())
    wait_until(lambda: world.pypi.asked("/simple/more/"))
    act(tree)

    def checkout():
        *git, files = tree.state()
        sources = {path: digest for path, digest in files.items() if not path.startswith("venv/")}
        return git, sources, (tree / ".git/index.lock").exists()

    expected = checkout()
    world.pypi.release.set()
    said = process.communicate()[1]
    assert process.returncode == 1
    assert "could not install" not in said
    assert (checkout(), contents(tree / "venv")) == (expected, venv)


def test_a_commit_that_a_killed_fetch_left_without_its_files_is_fetched_again(tree, upstream):
    upstream.publish(19)
    tree.git("hash-object", "-w", "-t", "commit", "--stdin", input=upstream.git("cat-file", "commit", "HEAD") + "\n")
    assert tree.git("cat-file", "-t", upstream.head) == "commit"
    tree.run("pull")
    assert tree.sees() == ("source 19", "cpu 19")
