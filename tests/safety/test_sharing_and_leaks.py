"""An edit stays in its tree, a secret stays out of the log, and exit 130 means undone."""

import os
import shutil

import pytest

from standins.wheels import TAG
from standins.world import day, version, write

BINARY = b"\x7fELF\0"


@pytest.fixture
def two_trees(world, clone, upstream):
    world.release("nvidia-blas", "1", {"nvidia/blas.py": "", "nvidia/libblas.so": BINARY, "nvidia/kernels": BINARY})
    upstream.publish(19, requires=("nvidia-blas",), generated={"torch/bin/manager": BINARY})
    trees = clone, world.clone(upstream, "other")
    for tree in trees:
        tree.run("checkout")
    return trees


@pytest.mark.posix
@pytest.mark.fast
def test_only_read_only_binaries_are_shared(two_trees):
    for tree in two_trees:
        files = [path for folder in ("torch", "venv") for path in (tree / folder).rglob("*") if path.is_file()]
        shared = {path.name: path.stat().st_mode for path in files if path.lstat().st_nlink > 1}
        assert {"libtorch.so", "manager", "libblas.so", "kernels"} <= shared.keys()
        assert [name for name, mode in shared.items() if mode & 0o222 or name.endswith((".py", ".h"))] == []


def test_what_is_written_through_a_link_to_the_build_is_repaired_before_a_run(two_trees):
    one, other = two_trees
    write(one.path, {"torch/lib/libtorch.so": "mine"})
    assert other.run("run", "--", "python", "-c", "import torch; print(torch.native())").stdout == "cpu 19\n"


def test_what_is_written_through_a_link_to_a_gpu_library_stops_a_run(two_trees):
    one, other = two_trees
    write(one.site, {"nvidia/libblas.so": "my own build"})
    assert "A library of nvidia-blas 1, which this venv shares" in other.run("run", "--", "python", code=1).stderr
    other.run("sync")
    assert (other.site / "nvidia/libblas.so").read_bytes() == BINARY


@pytest.mark.posix
def test_a_package_that_uv_links_in_again_is_copied_again(two_trees):
    one, _ = two_trees
    (one.site / "nvidia/kernels").unlink()
    one.run("sync", "--offline")
    assert ((one.site / "nvidia/kernels").exists(), (one.site / "nvidia/blas.py").stat().st_nlink) == (True, 1)


def test_a_header_that_is_still_linked_is_parted(world, tree):
    os.link(tree / "torch/include/api.h", world.root / "another tree's")
    tree.run("sync")
    assert (tree / "torch/include/api.h").stat().st_nlink == 1


@pytest.mark.parametrize("command", [["run"], ["bisect", "--good", day(18)]], ids=["run", "bisect"])
def test_no_argument_of_a_command_is_stored(tree, upstream, command):
    upstream.publish(19)
    tree.run("pull")
    tree.git("switch", "--detach", upstream.commits[18])
    echo = "import sys; sys.exit(' '.join(sys.argv).replace('=', ' '))"
    tree.run(*command, "--", "python", "-c", echo, "--token", "hunter2", "--password=hunter3", code=1)
    stored = [path for folder in ("nightly", ".git/nightly") for path in (tree / folder).rglob("*") if path.is_file()]
    assert any(command[0] in path.read_text() for path in stored if path.name == "argv")
    assert [path for path in stored if b"hunter" in path.read_bytes()] == []


@pytest.mark.posix
def test_ctrl_c_after_the_change_stands_is_no_exit_130(world, tree, upstream):
    upstream.publish(19)
    interrupt = f"grep -q {version(19)} .git/nightly/receipt.json && ! test -e .git/nightly/journal && kill -INT $PPID"
    world.fake_program("git", f'{interrupt} && touch ../sent\nexec {shutil.which("git")} "$@"')
    assert tree.run("pull").stdout.startswith("Ready.")
    assert (world.root / "sent").exists()


@pytest.mark.posix
@pytest.mark.parametrize("flag", ["--wheel", "--manifest"])
def test_a_huge_file_is_refused_unread(world, tree, flag):
    path = world.root / f"torch-{version(19)}-{TAG}.whl"
    path.touch()
    os.truncate(path, 200 << 30)  # sparse
    said = tree.refuses("sync", flag, path)
    path.unlink()
    assert "the limit for such a file" in said
