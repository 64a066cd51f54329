"""This nightly.py beside earlier releases: they share a cache, and this one takes over their trees."""

import signal
import subprocess
import sys

import pytest

from standins.world import TOOL, day, version, write

FIRST_RELEASE = "664e4b4"
SECOND_RELEASE = "707f2b2"
THIRD_RELEASE = "d6d28a5"


def release(world, commit):
    """Options for `Repo.run` that run an earlier release."""
    shown = subprocess.run(["git", "show", f"{commit}:nightly.py"], cwd=TOOL.parent, capture_output=True)
    assert shown.returncode == 0, "These tests need the project's history: run `git fetch --unshallow`."
    write(world.root, {f"{commit}/nightly.py": shown.stdout})
    return {"launcher": (sys.executable, world.root / commit / "nightly.py")}


@pytest.fixture
def first(world):
    return release(world, FIRST_RELEASE)


@pytest.fixture
def second(world):
    return release(world, SECOND_RELEASE)


@pytest.fixture
def old_tree(world, clone, upstream, first):
    """A tree of the first release's, whose next pull changes git, files and a requirement."""
    clone.run("checkout", "-b", "work", **first)
    clone.commit({"mine.txt": ""})
    world.release("dep", "2.0")
    upstream.publish(19, requires=("dep==2.0",))
    return clone


def without_marks(tree):
    *git, files = tree.state()
    marks = ("/INSTALLER", "/REQUESTED", "/RECORD", "/_nightly_torch.py", "/nightly-torch_hook.pth")
    return git, {path: digest for path, digest in files.items() if not path.endswith(marks)}


def test_its_tree_needs_only_marks_on_its_packages_and_rolls_back(old_tree, first):
    before = without_marks(old_tree)
    old_tree.run("pull", **first)
    pulled = without_marks(old_tree)
    old_tree.run("pull", "--offline")
    assert without_marks(old_tree) == pulled
    assert old_tree.run("pull", "--offline").stdout.startswith("Already up to date.")
    old_tree.run("rollback", "--offline")
    assert without_marks(old_tree) == before


@pytest.mark.parametrize("commit", [FIRST_RELEASE, SECOND_RELEASE, THIRD_RELEASE])
def test_what_it_installed_for_a_build_goes_and_the_users_packages_stay(world, clone, upstream, commit):
    for name in ("nvidia-blas", "mine", "extra"):
        world.release(name, "1")
    world.release("cuda-toolkit", "1", requires=["nvidia-blas"])
    upstream.publish(19, requires=("cuda-toolkit==1",))
    clone.run("checkout", "-b", "work", "--with", "extra", **release(world, commit))
    clone.install("mine")
    upstream.publish(20, requires=())
    clone.run("pull", "--without", "extra")
    assert sorted(clone.installed()) == ["extra", "mine", "pip", "torch"]
    clone.run("rollback", "--offline")
    upstream.publish(21, requires=())
    assert "Uninstalled cuda-toolkit, nvidia-blas" in clone.run("pull").stderr


def test_a_package_of_the_users_that_the_second_release_upgraded_stays_theirs(world, clone, upstream, second):
    world.release("lib", "1"), world.release("lib", "2")
    clone.run("checkout", "-b", "work", **second)
    clone.install("lib==1")
    upstream.publish(19, requires=("lib==2",))
    clone.run("pull", **second)
    upstream.publish(20, requires=())
    clone.run("pull")
    assert clone.installed()["lib"] == "2"


@pytest.mark.posix
@pytest.mark.parametrize(
    ("hook", "arguments"),
    [
        ("pre-merge-commit", "pull"),
        ("post-merge", "pull"),
        ("post-checkout", "pull --rebase"),
        ("post-rewrite", "pull --rebase"),
        ("post-checkout", "checkout -b next --fresh -y"),
    ],
)
def test_its_killed_run_is_undone(old_tree, first, hook, arguments):
    before = without_marks(old_tree)
    old_tree.hook_once(hook, "kill -9 0")
    old_tree.run(*arguments.split(), code=-signal.SIGKILL, start_new_session=True, **first)
    old_tree.run("sync", "--date", day(1), code=1)  # it recovers, and then finds no such build
    assert without_marks(old_tree) == before


@pytest.mark.posix
@pytest.mark.parametrize(
    ("hook", "script"),
    [
        ("pre-merge-commit", "kill -9 0"),
        ("post-merge", "kill -9 0"),
        ("post-merge", "touch ../die"),  # in the import check, once the work is back in the tree
    ],
)
def test_the_second_releases_killed_autostash_is_undone_even_after_gc(old_tree, upstream, second, hook, script):
    dying = f"import os\nif os.path.exists({str(old_tree.world.root / 'die')!r}): os.killpg(0, 9)\nVALUE = 20\n"
    upstream.publish(20, {"torch/feature.py": dying, "later.txt": ""})
    write(old_tree.path, {"mine.txt": "staged"})
    old_tree.git("add", "mine.txt")
    write(old_tree.path, {"mine.txt": "unstaged", "torch/other.py": None})
    before = without_marks(old_tree)
    old_tree.hook_once(hook, script)
    old_tree.run("pull", "--autostash", code=-signal.SIGKILL, start_new_session=True, **second)
    old_tree.git("gc", "--prune=now")
    old_tree.run("sync", "--date", day(1), code=1)
    assert (without_marks(old_tree), old_tree.git("show", ":mine.txt")) == (before, "staged")
    assert old_tree.git("for-each-ref", "refs/nightly") == ""


def test_its_cut_download_is_resumed(world, clone, first):
    world.cdn.fail(r"\.whl", times=1, cut=900)
    world.cdn.fail(r"\.whl", times=1, status=404)
    clone.run("checkout", code=1, **first)
    assert "Resuming after" in clone.run("checkout").stderr


@pytest.mark.posix
def test_its_bisection_is_resumed(old_tree, first):
    script = "import os, torch\nif torch.VALUE == 'source 19': os.kill(os.getppid(), int(os.environ['SIGNAL'])); 1/0"
    arguments = ("bisect", "--good", day(18), "--", "python", "-c", script)
    old_tree.run(*arguments, code=130, env={"SIGNAL": "2"}, **first)
    assert "Resuming with 1 earlier result" in old_tree.run(*arguments, env={"SIGNAL": "0"}).stderr


def test_each_uses_the_others_cache_entries_and_respects_its_claims(world, tree, upstream, first):
    theirs = world.clone(upstream, "theirs")
    theirs.run("checkout", **first)
    assert (theirs.sees(), len(world.cdn.requests)) == (("source 18", "cpu 18"), 1)
    for number in (19, 20):
        upstream.publish(number)
        tree.run("pull")
    tree.run("cache", "prune")
    tree.run("cache", "prune", **first)
    listing = tree.run("cache", **first).stdout
    assert [number for number in (18, 19, 20) if version(number) in listing] == [18, 19, 20]


def test_it_refuses_this_ones_tree_and_works_again_as_the_manual_says(tree, first):
    assert "Update nightly.py" in tree.refuses("sync", **first)
    tree.run("clean")
    (tree / ".git/nightly/receipt.json").unlink()
    tree.run("sync", **first)
    assert tree.sees() == ("source 18", "cpu 18")


@pytest.mark.posix
@pytest.mark.parametrize("has_own_hook", [False, True])
def test_the_second_releases_hooks_work_and_then_outlive_it(world, clone, upstream, second, has_own_hook):
    clone.run("checkout", "-b", "work", **second)
    clone.git("branch", "old")
    if has_own_hook:
        write(clone.path, {".git/hooks/post-checkout": "#!/bin/sh\necho called >> ../calls\n"})
        (clone / ".git/hooks/post-checkout").chmod(0o755)
    clone.run("hooks", "install", **second)
    assert clone.status()["problems"] == []
    upstream.publish(19)
    clone.run("pull")
    second["launcher"][1].unlink()
    clone.git("switch", "old")
    assert (clone.sees(), (world.root / "calls").exists()) == (("source 18", "cpu 18"), has_own_hook)
