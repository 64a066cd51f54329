"""Only what is ours and unchanged is deleted. Anything else is left, or saved with a message."""

import json
import shutil
import signal
import subprocess
import sys

import pytest

from standins.world import Repo, write

pytestmark = pytest.mark.posix


def saved(tree, path):
    return [copy.read_text() for copy in tree.path.glob(f"nightly/saved/*/{path}")]


def kill_in_hook(tree, hook, *arguments):
    tree.hook_once(hook, "kill -9 0")
    tree.run(*arguments, code=-signal.SIGKILL, start_new_session=True)
    tree.remove_git_locks()


def copy_of(tree):
    return Repo(tree.world, shutil.copytree(tree.path, tree.world.root / "copy", symlinks=True))


def test_an_edit_to_a_placed_file_while_the_installer_runs(world, tree, upstream):
    world.release("more", "1.0")
    upstream.publish(19, requires=("more",))
    world.pypi.fail("/simple/more/", times=1, then=lambda: write(tree.path, {"torch/version.py": "# Mine"}))
    assert "copies are in" in tree.run("pull").stderr
    assert saved(tree, "torch/version.py") == ["# Mine"]


@pytest.mark.parametrize("flags", [(), ("--rebase",)])
@pytest.mark.parametrize("failure", ["conflict", "import", "same file"])
def test_a_failed_pull_keeps_a_hidden_edit_and_a_staged_submodule_pointer(tree, upstream, flags, failure):
    tree.git("update-index", "--add", "--cacheinfo", f"160000,{'1' * 40},sub")
    tree.commit({"torch/other.py": "OTHER = 'mine'\n"})
    (tree / "sub").mkdir()
    tree.git("update-index", "--cacheinfo", f"160000,{'2' * 40},sub")
    tree.git("update-index", "--assume-unchanged", "README.md")
    write(tree.path, {"README.md": "Hidden"})
    changed = {"conflict": "torch/other.py", "import": "new.txt", "same file": "README.md"}[failure]
    upstream.publish(19, {changed: "# Theirs\n"}, native="unloadable")
    tree.refuses("pull", *flags)
    assert tree.git("rev-parse", ":sub") == "2" * 40


def test_an_edit_to_a_moved_file_before_the_import_check_fails(tree, upstream):
    upstream.publish(19, native="unloadable")
    tree.hook_once("post-merge", "echo '# Mine' >> torch/feature.py")
    tree.refuses("pull")
    assert saved(tree, "torch/feature.py") == ["VALUE = 'source 19'\n# Mine\n"]


def test_a_commit_before_the_import_check_fails_stays_and_the_way_on_is_named(tree, upstream):
    upstream.publish(19, native="unloadable")
    tree.hook_once("post-merge", "git commit --allow-empty -m Mine")
    said = tree.run("pull", code=1).stderr
    assert tree.git("log", "-1", "--format=%s") == "Mine"
    assert "HEAD was not moved back, as you have worked in the tree since (work at" in said
    assert "`nightly.py sync` gets the binaries for it" in said
    assert "undone" not in said


def test_a_merge_that_the_user_began_after_a_kill(tree, upstream):
    tree.git("switch", "-c", "side")
    side = tree.commit({"torch/feature.py": "VALUE = 'side'\n"})
    tree.git("switch", "work")
    tree.commit({"torch/other.py": "OTHER = 1\n"})
    upstream.publish(19)
    kill_in_hook(tree, "pre-merge-commit", "pull")
    tree.git("merge", "--no-commit", "side")
    tree.run("sync")
    assert (tree.git("rev-parse", "MERGE_HEAD"), tree.sees()) == (side, ("side", "cpu 18"))


def test_the_users_own_move_to_the_same_commit_after_a_kill(tree, upstream):
    upstream.publish(19)
    kill_in_hook(tree, "reference-transaction", "pull")
    tree.git("merge", upstream.commits[19])
    tree.run("sync")
    assert tree.sees() == ("source 19", "cpu 19")


def test_a_venv_that_another_checkout_used_after_a_kill(world, clone, upstream):
    second = world.clone(upstream, "second")
    kill_in_hook(clone, "post-checkout", "checkout", "-p", second / "venv")
    second.run("checkout")
    assert "another checkout has come to use it" in clone.run("clean").stderr
    second.run("status", "--check")


def test_a_venv_that_the_user_added_to_after_a_kill(world, clone):
    kill_in_hook(clone, "post-checkout", "checkout")
    world.release("mine", "1.0", requires=("dep",))
    clone.program("pip", "install", "mine")
    write(clone.path, {"venv/src/work.py": "# Years"})
    assert "keeping" in clone.run("clean").stderr
    assert (set(clone.installed()), (clone / "venv/src/work.py").exists()) == ({"pip", "dep", "mine"}, True)


def test_a_copied_checkout_gets_a_venv_of_its_own(world, clone):
    clone.run("checkout", "-p", "../env")
    copy = copy_of(clone)
    assert f"The venv {copy / 'venv'} is missing" in copy.status()["problems"][0]
    copy.run("sync")
    assert copy.sees() == ("source 18", "cpu 18")
    clone.run("status", "--check")


def test_a_copy_does_not_undo_or_clean_in_the_originals_venv(world, clone, upstream):
    clone.run("checkout", "-p", "../env")
    upstream.publish(19)
    kill_in_hook(clone, "post-merge", "pull")
    venv_before = sorted(world.root.glob("env/**/*"))
    copy_of(clone).run("clean", "--all")
    assert sorted(world.root.glob("env/**/*")) == venv_before


def test_a_copy_of_a_worktree_is_refused(world, tree):
    tree.git("worktree", "add", "../second")
    assert "is a copy of the worktree" in copy_of(Repo(world, world.root / "second")).refuses("sync")


def test_force_keeps_what_is_small_and_names_what_it_does_not_keep(clone):
    obstacles = {
        "version.py": "# Mine",
        "lib/libtorch.so": bytes(2_000_000),
        "include/api.h": "// The same every day\n",
    }
    write(clone / "torch", obstacles)
    assert "1 file of over 1 MB without a copy: torch/lib/libtorch.so" in clone.run("checkout", "--force").stderr
    assert [path.name for path in clone.path.glob("nightly/saved/*/**/*.*")] == ["version.py"]
    assert saved(clone, "torch/version.py") == ["# Mine"]


def test_an_editable_install_with_compiled_files_is_saved(clone):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", clone / "venv"], check=True)
    origin = json.dumps({"url": clone.path.as_uri(), "dir_info": {"editable": True}})
    files = {"torch/lib/libtorch.so": "An hour", "torch-2.15.0a0.dist-info/direct_url.json": origin}
    write(clone.site, files | {"torch-2.15.0a0.dist-info/RECORD": "".join(f"{name},,\n" for name in files)})
    assert "copies are in" in clone.run("checkout").stderr
    assert saved(clone, "lib/*/site-packages/torch/lib/libtorch.so") == ["An hour"]


@pytest.mark.parametrize("with_our_files", [False, True])
def test_a_commit_after_git_was_killed_between_the_files_and_head(tree, upstream, with_our_files):
    upstream.publish(19)
    kill_in_hook(tree, "reference-transaction", "checkout", "-b", "next")
    write(tree.path, {"README.md": "Mine"})
    tree.git("commit", "-m", "Mine", "--all" if with_our_files else "README.md")
    said = tree.run("sync").stderr
    assert ("your commits hold torch/feature.py" in said) == with_our_files
    assert tree.sees() == ("source 19" if with_our_files else "source 18", "cpu 18")
    assert tree.git("status", "--porcelain") == ""


def test_clean_does_not_make_a_copys_venv_look_sound(world, tree):
    copy = Repo(world, shutil.copytree(tree.path, world.root / "copy", symlinks=True))
    copy.run("clean")
    assert "was moved" in copy.refuses("sync")
    copy.run("clean", "--all")
    copy.install("dep")
    copy.run("sync")


def test_a_failed_pull_brings_back_the_folder_of_a_submodule_that_it_dropped(tree, upstream):
    upstream.git("update-index", "--add", "--cacheinfo", f"160000,{upstream.head},third_party/library")
    upstream.publish(19)
    tree.run("pull")
    upstream.git("rm", "--cached", "third_party/library")
    upstream.publish(20, native="unloadable")
    assert "undefined symbol" in tree.refuses("pull")
