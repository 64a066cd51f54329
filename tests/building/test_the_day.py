"""build among run, status, sync and clean."""

import json
import signal
import subprocess

import pytest

from standins.native import API, FORMULA, LATE, edit, publish, values
from standins.world import signalled, write

pytestmark = [pytest.mark.linux, pytest.mark.fast]
SHOW = ("run", "--", "python", "-c", "import torch; print(torch.get('formula'))")


def states(tree):
    status = tree.status()
    return {state: paths for state in ("live", "stale", "unbuildable") if (paths := status[f"native_{state}"])}


@pytest.mark.fast
def test_from_the_edit_back_to_the_nightly(dev):
    original = [path.read_bytes() for path in dev.path.glob("torch/*.so")]
    edit(dev, FORMULA, "- 1", "+ 100")
    assert "run `nightly.py build`" in dev.run("status", "--check", code=1).stdout
    assert (dev.run(*SHOW).stdout, states(dev)) == ("109\n", {"live": [FORMULA]})
    assert dev.git("status", "--porcelain") == f"M {FORMULA}"
    assert dev.run("build").stdout.startswith("Already up to date.")
    dev.git("restore", FORMULA)
    assert "an import still runs edits that you have taken back" in dev.run("status").stdout
    assert "are not compiled" in dev.program("python", "-c", "import torch").stderr
    assert (dev.run(*SHOW).stdout, states(dev)) == ("8\n", {})
    assert [path.read_bytes() for path in dev.path.glob("torch/*.so")] == original


def test_a_failure_or_a_kill_leaves_the_last_code_in_place(dev):
    edit(dev, FORMULA, "- 1", "+ 100")
    dev.run("build")
    edit(dev, FORMULA, "+ 100", "+ no_such_name")
    error = json.loads(dev.run("build", "--json", code=1).stdout)["error"]
    assert (error["kind"], f"\n{FORMULA}:9:" in error["message"]) == ("compile", True)
    edit(dev, FORMULA, "no_such_name", "200")
    write(dev.path, {"aten/src/ATen/Crash.cpp": "#include <cstdlib>\nstatic int crash = (std::abort(), 0);\n"})
    assert "`import torch` fails" in dev.refuses("build")
    write(dev.path, {"aten/src/ATen/Crash.cpp": None})
    for step in range(1, 100, 3):
        if dev.run("build", code=None, **signalled("SIGKILL", step)).returncode != -signal.SIGKILL:
            break
        dev.run("run", "--no-build", "--", "true")  # which recovers
        assert values(dev, "formula") in ([109], [209])
    assert (step > 4, values(dev, "formula")) == (True, [209])


def test_a_repeated_refusal_starts_no_compiler(world, dev):
    world.fake_program("counting", f'touch {world.root}/started; exec c++ "$@"')
    world.env["CXX"] = "counting"
    edit(dev, FORMULA, "thread_local long depth;", "thread_local long depth = 1;")
    first = dev.refuses(*SHOW)
    (world.root / "started").unlink()
    assert dev.refuses(*SHOW).split("error:")[1].split("log:")[0] in first
    assert ((world.root / "started").exists(), states(dev)) == (False, {"unbuildable": [FORMULA]})


def test_another_release_does_not_repeat_a_refusal_without_trying(dev):
    edit(dev, FORMULA, "thread_local long depth;", "thread_local long depth = 1;")
    dev.refuses("build")
    (record,) = (dev / ".git/nightly/build").glob("*/refusals.json")
    stored = json.loads(record.read_text())
    record.write_text(json.dumps(stored | {"release": stored["release"] + ".1"}))
    assert states(dev) == {"stale": [FORMULA]}


def test_a_file_that_is_saved_during_the_compile_is_compiled_again_before_a_run(world, dev):
    world.fake_program("saving", f'sed -i "s/+ 100/+ 200/" "{dev / FORMULA}"; exec c++ "$@"')
    edit(dev, FORMULA, "- 1", "+ 100")
    assert dev.run(*SHOW, env={"CXX": "saving"}).stdout == "209\n"


@pytest.mark.parametrize(("flags", "env"), [(["-j1"], {}), ([], {"MAX_JOBS": "1"})])
def test_the_number_of_compilers_is_limited(world, dev, flags, env):
    busy = world.root / "busy"
    world.fake_program("alone", f'mkdir {busy} && c++ "$@" && rmdir {busy}')
    edit(dev, API, "setting = 4", "setting = 5")
    edit(dev, LATE, "return 1", "return 2")
    dev.run("build", *flags, env={"CXX": "alone", **env})
    assert values(dev, "setting", "late") == [5, 2]


def test_cxx_ccache_and_debug(world, dev):
    for name, program in (("ccache", ""), ("my-c++", "c++")):
        world.fake_program(name, f'echo {name} "$@" >> {world.root}/calls\nexec {program} "$@"')
    edit(dev, FORMULA, "- 1", "+ 100")
    assert "needs no-such-c++" in dev.refuses("build", env={"CXX": "no-such-c++"})
    dev.run("build", "--debug", env={"CXX": "my-c++ -pipe"})
    calls = (world.root / "calls").read_text().split("\n")
    assert any(call.startswith(f"ccache {world.root}/programs/my-c++ -pipe ") and "-O0 -g -c" in call for call in calls)
    lines = subprocess.check_output(["nm", "-l", dev / "torch/_nightly.libtorch_cpu.so"], text=True)
    assert f"{dev / FORMULA}:9" in lines


def test_sync_keeps_the_code_and_another_build_and_clean_drop_it(dev, upstream):
    dev.git("branch", "old")
    dev.run("hooks", "install")
    edit(dev, FORMULA, "- 1", "+ 100")
    dev.git("commit", "--all", "-m", "Mine")
    dev.run("build")
    dev.run("build", "--compile-commands")
    dev.run("sync")
    assert values(dev, "formula") == [109]
    switch = subprocess.run(["git", "switch", "old"], cwd=dev.path, env=dev.world.env, capture_output=True, text=True)
    assert f"your changes to {FORMULA} are not compiled yet: run `nightly.py build`" in switch.stderr
    dev.git("switch", "work")
    publish(upstream, 20)
    assert "run `nightly.py build`" in dev.run("pull").stderr
    assert (values(dev, "formula"), dev.run(*SHOW).stdout) == ([8], "109\n")
    dev.run("clean")
    patterns = ("torch/*.so", "compile_commands.json", ".git/nightly/build")
    assert [path for pattern in patterns for path in dev.path.glob(pattern)] == []
