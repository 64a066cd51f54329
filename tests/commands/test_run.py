"""run: a command in this tree's venv, with the binaries for HEAD."""

import os
import shutil
import signal
import subprocess
import sys

import pytest

from standins.world import SCRIPTS, TOOL, Repo, day, write

SEES = ("python", "-I", "-c", "import torch; print(torch.__file__, torch.native(), torch.__version__)")


def binaries_seen_by(tree):
    return " ".join(tree.run("run", "--", *SEES).stdout.split()[1:3])


def test_the_streams_and_the_exit_code_are_the_commands(tree):
    code = "import sys; print(input().upper()); print('--json', file=sys.stderr); sys.exit(7)"
    process = tree.start("run", "--", "python", "-c", code, "--help", stdin=subprocess.PIPE)
    assert (*process.communicate("hello\n"), process.returncode) == ("HELLO\n", "--json\n", 7)
    assert "found no program nonsense" in tree.run("run", "--", "nonsense", code=127).stderr


def test_another_trees_venv_is_left_out_and_status_notices_it(world, tree):
    tree.git("worktree", "add", "--detach", "../review")
    review = Repo(world, world.root / "review")
    assert "run `nightly.py sync`" in review.refuses("run", "--", "python")
    review.run("sync")
    scripts = tree / "venv" / SCRIPTS
    (scripts / "only-there").symlink_to(scripts / "python")
    active = {"VIRTUAL_ENV": str(tree / "venv"), "PATH": f"{scripts}{os.pathsep}{world.env['PATH']}"}
    assert review.run("run", "--", *SEES, env=active).stdout.startswith(str(review.path))
    review.run("run", "--", "only-there", env=active, code=127)
    assert f"The active venv {tree / 'venv'} has the torch of" in review.run("status", env=active).stdout
    assert "active" not in tree.run("status", env=active).stdout
    here = tree.run("-C", review.path, "run", "--", "python", "-c", "import torch; print(torch.__file__)")
    assert here.stdout.startswith(str(review.path))


def test_the_binaries_follow_head_without_a_network(world, tree, upstream):
    tree.git("branch", "old")
    upstream.publish(19)
    tree.run("pull")
    world.index.requests.clear()
    for branch, binaries in (("old", "cpu 18"), ("work", "cpu 19")):
        tree.git("switch", branch)
        assert binaries_seen_by(tree) == binaries
    tree.git("switch", "main")
    assert "To download them, run `nightly.py sync`" in tree.refuses("run", "--", *SEES)
    assert world.index.requests == []


def test_an_older_build_that_the_user_chose_stays_across_a_commit(tree, upstream):
    upstream.publish(19)
    tree.run("pull")
    tree.run("sync", "--date", day(18))
    tree.commit({"mine.txt": ""})
    assert binaries_seen_by(tree) == "cpu 18"


def test_a_version_py_from_lint_is_restored_quietly(tree):
    write(tree.path, {"torch/version.py": "__version__ = '2.15.0a0+git1234567'\n"})
    done = tree.run("run", "--", *SEES)
    assert (done.stdout.split()[-1], done.stderr) == (tree.status()["version"], "")


def test_a_build_that_was_taken_for_want_of_a_newer_one_gives_way(world, tree, upstream):
    upstream.publish(19, {"torch/csrc/op.cpp": "// 19\n"})
    tree.git("pull", "origin", "main")
    tree.run("sync", "--offline")
    world.clone(upstream, "other").run("checkout")
    assert binaries_seen_by(tree) == "cpu 19"


def test_after_a_soft_reset_the_binaries_fit_the_files(tree, upstream):
    upstream.publish(19, {"torch/csrc/op.cpp": "// 19\n"})
    tree.run("pull")
    tree.git("reset", "--soft", upstream.commits[18])
    assert binaries_seen_by(tree) == "cpu 19"


def test_a_second_torch_and_another_version_of_a_pin_are_put_right(world, clone, upstream):
    world.release("triton", "1"), world.release("triton", "2")
    upstream.publish(19, requires=("triton==2",))
    clone.run("checkout")
    clone.install(world.release("torch", "2.0", requires=["triton==1"]))
    assert "put back triton 2" in clone.run("run", "--", *SEES).stderr
    assert (clone.installed()["triton"], clone.status()["problems"]) == ("2", [])


def test_a_pin_that_cannot_be_met_without_a_network_is_refused(world, tree):
    tree.program("pip", "uninstall", "-y", "dep")
    shutil.rmtree(world.root / "uv")
    assert "does not meet the requirement dep" in tree.refuses("run", "--", *SEES)


def test_a_venv_that_another_tree_has_taken_is_refused(world, tree, upstream):
    other = world.clone(upstream, "other")
    other.run("checkout", "-p", tree / "venv")
    assert f"now has the torch of {other.path}" in tree.refuses("run", "--", *SEES)


@pytest.mark.posix
@pytest.mark.parametrize(
    ("start", "is_foreign"),
    [
        ("#!{other}", True),
        ("#!{other} -E", True),
        ("#!/bin/sh\n'''exec' '{other}' \"$0\"\n' '''", True),
        ('#!/usr/bin/env bash\nset -e\nexec "/home/me/.pyenv/libexec/pyenv" exec "$0"', True),
        ("#!/usr/bin/env python3", False),
        ("#!{own}", False),
        ("#!/bin/sh\n# Not /usr/bin/python3 at all", False),
    ],
)
def test_a_script_for_another_python_is_refused(world, tree, start, is_foreign):
    world.fake_program("tool", "")
    write(world.root, {"programs/tool": start.format(other=sys.executable, own=tree / "venv/bin/python") + "\n"})
    done = tree.run("run", "--", "tool", code=int(is_foreign))
    assert ("and not on the venv's Python" in done.stderr) == is_foreign


def test_an_edit_that_cannot_be_built_is_refused_unless_no_build_is_given(tree):
    write(tree.path, {"CMakeLists.txt": ""})
    assert "`nightly.py run --no-build`" in tree.refuses("run", "--", *SEES)
    assert "cpu 18" in tree.run("run", "--no-build", "--", *SEES).stdout


@pytest.mark.posix
def test_from_a_hook_of_the_users_it_runs_its_command(world, tree, upstream):
    tree.commit({"mine.txt": ""})
    upstream.publish(19)
    tree.hook_once("pre-merge-commit", f"{sys.executable} {TOOL} run -- touch ../ran")
    tree.run("pull")
    assert (world.root / "ran").exists()


@pytest.mark.posix
def test_signals_reach_the_command_and_no_lock_is_held(tree):
    tree.commit({"mine.txt": ""})
    process = tree.start("run", "--", "sh", "-c", "yes | head -n 1; exec sleep 600")
    assert process.stdout.readline() == "y\n"
    assert "Waiting" not in tree.run("sync").stderr
    process.terminate()
    assert (process.communicate()[1], process.returncode) == ("", -signal.SIGTERM)


def test_a_caller_of_main_gets_the_exit_code_back(tree):
    code = f"import sys; sys.path[0] = {str(TOOL.parent)!r}; import nightly; print(nightly.main(sys.argv[1:]))"
    assert tree.run("run", "--", "python", "-c", "exit(7)", launcher=(sys.executable, "-c", code)).stdout == "7\n"
