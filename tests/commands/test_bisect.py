"""bisect: planted regressions are found, in few steps, without touching the user's tree."""

import json
import shlex
import signal

import pytest

from standins.world import LAUNCHER, day, version, write

# It notes each run. `OTHER` is the Python regression, the library's content the native one.
SCRIPT = """\
import sys, torch, torch.other
print(torch.__version__, file=open({runs!r}, "a"))
{extra}
sys.exit(torch.other.OTHER != 0 or "regressed" in torch.native())
"""


def command(world, extra=""):
    return "--", "python", "-c", SCRIPT.format(runs=str(world.root / "runs"), extra=extra)


def runs(world):
    return (world.root / "runs").read_text().split()


def plant(upstream, native=False, unloadable=(), days=range(5, 21)):
    """Nightlies with a regression among the seven commits of day 12. Returns those commits."""
    commits = []
    for number in days:
        for index in range(7 if number == 12 else 0):
            culprit = {"torch/csrc/op.cpp": "// 1\n"} if native else {"torch/other.py": "OTHER = 1\n"}
            commits.append(upstream.commit(culprit if index == 4 else {f"torch/file{index}.py": ""}, f"Change {index}"))
        library = "unloadable" if number in unloadable else "regressed" if native and number >= 12 else None
        upstream.publish(number, native=library)
    return commits


def test_a_python_regression_is_traced_to_its_commit(world, tree, upstream):
    """From the root of a dev tree, whose own torch would otherwise be imported."""
    world.unlist(version(18))
    commits = plant(upstream, days=range(2, 18))
    write(tree.path, {"README.md": "Uncommitted"})
    before = tree.state(), tree.git("worktree", "list"), (tree / ".git/info/exclude").read_text()
    done = tree.run("bisect", "--json", "--good", day(2), "--bad", day(17), *command(world))
    result = json.loads(done.stdout)
    assert (result["last_good"], result["first_bad"], result["commit"]) == (version(11), version(12), commits[4])
    assert len(runs(world)) <= 2 + 4 + 1 + 3  # the ends, 16 builds, the old source, 8 commits
    assert "about 3 steps left" in done.stderr
    assert (tree.state(), tree.git("worktree", "list"), (tree / ".git/info/exclude").read_text()) == before
    assert not list(world.cache.glob("v1/scratch/*"))


def test_a_native_regression_blames_no_commit(world, upstream):
    clone = world.clone(upstream)
    commits = plant(upstream, native=True)
    said = clone.run("bisect", *command(world)).stdout  # searching backwards for a good build
    assert f"last good {version(11)}\n   first bad {version(12)}\n" in said
    assert f"https://github.com/pytorch/pytorch/compare/{upstream.commits[11]}...{upstream.commits[12]}" in said
    assert said.endswith(f"These commits touch native sources:\n  {commits[4]} Change 4\n")
    assert len(runs(world)) <= 1 + 4 + 3 + 1


def test_skips_leave_a_range(world, upstream):
    clone = world.clone(upstream)
    plant(upstream, native=True, unloadable=[11], days=range(9, 15))
    skip = f"if torch.__version__ == {version(12)!r}: sys.exit(125)"
    result = json.loads(clone.run("bisect", "--json", "--good", day(9), *command(world, skip)).stdout)
    assert (result["last_good"], result["skipped"], result["first_bad"]) == (
        version(10),
        [version(11), version(12)],
        version(13),
    )
    assert (result["commit"], result["cause"]) == (None, "native")


@pytest.mark.parametrize("failure", ["import os; os.abort()", "import time; time.sleep(60)"])
def test_a_crash_or_a_time_out_is_bad(world, clone, upstream, failure):
    world.release("helper", "1.0")
    upstream.publish(19)
    script = f"import helper, torch\nif torch.VALUE == 'source 19': {failure}"
    flags = ("--json", "--good", day(18), "--timeout", "3", "--with", "helper")
    assert (
        json.loads(clone.run("bisect", *flags, "--", "python", "-c", script).stdout)["commit"] == upstream.commits[19]
    )


def test_both_ends_are_verified(clone, upstream):
    upstream.publish(19)
    good = ("bisect", "--good", day(18), "--")
    assert "should be bad, but is good" in clone.refuses(*good, "python", "-c", "")
    assert "No module named 'scipy'" in clone.refuses(*good, "python", "-c", "import scipy")
    assert "the oldest on the index, is good" in clone.refuses("bisect", "--", "python", "-c", "1/0")
    assert "cannot run no-such-program" in clone.refuses(*good, "no-such-program")
    assert "earlier than --bad" in clone.refuses("bisect", "--good", day(19), "--bad", day(18), "--", "python")
    assert "needs a command" in clone.refuses("bisect", "--good", day(18), code=2)


@pytest.mark.posix
@pytest.mark.parametrize(("number", "code"), [(signal.SIGINT, 130), (9, -9)])
def test_it_resumes_after_an_interruption(world, upstream, number, code):
    clone = world.clone(upstream)
    plant(upstream, native=True, days=range(9, 15))
    third = (
        f"import os\nif len(open({str(world.root / 'runs')!r}).readlines()) == 3: os.kill(os.getppid(), {int(number)})"
    )
    arguments = ("bisect", "--good", day(9), *command(world, third))
    clone.run(*arguments, code=code)
    done = clone.run(*arguments)
    assert "Resuming with 2 earlier results" in done.stderr
    assert f"first bad {version(12)}" in done.stdout
    assert runs(world).count(version(9)) == 1
    assert len(clone.git("worktree", "list").split("\n")) == 1
    assert "nightly.py" not in (clone / ".git/info/exclude").read_text()


@pytest.mark.posix
@pytest.mark.parametrize("words", ["python repro.py", "python -m repro", "sh -c 'python repro.py'"])
def test_it_does_not_resume_once_the_script_has_changed(tree, upstream, words):
    upstream.publish(19)
    stop = "import os, torch\nif torch.VALUE == 'source 19': os.killpg(int(open('../group').read()), 15)"
    write(tree.path, {"repro.py": stop})
    launcher = ("sh", "-c", 'echo $$ > ../group; exec "$@"', "sh", *LAUNCHER)
    arguments = ("bisect", "--good", day(18), "--", *shlex.split(words))
    tree.run(*arguments, code=130, launcher=launcher, start_new_session=True)
    write(tree.path, {"repro.py": "exit(1)"})
    assert "should be good, but is bad" in tree.run(*arguments, code=1).stderr


def test_a_python_that_ignores_its_variables_still_imports_the_build_under_test(tree, upstream):
    upstream.publish(19)
    test = ("python", "-E", "-c", "import torch; assert torch.VALUE == 'source 18'")
    assert upstream.commits[19] in tree.run("bisect", "--good", day(18), "--", *test).stdout


@pytest.mark.parametrize("ends", [("--good", day(18)), ()])
def test_a_regression_that_breaks_the_import(clone, upstream, ends):
    upstream.publish(19)
    culprit = upstream.commit({"torch/__init__.py": "import sympy\n"})
    for number in (20, 21):
        upstream.publish(number)
    done = clone.run("bisect", "--json", *ends, "--", "python", "-c", "import torch")
    assert "Bisecting the import itself" in done.stderr
    assert (json.loads(done.stdout)["first_bad"], json.loads(done.stdout)["commit"]) == (version(20), culprit)


def test_the_command_does_not_get_the_variables_of_a_git_hook(world, tree, upstream):
    plant(upstream, native=True, days=(11, 12))
    check = "import os; assert 'GIT_DIR' not in os.environ"
    said = tree.run("bisect", "--good", day(11), "--bad", day(12), *command(world, check), env={"GIT_DIR": ".git"})
    assert f"first bad {version(12)}" in said.stdout
