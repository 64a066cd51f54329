"""sync: the binaries come to where the contributor is."""

import shutil

import pytest

from standins.world import Repo, day, version, write


@pytest.fixture
def history(world, upstream):
    for number in range(14, 21):
        upstream.publish(number)
    return world.clone(upstream)


def test_takes_the_newest_ancestor_and_downloads_only_that(world, history, upstream):
    history.git("switch", "-c", "old", upstream.commits[16])
    commit = history.commit({"torch/csrc/op.cpp": "// Mine\n"})
    write(history.path, {"torch/other.py": "OTHER = 'unsaved'\n"})
    assert "torch/csrc/op.cpp" in history.run("sync").stderr
    assert (history.head, history.git("status", "--porcelain")) == (commit, "M torch/other.py")
    assert history.sees() == ("source 16", "cpu 16")
    assert len(world.cdn.requests) == 1


def test_a_day_without_a_wheel_gives_way_to_the_one_before(world, history, upstream):
    history.git("switch", "--detach", upstream.commits[17])
    world.unlist(version(17))
    history.run("sync")
    assert history.sees() == ("source 17", "cpu 16")


def test_the_wheel_has_the_last_word(history, upstream):
    """A second cut on day 19 names day 16's commit, but that day's wheel came from the first."""
    upstream.git("switch", "--detach", upstream.commits[16])
    upstream.cut_nightly(day(19))
    history.git("switch", "--detach", upstream.commits[16])
    history.run("sync")
    assert history.sees() == ("source 16", "cpu 16")


def test_a_branch_older_than_the_index(world, history, upstream):
    history.git("switch", "--detach", upstream.first)
    said = history.refuses("sync")
    assert f"older than the oldest build, {version(14)}" in said
    assert "pull --rebase" in said
    assert not world.cdn.requests


def test_a_build_that_has_left_the_index_still_mends_its_tree(world, tree, upstream):
    upstream.publish(19)
    world.unlist(version(18))
    (tree / "torch/lib/libtorch.so").unlink()
    tree.run("sync")
    assert tree.sees() == ("source 18", "cpu 18")


def test_a_shallow_checkout_of_a_pull_request(world, history, upstream):
    upstream.git("switch", "-c", "pr", upstream.commits[17])
    upstream.commit({"torch/other.py": "OTHER = 1\n"})
    runner = world.clone(upstream, "runner", "--depth=1", "--branch=pr")
    runner.run("sync")
    assert (runner.sees(), runner.git("rev-list", "--count", "HEAD")) == (("source 17", "cpu 17"), "1")
    runner.run("status", "--check")


def test_a_shallow_clone_of_a_private_copy(world, history):
    history.commit({"mine.txt": ""})
    history.git("clone", "--depth=1", history.path.as_uri(), world.root / "runner")
    runner = Repo(world, world.root / "runner")
    private = history.path.rename(world.root / "gone")
    assert "git fetch --unshallow" in runner.refuses("sync")
    private.rename(history.path)
    runner.run("sync")
    assert (runner.sees(), runner.git("rev-list", "--count", "HEAD")) == (("source 20", "cpu 20"), "1")


def test_a_tree_at_a_nightlys_own_commit_matches_it(history):
    history.git("fetch", "origin", "nightly")
    history.git("switch", "--detach", "FETCH_HEAD^")
    history.commit({"torch/other.py": "OTHER = 1\n"})
    assert history.run("sync").stdout.startswith("Ready.")
    assert history.sees() == ("source 19", "cpu 19")
    assert "HEAD is 1 commit ahead" in history.run("status", "--check").stdout


def test_a_pin_that_is_ahead_of_the_source_gets_a_warning(history, upstream):
    history.git("switch", "--detach", upstream.commits[16])
    done = history.run("sync", "--date", day(18))
    assert "newer than the source" in done.stderr
    assert done.stdout.startswith("Done, but the tree has problems.")
    assert history.sees() == ("source 16", "cpu 18")


def test_a_second_machine_gets_the_identical_build(world, tree, upstream):
    status, second = tree.status(), world.clone(upstream, "second")
    upstream.publish(19)
    second.run(
        "sync",
        "--wheel",
        f"{status['url']}#sha256={status['sha256']}",
        env={"NIGHTLY_CACHE_DIR": str(world.root / "other")},
    )
    assert second.status() == status | {"venv": str(second / "venv")}


@pytest.mark.linux
def test_a_dry_run_names_the_former_venv_and_the_library_links(world, tree, upstream):
    upstream.publish(19, {}, variants=("cu130",))
    plan = tree.run("sync", "--dry-run", "--cuda", "-p", world.root / "elsewhere").stdout
    assert f"unregister torch in {tree / 'venv'}\n" in plan
    assert "link the packages' GPU libraries" in plan


def test_a_build_in_use_that_has_left_the_index_and_the_cache_is_fetched_again(world, tree, upstream):
    upstream.publish(19)
    world.unlist(version(18))
    shutil.rmtree(world.cache)
    (tree / "torch/lib/libtorch.so").unlink()
    tree.run("sync")
    assert tree.sees() == ("source 18", "cpu 18")
