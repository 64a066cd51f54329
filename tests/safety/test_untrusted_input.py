"""Wheels and pages that try to reach where they should not."""

import stat
import struct
import zipfile

import pytest

import nightly
from standins.server import page
from standins.world import contents, write


def with_member(upstream, name, mode=stat.S_IFREG, content="x"):
    wheel = upstream.publish(19)
    with zipfile.ZipFile(wheel, "a") as archive:
        info = zipfile.ZipInfo("placeholder")
        info.filename, info.external_attr = name, (mode | 0o644) << 16
        archive.writestr(info, content, zipfile.ZIP_DEFLATED)
    return wheel


@pytest.mark.parametrize(
    "name",
    [
        "../out",
        "torch/../../out",
        "/out",
        "C:/out",
        "torch\\..\\out",
        ".git/hooks/x",
        "sub/.GIT./config",
        "GIT~1/x",
        "a//b",
        ".g\u200cit/x",
    ],
)
def test_a_member_with_an_unsafe_path(world, clone, upstream, name):
    with_member(upstream, name)
    assert "has an unsafe path" in clone.refuses("checkout")
    assert not list(world.root.rglob("out")) + list(world.cache.rglob("*.whl"))


@pytest.mark.filterwarnings("ignore:Duplicate name")
@pytest.mark.parametrize(
    ("name", "mode", "words"),
    [
        ("torch/link", stat.S_IFLNK, "is a symlink"),
        ("torch/version.py", stat.S_IFREG, "the same path"),
        ("torch/version.py/below", stat.S_IFREG, "the same path"),
        ("venv/bin/python", stat.S_IFREG, "over or through venv"),
        ("README.md/below", stat.S_IFREG, "over or through README.md"),
        ("torch/csrc", stat.S_IFREG, "over or through torch/csrc"),
    ],
)
def test_a_member_that_clashes(clone, upstream, name, mode, words):
    with_member(upstream, name, mode)
    assert words in clone.refuses("checkout", "--force")


@pytest.mark.posix
def test_nothing_is_written_or_deleted_through_a_symlink(world, tree, upstream):
    outside = (tree / "torch/lib").rename(world.root / "outside")
    (tree / "torch/lib").symlink_to(outside)
    before = contents(outside)
    upstream.publish(19)
    assert "in the way: torch/lib" in tree.refuses("pull")
    tree.run("pull", "--force")
    assert (contents(outside), tree.sees()) == (before, ("source 19", "cpu 19"))


def declare_size(wheel, size):
    """Make the directory lie about the last member."""
    data = bytearray(wheel.read_bytes())
    struct.pack_into("<I", data, data.rindex(b"PK\x01\x02") + 24, size)
    wheel.write_bytes(data)


def test_a_member_that_inflates_beyond_its_declared_size(clone, upstream):
    declare_size(with_member(upstream, "torch/bomb", content=bytes(20_000_000)), 10)
    assert "fails the size or CRC check" in clone.refuses("checkout")


def test_the_limit_on_unpacked_size(clone, upstream):
    with zipfile.ZipFile(upstream.publish(19), "a") as archive:
        archive.writestr("torch/bomb", "x")
        archive.filelist[-1].file_size = nightly._UNPACKED_LIMIT
    assert "unpacks to more than 128.0 GB" in clone.refuses("checkout")


def test_the_limit_on_members(clone, upstream):
    with zipfile.ZipFile(upstream.publish(19), "a") as archive:
        archive.writestr("x", "")
        archive.filelist += archive.filelist[-1:] * nightly._MEMBER_LIMIT
    assert "more than 500,000 members" in clone.refuses("checkout")


def test_the_limit_on_the_directory(clone, upstream):
    with zipfile.ZipFile(upstream.publish(19), "a") as archive:
        archive.writestr("x" * 64_000, "")
        archive.filelist += archive.filelist[-1:] * 1000
    assert "its directory is over 64 MB" in clone.refuses("checkout")


def test_the_limit_on_a_page(world, clone):
    world.index.files["/whl/nightly/cpu/torch/"] = bytes(nightly._PAGE_LIMIT + 1)
    assert "is over 64 MB, the limit" in clone.refuses("checkout")


def test_a_page_cannot_lead_to_a_local_file_or_name_a_path(world, clone, upstream):
    wheel = upstream.publish(19)
    world.index.files["/whl/nightly/cpu/torch/"] = page([wheel.as_uri(), f"..%2F..%2F{wheel.name}"])
    assert "no such variant" in clone.refuses("checkout")


@pytest.mark.parametrize("line", ["../../evil = torch:main", "python = torch:main", "evil = os;rm:main"])
def test_a_script_cannot_leave_the_venv_or_carry_code(world, clone, upstream, line):
    files = {"torch/version.py": f"git_version = '{upstream.head}'"}
    wheel = world.release("torch", "2.0", files, entry_points=f"[console_scripts]\n{line}\n")
    assert "cannot be installed" in clone.refuses("checkout", "--wheel", wheel)


def test_a_second_torchs_record_cannot_delete_outside_the_venv(world, tree):
    write(tree.site, {"torch-1.0.dist-info/RECORD": f"../../../../README.md,,\n{tree / 'README.md'},,\n"})
    tree.run("sync")
    assert tree.git("status", "--porcelain") == ""
    assert not (tree.site / "torch-1.0.dist-info").exists()
