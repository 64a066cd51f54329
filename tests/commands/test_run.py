"""run: a command in this tree's venv, with the binaries for HEAD."""

import os
import signal
import subprocess
import sys

import pytest

from standins.world import SCRIPTS, TOOL, Repo, day, write

SEES = ("python", "-I", "-c", "import torch; print(torch.__file__, torch.native(), torch.__version__)")


def binaries_seen_by(tree):
    return " ".join(tree.run("run", "--", *SEES).stdout.split()[1:3])


@pytest.mark.fast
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
