#!/usr/bin/env python3
"""Time nightly.py beside its peers, on real wheels served over loopback. Linux only.

Suites: `cpu` (the CPU wheel), `default` (the default command, with and without uv on PATH), `build` (a C++ edit),
`cuda` (the CUDA wheel), `scale` (made-up wheels, up to ten times the size) and `git` (a repository of PyTorch's size).
docs/measurements.md has the figures.
"""

import argparse
import contextlib
import json
import os
import platform
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import threading
import time
import venv
import zipfile
from collections import defaultdict
from pathlib import Path

import environment

BARE = ("--no-dev-tools", "--no-verify")
QUICK_REPEATS = 5  # in each round, of the cases that take less than a second
LONE_FILE = (sys._base_executable, environment.ROOT / "nightly.py")
OPERATOR = "aten/src/ATen/native/Distance.cpp"
OPERATOR_SOURCE = """#include <ATen/ATen.h>
namespace at::native {
Tensor pdist(const Tensor&, double) { return at::full({}, 0.0); }
}
"""
WITHOUT_HOOK = "import sys, _nightly_torch as hook; sys.meta_path.remove(hook.CheckoutFinder); import torch"


def peak_memory(process, peaks):
    """Follow a process's peak resident size, less its mapped files. Its children are not counted."""
    with contextlib.suppress(OSError, KeyError):
        while process.returncode is None:
            sizes = dict(re.findall(r"(\w+):\s+(\d+) kB", Path(f"/proc/{process.pid}/status").read_text()))
            peaks.append((int(sizes["VmHWM"]) - int(sizes["RssFile"])) * 1024 / 1e6)
            time.sleep(0.02)


class Bench:
    """Runs commands in a world, and keeps each case's times and peak memory."""

    def __init__(self, world, earlier_commits):
        self.earlier_commits = earlier_commits
        self.world, self.times, self.peaks = world, defaultdict(list), defaultdict(list)
        self.work = world.root / "work"
        world.env |= {"NIGHTLY_CACHE_DIR": str(self.work / "cache"), "UV_CACHE_DIR": str(self.work / "uv")}
        world.env |= {"PIP_CACHE_DIR": str(self.work / "pip")}

    def reset(self):
        """Start again with cold caches.

        The old files are emptied, not deleted: ext4 can take several times as long to create
        files for a minute after many were deleted, which would drown every difference.
        """
        if self.work.exists():
            subprocess.run(
                ["find", self.work, "-type", "f", "-size", "+32k", "-exec", "truncate", "-s0", "{}", "+"], check=True
            )
            self.work.rename(Path(tempfile.mkdtemp(dir=self.world.root), "spent"))
        self.work.mkdir()

    def measure(self, case, *commands):
        os.sync()  # or one case would pay for the writes of the one before
        began = time.perf_counter()
        for command in commands:
            words = [str(word) for word in (command() if callable(command) else command)]
            process = subprocess.Popen(
                words, cwd=self.work, env=self.world.env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
            )
            threading.Thread(target=peak_memory, args=(process, self.peaks[case]), daemon=True).start()
            output = process.communicate()[0]
            if process.returncode:
                sys.exit(f"{case}: {words} failed:\n{output.decode()}")
        self.times[case].append(time.perf_counter() - began)

    def clone(self, upstream, name, commit):
        """A clone that has never seen anything after that commit.

        Until its index is written again, git reads every file that is as young as the index.
        """
        upstream.git("branch", "--force", "start", commit)
        clone = self.world.clone(upstream, f"work/{name}", "--branch=start")
        time.sleep(1)
        clone.git("status")
        return clone

    def nightly(self, case, clone, *arguments, launcher=LONE_FILE):
        self.measure(case, [*launcher, "-C", clone.path, *arguments])

    def uv(self, case, wheel, create=True):
        name, version = wheel.name.split("-")[:2]
        index = ["--extra-index-url", f"{self.world.mirror}/{version.partition('+')[2]}"]
        index += ["--index-url", self.world.env["PIP_INDEX_URL"], "--index-strategy=unsafe-best-match"]
        install = ["uv", "pip", "install", "--python", "peer", *index, f"{name}=={version}"]
        self.measure(case, *([["uv", "venv", "--python", sys.executable, "peer"]] if create else []), install)

    def classic(self, case, wheel, requirements):
        pip, version = ["peer/bin/python", "-m", "pip"], wheel.name.split("-")[1]
        self.measure(
            case,
            [sys.executable, "-m", "venv", "peer"],
            [*pip, "download", "--no-deps", "--index-url", f"{self.world.mirror}/cpu", f"torch=={version}"],
            [*pip, "install", *requirements],
            [sys.executable, "-m", "wheel", "unpack", wheel.name],
            ["cp", "-al", f"torch-{version}", "linked"],
        )

    def report(self, *comparisons):
        print(f"\n{'':52}{'median':>8}{'min-max':>15}{'peak':>9}")
        for case, times in self.times.items():
            spread = f"{min(times):.2f}-{max(times):.2f}"
            print(f"{case:52}{statistics.median(times):7.2f}s{spread:>15}{max(self.peaks[case], default=0):6.0f} MB")
        print()
        for case, peer in comparisons:
            ratio = statistics.median(self.times[case]) / statistics.median(self.times[peer])
            print(f"{case:52}{ratio:6.2f} x {peer}")


def serve_requirements(world, wheel, tools=()):
    """Put the wheel's requirements on the loopback index, so that no case depends on the network."""
    from packaging.requirements import Requirement

    from standins.real import STORE, members

    metadata = next(iter(members(wheel, lambda name: name.endswith(".dist-info/METADATA")).values())).decode()
    required = map(Requirement, re.findall(r"(?m)^Requires-Dist: (.*)$", metadata))
    names = [str(r) for r in required if not r.marker or r.marker.evaluate({"extra": ""})]
    folder = STORE / f"for-{wheel.stem}"
    subprocess.run([sys.executable, "-m", "pip", "download", "-qq", "--dest", folder, *names, *tools], check=True)
    for path in folder.glob("*.whl"):
        world.list_release(path)
    return names


def disk_use(folder):
    """In bytes. Files that are hard links to each other count once."""
    return int(subprocess.run(["du", "-sB1", folder], capture_output=True, check=True).stdout.split()[0])


def install(world):
    """The command `nightly`, installed with its dependencies."""
    home = world.root / "installed"
    source = world.root / "source"
    source.mkdir()
    for name in ("nightly.py", "pyproject.toml", "README.md"):
        shutil.copy(environment.ROOT / name, source)
    venv.create(home, symlinks=True)
    subprocess.run([sys.executable, "-m", "pip", "--python", home / "bin/python", "install", "-qq", source], check=True)
    return [home / "bin/nightly"]


def earlier_file(world, commit):
    path = world.root / f"nightly-{commit}.py"
    path.write_bytes(subprocess.check_output(["git", "show", f"{commit}:nightly.py"], cwd=environment.ROOT))
    return (sys._base_executable, path)


def pin(wheel):
    return "--wheel-version", wheel.name.split("-")[1]


@contextlib.contextmanager
def without_uv(world):
    path = world.env["PATH"]
    world.hide_program("uv")
    yield
    world.env["PATH"] = path


@contextlib.contextmanager
def with_second_index(world):
    """As a company's, which uv asks first. It has a triton, but not the one that torch pins."""
    page = world.root / "company/triton/index.html"
    page.parent.mkdir(parents=True, exist_ok=True)
    page.write_text('<a href="triton-1.0-py3-none-any.whl">triton-1.0-py3-none-any.whl</a>')
    world.env["PIP_EXTRA_INDEX_URL"] = page.parents[1].as_uri()
    yield
    del world.env["PIP_EXTRA_INDEX_URL"]


def cpu_suite(bench, rounds):
    from standins.real import RealUpstream, download, members

    world, wheel = bench.world, download("torch==2.13.0")
    launchers = {"lone file": LONE_FILE, "installed": install(world)}
    launchers |= {f"lone file at {commit}": earlier_file(world, commit) for commit in bench.earlier_commits}
    requirements = serve_requirements(world, wheel)
    upstream = RealUpstream(world, wheel)
    first = upstream.publish(19)
    # As between real nightlies, the big libraries and some headers differ.
    changing = members(wheel, re.compile(r"torch/lib/libtorch_\w+\.so|torch/include/ATen/core/\w+\.h").fullmatch)
    second = upstream.publish(20, generated={name: data + b"\n" for name, data in changing.items()})

    def checkout(case, name, *flags, **options):
        clone = bench.clone(upstream, name, upstream.first)
        bench.nightly(case, clone, "checkout", *pin(first), *BARE, *flags, **options)
        return clone

    def a_day(form, launcher):
        bench.reset()
        one = checkout(f"first checkout, {form}", "one", launcher=launcher)
        checkout(f"second clone, {form}", "two", launcher=launcher)
        bench.nightly(f"next nightly, {form}", one, "pull", *BARE, launcher=launcher)
        three = bench.clone(upstream, "three", upstream.commits[20])
        bench.nightly(f"another clone after that pull, {form}", three, "sync", *BARE, launcher=launcher)
        for _ in range(QUICK_REPEATS):
            bench.nightly(f"idle pull, {form}", one, "pull", *BARE, launcher=launcher)
            bench.nightly(f"status, {form}", one, "status", launcher=launcher)
            if " at " not in form:  # not every earlier version has the command
                bench.nightly(f"run -- true, {form}", one, "run", "--", "true", launcher=launcher)
        bench.nightly(f"rollback, {form}", one, "rollback", "--no-verify", launcher=launcher)
        idle_hook(f"idle hook, {form}", three, launcher)
        idle_hook(f"idle hook on an older build, {form}", one, launcher)

    def idle_hook(case, clone, launcher):
        clone.commit({"mine.py": ""})
        clone.run("hooks", "install", launcher=launcher)
        clone.git("switch", "--detach", "HEAD^")  # the first call writes the bytecode
        for _ in range(QUICK_REPEATS):
            clone.git("-c", "core.hooksPath=/dev/null", "checkout", "-")
            bench.measure(case, ["env", "-C", clone.path, ".git/hooks/post-checkout", "a", "b", "1"])

    for _ in range(rounds):
        bench.reset()
        bench.uv("uv: cold install", first)
        bench.uv("uv: upgrade", second, create=False)
        for form, launcher in launchers.items():
            a_day(form, launcher)
        world.cdn.rate = 50_000_000
        bench.reset()
        bench.uv("uv: cold install at 50 MB/s", first)
        bench.reset()
        checkout("at 50 MB/s, first checkout, lone file", "one")
        world.cdn.rate = 0
        bench.reset()
        bench.classic("classic sequence", first, requirements)
    peers = {"next nightly": "uv: upgrade", "at 50 MB/s": "uv: cold install at 50 MB/s"}
    ours = [case for case in bench.times if case.endswith(tuple(launchers))]
    bench.report(*((case, peers.get(case.partition(",")[0], "uv: cold install")) for case in ours))


def default_suite(bench, rounds):
    """With the development tools and the import check."""
    from nightly import project_named
    from standins.real import RealUpstream, download

    wheel = download("torch==2.13.0")
    serve_requirements(bench.world, wheel, [*project_named("torch").dev_tools, "pip", "uv"])
    upstream = RealUpstream(bench.world, wheel)
    upstream.publish(20)

    def two_clones(installer, *flags):
        bench.reset()
        for number, case in enumerate(("first checkout", "second clone")):
            bench.nightly(f"{case}, {installer}", bench.clone(upstream, number, upstream.first), "checkout", *flags)

    for _ in range(rounds):
        two_clones("uv on PATH")
        with without_uv(bench.world):
            two_clones("no uv on PATH")
        two_clones("--installer pip", "--installer=pip")
    others = [case for case in bench.times if not case.endswith(", uv on PATH")]
    bench.report(*((case, f"{case.partition(',')[0]}, uv on PATH") for case in others))


def cuda_suite(bench, rounds):
    """With no uv on PATH."""
    from standins.real import RealUpstream, download

    wheel = download("torch==2.14.1")
    serve_requirements(bench.world, wheel, ["uv"])
    upstream = RealUpstream(bench.world, wheel)
    nightly = upstream.publish(20)
    for _ in range(rounds):
        bench.reset()
        bench.uv("uv: cold install", nightly)
        bench.reset()
        one, two = (bench.clone(upstream, name, upstream.first) for name in ("one", "two"))
        with without_uv(bench.world):
            bench.nightly("first checkout", one, "checkout", "--cuda", *BARE)
            before = disk_use(bench.work)
            bench.nightly("second clone", two, "checkout", "--cuda", *BARE)
        added = disk_use(bench.work) - before
        bench.reset()
        one, two = (bench.clone(upstream, name, upstream.first) for name in ("one", "two"))
        with without_uv(bench.world), with_second_index(bench.world):
            bench.nightly("first checkout, two indexes", one, "checkout", "--cuda", *BARE)
            bench.nightly("second clone, two indexes", two, "checkout", "--cuda", *BARE)
    cases = ("first checkout", "second clone")
    bench.report(*((case, "uv: cold install") for case in cases), *((f"{case}, two indexes", case) for case in cases))
    print(f"disk: {before / 1e6:.0f} MB with the caches, and {added / 1e6:.0f} MB more for the second tree")


def build_suite(bench, rounds):
    """From an edit of one made-up operator to the end of `build`."""
    from standins.real import RealUpstream, download

    wheel = download("torch==2.13.0")
    launchers = {"lone file": LONE_FILE, "installed": install(bench.world)}
    serve_requirements(bench.world, wheel)
    upstream = RealUpstream(bench.world, wheel)
    upstream.publish(20, {OPERATOR: OPERATOR_SOURCE})
    bench.reset()
    tree, unedited = (bench.clone(upstream, name, upstream.first) for name in ("one", "two"))
    tree.run("checkout")
    unedited.run("checkout")
    tree.run("build", "--compile-commands")
    (entry,) = json.loads((tree / "compile_commands.json").read_text())
    alone = ([*entry["arguments"], "-o", "alone.o"], [unedited / "venv/bin/python", "-c", "import torch"])

    def edit():
        (tree / OPERATOR).write_text(OPERATOR_SOURCE.replace("0.0", str(time.time())))

    for _ in range(rounds):
        for form, launcher in launchers.items():
            tree.git("restore", OPERATOR)
            tree.run("build")
            shutil.rmtree(tree / ".git/nightly/build")
            edit()
            bench.nightly(f"first build, {form}", tree, "build", launcher=launcher)
            edit()
            bench.measure("the compiler and an import", *alone)
            bench.nightly(f"build, {form}", tree, "build", launcher=launcher)
            bench.nightly(f"idle build, {form}", tree, "build", launcher=launcher)
            bench.nightly(f"idle sync, {form}", tree, "sync", "--no-dev-tools", launcher=launcher)
        for _ in range(QUICK_REPEATS):
            bench.measure("import", alone[1])
            bench.measure("import, without the hook", [alone[1][0], "-c", WITHOUT_HOOK])
            bench.measure("import, with an edit", [tree / "venv/bin/python", "-c", "import torch"])
    imports = [("import", "import, without the hook"), ("import, with an edit", "import")]
    builds = [(case, "the compiler and an import") for case in bench.times if case.startswith(("build", "first"))]
    bench.report(*imports, *builds, *((f"idle build, {form}", f"idle sync, {form}") for form in launchers))


def scale_suite(bench, rounds):
    """Each step adds as much as the CPU wheel has: 440 MB to the one big member, and 10,000 small ones."""
    from standins.real import members, restamp

    upstream, block, wheels = bench.world.project("torch"), os.urandom(1 << 18).hex().encode() + bytes(1 << 19), {}
    ignored = (upstream / ".gitignore").read_text() + "torch/include/\n"  # as in PyTorch's own
    upstream.first = upstream.commit({".gitignore": ignored})
    for factor in (1, 3, 10):
        wheels[factor] = upstream.publish(factor)
        with zipfile.ZipFile(wheels[factor], "a", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
            with archive.open("torch/lib/libbig.so", "w", force_zip64=True) as member:
                for _ in range(420 * factor):
                    member.write(block)
            for number in range(10_000 * factor):
                archive.writestr(
                    f"torch/include/ATen/ops{number // 2000}/operator_{number}.h", block[number : number + 4000]
                )
    metadata = members(following := upstream.publish(11), re.compile(r"torch/version\.py").fullmatch)
    restamp(wheels[10], following, metadata)
    for _ in range(rounds):
        for factor, wheel in wheels.items():
            bench.reset()
            bench.uv(f"uv: cold install, size x{factor}", wheel)
            bench.reset()
            clone = bench.clone(upstream, "one", upstream.first)
            bench.nightly(f"first checkout, size x{factor}", clone, "checkout", *pin(wheel), *BARE)
            bench.nightly(f"status, size x{factor}", clone, "status")
        bench.nightly("pull, size x10", clone, "pull", *BARE)
    bench.report(*((f"first checkout, size x{factor}", "first checkout, size x1") for factor in (3, 10)))


def git_suite(bench, rounds):
    """A tiny wheel in a small repository, and in one of 20,000 files and 100,000 commits."""
    upstream = bench.world.project("torch")

    def source(number):
        return f"src/m{number % 40}/p{number // 40 % 25}/file{number % 20_000}.py"

    def history():
        for number in range(100_000):
            yield f"commit refs/heads/main\ncommitter A <a@example.invalid> {1_500_000_000 + number} +0000\ndata 1\nm\n"
            yield "" if number else f"from {upstream.head}\n"
            yield f"M 644 inline {source(number)}\ndata 9\nN={number:<7}\n"

    for size in ("small", "large"):
        if size == "large":
            upstream.git("fast-import", "--quiet", input="".join(history()))
            upstream.git("reset", "--hard", "--quiet")
        start, days = upstream.head, (1, 2) if size == "small" else (3, 4)
        pins = []
        for number in days:
            work = {source(index * 61): f"DAY = {number}\n" for index in range(300)}
            pins.append(pin(upstream.publish(number, work)))
        for _ in range(rounds):
            bench.reset()
            clone = bench.clone(upstream, "one", start)
            bench.nightly(f"checkout, {size} repository", clone, "checkout", *pins[0], *BARE)
            bench.nightly(f"pull, {size} repository", clone, "pull", *pins[1], *BARE)
            bench.nightly(f"pull with nothing new, {size} repository", clone, "pull", *pins[1], *BARE)
            bench.nightly(f"sync, {size} repository", clone, "sync", *BARE)
            bench.nightly(f"status, {size} repository", clone, "status")
    bench.report()


SUITES = {
    "cpu": cpu_suite,
    "default": default_suite,
    "build": build_suite,
    "cuda": cuda_suite,
    "scale": scale_suite,
    "git": git_suite,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", nargs="?", default="cpu", choices=SUITES)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--beside", nargs="+", default=[], metavar="COMMIT", help="for `cpu`: also time these versions")
    arguments = parser.parse_args()
    environment.enter()
    sys.path.append(str(environment.ROOT))
    from standins.world import World

    with tempfile.TemporaryDirectory(prefix="nightly-benchmark-") as folder:
        world = World(folder)
        uv = subprocess.run(["uv", "--version"], env=world.env, capture_output=True, text=True).stdout.strip()
        print(f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}, {uv}", flush=True)
        SUITES[arguments.suite](Bench(world, arguments.beside), arguments.rounds)
        world.close()


if __name__ == "__main__":
    main()
