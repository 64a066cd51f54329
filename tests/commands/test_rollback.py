"""rollback: binaries, requirements and git go back together."""

import pytest

from standins.world import day, version, write


@pytest.mark.parametrize("installer", ["pip", "uv"])
def test_everything_goes_back_without_the_network(world, tree, upstream, installer):
    tree.commit({"mine.txt": ""})
    before = tree.state()
    world.release("dep", "2.0", {"dep/__init__.py": "VERSION = '2.0'\n", "dep/new.py": ""})
    world.release("extra", "1.0")
    upstream.publish(19, requires=("dep==2.0", "extra"))
    tree.run("pull", "--installer", installer)
    after = tree.state()
    for server in (world.index, world.cdn, world.pypi):
        server.fail("", status=500)
    tree.run("rollback", "--offline", "--installer", installer)
    assert tree.state() == before
    assert tree.sees() == ("source 18", "cpu 18")
    tree.run("rollback")  # and forth again
    assert tree.state() == after


@pytest.mark.fast
def test_a_checkout_goes_back_to_the_old_branch(tree, upstream):
    before = tree.state()
    upstream.publish(19)
    tree.run("checkout", "-b", "next")
    plan = tree.run("rollback", "--dry-run").stdout
    assert "git switch to work" in plan
    assert "git delete the branch next" in plan
    assert tree.branch == "next"
    tree.run("rollback")
    assert tree.state() == before


def test_a_run_that_changed_nothing_does_not_use_up_the_way_back(tree, upstream):
    upstream.publish(19)
    tree.run("pull")
    (tree / "torch/lib/libtorch.so").unlink()
    tree.run("pull")
    tree.run("rollback")
    assert tree.sees() == ("source 18", "cpu 18")


def test_later_commits_are_never_dropped(tree, upstream):
    upstream.publish(19)
    tree.run("pull")
    write(tree.path, {"README.md": "Uncommitted"})
    assert "uncommitted changes" in tree.refuses("rollback")
    tree.commit({"README.md": "Committed"})
    said = tree.refuses("rollback")
    assert f"sync --wheel-version {version(18)}" in said
    assert f"git rebase --onto {upstream.commits[18][:12]} {upstream.commits[19][:12]}" in said
    tree.git("rebase", "--onto", upstream.commits[18], upstream.commits[19])
    tree.run("sync")
    assert tree.sees() == ("source 18", "cpu 18")


def test_after_a_sync_git_stays(tree, upstream):
    upstream.publish(19)
    tree.run("pull")
    tree.run("sync", "--date", day(18))
    commit = tree.commit({"mine.txt": ""})
    tree.run("rollback")
    assert (tree.head, tree.sees()) == (commit, ("source 19", "cpu 19"))


def test_the_first_build_has_nothing_before_it(tree):
    assert "no earlier build" in tree.refuses("rollback")


def test_on_another_branch_no_rebase_is_suggested(tree, upstream):
    upstream.publish(19)
    tree.run("pull")
    tree.git("switch", "main")
    assert "rebase" not in tree.refuses("rollback")


def test_a_package_that_was_removed_and_installed_again_comes_back_whole(world, tree, upstream):
    """Nothing tells beforehand that the new `kernels` needs `helper` too."""
    world.release("helper", "1.0")
    for number in (19, 20):
        world.release("kernels", str(number), requires=["helper==1.0"])
        upstream.publish(number, requires=(f"kernels=={number}",))
        tree.run("pull", "--installer", "uv")
    tree.run("rollback", "--offline")
    assert tree.python("import helper, kernels; print(helper.VERSION, kernels.VERSION)") == "1.0 19"
    tree.run("status", "--check")


@pytest.mark.parametrize("by", ["rollback", pytest.param("hook", marks=pytest.mark.posix)])
def test_what_the_user_has_installed_since_stays(world, tree, upstream, by):
    for name in ("dep", "kernels", "loose", "added", "needless"):
        for number in ("1.0", "2.0", "3.0"):
            world.release(name, number)
    world.release("mine", "1.0", requires=["added"])
    upstream.publish(19, requires=("dep==1.0", "kernels==1.0", "loose==1.0"))
    tree.run("pull")
    upstream.publish(20, requires=("dep>=1.0", "kernels==2.0", "loose==2.0", "added", "needless"))
    tree.run("pull")
    tree.install("mine")
    tree.install_editable("kernels", "9.0")
    if by == "hook":
        tree.run("hooks", "install")
        tree.git("switch", "--detach", "HEAD^")
    else:
        tree.run("rollback", "--offline")
    installed = tree.installed()
    assert [installed.get(name) for name in ("kernels", "loose", "added", "needless")] == ["9.0", "1.0", "3.0", None]
    assert (tree.sees()[1], (tree.site / "_kernels.so").exists()) == ("cpu 19", True)


def test_a_build_of_triton_does_not_return_over_the_users_editable(world, tree, upstream):
    for number in (19, 20):
        world.release("triton-rocm", str(number), {"triton/__init__.py": "VERSION = 'theirs'"}, nightly="cpu")
        upstream.publish(number, requires=(f"triton-rocm=={number}",))
        tree.run("pull")
    tree.program("pip", "uninstall", "-y", "triton-rocm")
    tree.install_editable("triton", "9.0")
    tree.run("rollback")
    assert tree.python("import triton; print(triton.VERSION)") == "mine"
