"""Help, mistakes, and output on a terminal, in a pipe and under GitHub Actions."""

import contextlib
import json
import os
import random
import re
import shlex
import subprocess
import sys

import pytest

import nightly
from standins.world import TOOL, Repo, version

COMMANDS = list(nightly.COMMANDS)


def test_no_command_prints_the_help(capsys):
    assert nightly.main([]) == 0
    said = capsys.readouterr().out
    assert [name for name in COMMANDS if name not in said] == []
    assert nightly.main(["--version"]) == 0
    assert capsys.readouterr().out == f"nightly.py {nightly.__version__}\n"


@pytest.mark.parametrize("command", COMMANDS)
def test_each_help_has_an_example_that_parses(capsys, command):
    assert nightly.main([command, "--help"]) == 0
    example = shlex.split(capsys.readouterr().out.partition("example:")[2])
    assert nightly._parse_arguments(example[1:]).command == command


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("chekout", "Did you mean checkout?"),
        ("pull --cdua", "Did you mean --cuda?"),
        ("sync --autostash", "help: --autostash is for checkout, pull, rollback. See"),
        ("pull --gpu", "help: See"),
        ("pull --no-cuda", "help: See"),
        ("run pytest", "run needs a command, after `--`"),
        ("cache prun", "Did you mean prune?"),
        ("pull --cuda twelve", "12.6, 126 or cu126"),
        ("build -j #4", "not a positive number"),
        ("build -j 1_0", "not a positive number"),
        ("build --max-files 0", "not a positive number"),
        ("bisect --timeout inf -- true", "'inf' is not"),
        ("bisect --timeout 1e3 -- true", "'1e3' is not"),
        ("checkout --pr 1234567890", "not the number of a pull request"),
        ("pull --cuda --rocm", "not allowed with"),
        ("pull https://me:hunter2@host/", "https://****@host/"),
    ],
)
def test_a_mistake_is_a_usage_error_with_a_hint(capsys, line, words):
    assert nightly.main(line.split()) == 2
    assert words in capsys.readouterr().err


def test_a_bug_has_its_own_exit_code_and_a_redacted_traceback(capsys):
    assert nightly._report(KeyError("https://me:hunter2@host/")) == 3
    assert "KeyError: 'https://****@host/'" in capsys.readouterr().err


def test_a_pipe_gets_plain_lines_and_json_stands_alone(clone):
    done = clone.run("checkout", "--json")
    assert json.loads(done.stdout) == clone.status() | {"changed": True}
    assert re.search(r"Downloaded \d+ kB", done.stderr)
    assert "\x1b" not in done.stderr
    assert clone.run("-q", "sync", "--no-dev-tools").stderr == ""


def test_with_json_a_failure_is_one_object_too(tree, upstream):
    def failure(*arguments, code=1):
        error = json.loads(tree.run(*arguments, "--json", code=code).stdout)["error"]
        assert error["message"]
        return error["kind"], error["paths"], error["remedy"]

    upstream.publish(19, {"torch/other.py": "OTHER = 'theirs'\n"})
    (tree / "torch/other.py").write_text("OTHER = 'mine'\n")
    assert failure("pull")[:2] == ("uncommitted-work", ["torch/other.py"])
    kind, paths, remedy = failure("pull", "--autostash")
    assert (kind, paths, "--keep-conflicts" in remedy) == ("conflict", ["torch/other.py"], True)
    assert failure("pull", "--nonsense", code=2)[0] == "usage"
    assert json.loads(tree.run("clean", "--json").stdout)["files"] == 4


def test_a_quiet_pull_with_nothing_new_prints_nothing(tree):
    tree.commit({"torch/csrc/op.cpp": "// Mine\n"})
    done = tree.run("pull", "-q")
    assert (done.stdout, done.stderr) == ("", "")


def on_a_terminal(repo, *arguments, typed=b"", **options):
    ours, theirs = os.openpty()
    process = repo.start(*arguments, stdin=theirs, stdout=theirs, stderr=theirs, **options)
    os.close(theirs)
    os.write(ours, typed)
    screen = b""
    with contextlib.suppress(OSError):
        while chunk := os.read(ours, 4096):
            screen += chunk
    os.close(ours)
    return process.wait(), screen.decode()


@pytest.mark.posix
def test_a_slow_install_shows_its_progress(world, clone):
    """The installer goes on only once its words have been shown."""
    seen = world.root / "seen"
    words = "echo 'Downloading https://me:hunter2@host/dep' >&2; printf half >&2"
    waiting = f"until [ -e {seen} ]; do sleep 0.1; done; exit 1"
    world.fake_program("uv", f'[ "$1" = --version ] && exit\n{words}\n{waiting}')
    progress = r"\d+ s so far: Downloading https://\*{4}@host/dep"
    process = clone.start("checkout")
    line = next(line for line in process.stderr if "so far" in line)
    seen.touch()
    process.communicate()
    assert re.fullmatch(rf" +Installing {progress}\n", line)
    world.fake_program("uv", f'[ "$1" = --version ] && exit\n{words}\nsleep 1; exit 1')
    assert re.search(rf"\r +{progress}", on_a_terminal(clone, "checkout", env={"TERM": "xterm"})[1])


@pytest.mark.posix
def test_a_terminal_gets_colour_a_bar_and_a_question(world, clone, upstream):
    upstream.publish(19, generated={"torch/lib/libbig.so": random.Random(1).randbytes(3_500_000)})
    world.cdn.rate, world.env["TERM"] = 4_000_000, "xterm"
    code, screen = on_a_terminal(clone, "checkout")
    assert (code, "\x1b[1;32m" in screen) == (0, True)
    assert re.search(r"\r +\[=* +\] .* of 4 MB, .*B/s, \d+ s left", screen)
    code, screen = on_a_terminal(clone, "sync", "--fresh", typed=b"n\n", env={"NO_COLOR": "1"})
    assert (code, "[y/N]" in screen, "\x1b" in screen) == (1, True, False)
    assert on_a_terminal(clone, "sync", "--fresh", typed=b"y\n")[0] == 0


def test_github_actions(world, clone, upstream):
    world.env |= {"GITHUB_ACTIONS": "true", "GITHUB_OUTPUT": str(world.root / "outputs")}
    said = clone.run("checkout").stderr
    marks = re.findall(r"(?m)^::(\w+)::", said)
    assert marks == ["group", "endgroup"] * said.count("::group::") != []
    outputs = f"version={version(18)}\ncommit={upstream.commits[18]}\nvenv={clone / 'venv'}\n"
    outputs += "changed=true\nnative_changes=[]\n"
    assert (world.root / "outputs").read_text() == outputs
    assert re.search(r"(?m)^::error::the branch main exists already%0Ahelp: ", clone.refuses("checkout", "-b", "main"))


@pytest.mark.posix
def test_odd_paths_and_settings_are_no_crash(world, clone):
    (world.root / "loop").symlink_to("loop")
    assert "is not a folder" in clone.refuses("-C", "~nobody-here", "status")
    assert "there is no file" in clone.refuses("sync", "--wheel", "~nobody-here/torch-1-py3-none-any.whl")
    assert "is not a venv" in clone.refuses("sync", "-p", world.root / "loop")
    assert version(18) in clone.run("list", env={"NIGHTLY_TIMEOUT": "9" * 15}).stdout


def test_a_dry_run_in_json_names_the_planned_build(clone):
    result = json.loads(clone.run("pull", "--dry-run", "--json").stdout)
    assert (result["version"], result["changed"], result["planned"]["version"]) == (None, False, version(18))


def test_main_leaves_the_interpreter_as_it_found_it(world):
    """In a Python that has to borrow `packaging` from pip's wheel."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", world.root / "venv"], check=True)
    code = f"""
import gc, signal, sys
sys.path.append({str(TOOL.parent)!r})
import nightly

def state():
    borrowed = [name for name in sys.modules if name.startswith(("pip.", "packaging"))]
    tuning = gc.get_threshold(), sys.getswitchinterval(), sys.stdout.errors
    return tuning, signal.getsignal(signal.SIGTERM), list(sys.path), borrowed

before = state()
codes = [nightly.main(["sync", "--wheel-version", "1.0", "--cpu", "--xpu"]) for _ in range(2)]
print(codes, state() == before)
"""
    assert Repo(world, world.root).python(code) == "[2, 2] True"
