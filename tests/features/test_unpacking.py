"""A wheel is checked whole, and only what a tree places is unpacked."""

import json
import random
import stat
import zipfile

import pytest

import nightly
from standins.real import restamp
from standins.world import contents, version, write

BIG = "torch/lib/libbig.so"


@pytest.fixture(params=[10, 6_000_000], ids=["small", "unpacked as it arrives"])
def library(request):
    return {BIG: random.Random(0).randbytes(request.param)}


def entry(world, number):
    return next(world.cache.glob(f"v1/wheels/torch-{version(number)}-*"))


def unpacked(world, number):
    return set(contents(entry(world, number) / "files"))


def test_the_kept_archive_supplies_what_another_tree_needs(world, clone, upstream, library):
    upstream.publish(19, generated=library)
    clone.run("checkout")
    changing = {"torch/lib/libtorch.so"}
    everything = changing | {BIG}
    assert unpacked(world, 19) == everything
    upstream.publish(20, generated=library)
    clone.run("pull")
    assert unpacked(world, 20) == changing
    clone.run("status", "--check")
    world.cdn.requests.clear()
    second = world.clone(upstream, "second")
    assert "Repairing" not in second.run("checkout").stderr
    assert (unpacked(world, 20), world.cdn.requests) == (everything, [])
    assert (second / BIG).read_bytes() == library[BIG]
    assert (second / "torch/include/api.h").read_text() == "// The same every day\n"
    files = [*entry(world, 20).glob("*.whl"), *(entry(world, 20) / "files" / name for name in everything)]
    recorded = json.loads((entry(world, 20) / "entry.json").read_text())["size"]
    assert recorded == sum(path.stat().st_size for path in files)


def test_damage_in_a_member_that_is_not_placed_is_found(world, clone, upstream, library):
    wheel = upstream.publish(19, generated=library)
    with zipfile.ZipFile(wheel) as archive:
        info = archive.getinfo("torch/other.py")
    data = bytearray(wheel.read_bytes())
    data[info.header_offset + 30 + len(info.filename) + len(info.extra) + 2] ^= 1
    wheel.write_bytes(data)
    assert "is not a usable wheel" in clone.refuses("checkout")
    assert not list(world.cache.glob("v1/*/torch-*/*.whl"))


def zero_a_header(archive, upstream):
    with zipfile.ZipFile(archive) as opened, archive.open("r+b") as file:
        info = opened.getinfo("torch/include/api.h")
        file.seek(info.header_offset + 30 + len(info.filename) + len(info.extra))
        file.write(bytes(info.compress_size))


def swap_for_another(archive, upstream):
    restamp(upstream.world.root / "wheels" / archive.name, archive, {"torch/include/api.h": "// Another\n"})


@pytest.mark.parametrize(
    "damage",
    [lambda path, _: path.write_text("garbage"), lambda path, _: path.unlink(), zero_a_header, swap_for_another],
    ids=["garbage", "deleted", "one member", "another wheel"],
)
def test_a_kept_archive_that_is_damaged_is_downloaded_again(world, tree, upstream, damage):
    upstream.publish(19)
    tree.run("pull")
    damage(next(entry(world, 19).glob("*.whl")), upstream)
    second = world.clone(upstream, "second")
    second.run("checkout")
    assert (second / "torch/include/api.h").read_text() == "// The same every day\n"


def test_text_that_an_earlier_release_has_unpacked_is_copied(world, tree, upstream):
    header = "torch/include/api.h"
    write(entry(world, 18) / "files", {header: (tree / header).read_bytes()})
    second = world.clone(upstream, "second")
    assert "Repairing" not in second.run("checkout").stderr
    assert not (second / header).samefile(entry(world, 18) / "files" / header)
    assert second.status()["problems"] == []


def test_what_a_killed_or_failed_run_has_unpacked_is_not_placed(tree, upstream):
    unpacked = tree / ".nightly-undo/unpacked"
    write(unpacked, {"torch/version.py": "half a", "torch/include/left.h": ""})
    upstream.publish(19)
    tree.run("pull")
    assert (tree.sees(), (tree / "torch/include/left.h").exists()) == (("source 19", "cpu 19"), False)
    upstream.publish(20, requires=("absent",))
    tree.refuses("pull")
    assert not unpacked.parent.exists()


def test_nothing_is_unpacked_for_a_run_that_has_ended(world, tree, monkeypatch):
    """It would land among the files of the next build, which a bisection unpacks in the same folder."""
    monkeypatch.setenv("NIGHTLY_CACHE_DIR", str(world.cache))
    fetcher = nightly.Fetcher(None, tree.path, tree / ".git", builds=[])
    cached = fetcher.fetch(nightly.Entry.load(entry(world, 18)).wheel)

    def unpacks_to(path):
        fetcher.unpack(cached, {"torch/include/api.h": str(path)}, compare_content=False)
        cached.wait()
        return path.exists()

    assert unpacks_to(tree / "in time.h")
    fetcher.close()
    assert not unpacks_to(tree / "too late.h")


@pytest.mark.linux
def test_new_folders_inherit_from_the_checkout_and_not_from_gits_folder(clone):
    clone.path.chmod(0o2775)
    clone.run("checkout")
    assert (clone / "torch/include").stat().st_mode & stat.S_ISGID
