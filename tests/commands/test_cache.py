"""The cache: sharing, listing, pruning and restoring."""

import json
import re
import shutil

import pytest

from standins.world import day, version


def listed(tree):
    return dict(re.findall(r"(?m)^torch (\S+) +\d+ kB +(.*)$", tree.run("cache").stdout))


@pytest.fixture
def three_builds(tree, upstream):
    for number in (19, 20):
        upstream.publish(number)
        tree.run("pull")
    return tree


def test_a_second_clone_downloads_nothing_and_shares_the_disk(world, tree, upstream):
    second = world.clone(upstream, "second")
    second.run("checkout")
    assert len(world.cdn.requests) == 1
    assert (second / "torch/lib/libtorch.so").samefile(tree / "torch/lib/libtorch.so")
    assert set(listed(tree)[version(18)].split(", ")) == {str(tree.path), str(second.path)}
    assert tree.run("cache", "dir").stdout == f"{world.cache}\n"


def test_prune_keeps_what_a_tree_uses_or_could_roll_back_to(world, three_builds):
    tree = three_builds
    assert listed(tree) == {version(18): "unused", version(19): str(tree.path), version(20): str(tree.path)}
    assert "Would drop 1 wheel" in tree.run("cache", "prune", "--dry-run").stdout
    assert len(listed(tree)) == 3
    tree.run("cache", "prune")
    assert list(listed(tree)) == [version(19), version(20)]
    tree.run("rollback", "--offline")
    shutil.rmtree(tree.path)
    tree.run("cache", "prune", cwd=world.root)
    assert not list(world.cache.glob("v1/wheels/*"))


def test_the_cap_prunes_on_its_own(three_builds):
    assert "Pruned 1 unused wheel" in three_builds.run("pull", env={"NIGHTLY_CACHE_MAX_SIZE": "0.001 MB"}).stderr
    assert list(listed(three_builds)) == [version(19), version(20)]
    assert "NIGHTLY_CACHE_MAX_SIZE is 'lots'" in three_builds.refuses(
        "pull", env={"NIGHTLY_CACHE_MAX_SIZE": "lots"}, code=2
    )


def test_the_build_of_a_local_branch_stays_within_the_limit(three_builds, upstream):
    tree = three_builds
    tree.git("branch", "in-review", upstream.commits[18])
    assert json.loads(tree.run("cache", "prune", "--json").stdout)["wheels"] == []
    assert listed(tree)[version(18)] == "branch in-review"
    dropped = json.loads(tree.run("cache", "prune", "--json", env={"NIGHTLY_CACHE_MAX_SIZE": "1"}).stdout)["wheels"]
    assert [wheel["version"] for wheel in dropped] == [version(18)]


def test_uvs_own_cache_is_mentioned(world, tree):
    for command in (["cache"], ["clean", "--all"]):
        assert f"in {world.env['UV_CACHE_DIR']}; `" in tree.run(*command).stderr


@pytest.mark.parametrize("kind", ["tar", "zip"])
def test_a_cache_from_an_archive_is_reused(world, tree, upstream, kind):
    """Unpacking a zip loses times and modes."""
    archive = shutil.make_archive(world.root / "saved", kind, world.cache)
    shutil.unpack_archive(archive, world.root / "restored", **({"filter": "data"} if kind == "tar" else {}))
    second = world.clone(upstream, "second")
    said = second.run("sync", env={"NIGHTLY_CACHE_DIR": str(world.root / "restored")}).stderr
    assert not re.search("Repairing|Downloading", said)
    assert (second / "torch/bin/helper").stat().st_mode == (tree / "torch/bin/helper").stat().st_mode
    assert second.status()["problems"] == []


@pytest.mark.parametrize("lost", [["entry.json"], ["members.json"], ["files/torch/lib/libtorch.so", "*.whl"]], ids=str)
def test_a_damaged_entry_is_made_whole(world, tree, upstream, lost):
    for pattern in lost:
        next(world.cache.glob(f"v1/wheels/*/{pattern}")).write_text("{ garbage")
    second = world.clone(upstream, "second")
    second.run("checkout")
    assert second.sees() == ("source 18", "cpu 18")


def test_a_tree_outlives_the_cache(world, three_builds):
    shutil.rmtree(world.cache)
    three_builds.run("status", "--check")
    three_builds.run("rollback")
    assert three_builds.status()["date"] == str(day(19))
