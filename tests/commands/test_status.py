"""status: what is in place, what differs, and commands that really mend it."""

import hashlib
import json
import platform
import re
import shlex
import shutil

import pytest

from standins.world import Repo, day, version, write


def test_a_healthy_tree(world, tree, upstream):
    tree.commit({"torch/other.py": "OTHER = 1\n"})
    wheel = next(world.root.glob("wheels/torch-*.whl"))
    assert tree.status() == {
        "schema_version": 1,
        "project": "torch",
        "version": version(18),
        "variant": "cpu",
        "date": str(day(18)),
        "commit": upstream.commits[18],
        "url": f"{world.cdn.url}/whl/nightly/cpu/{wheel.name.replace('+', '%2B')}",
        "sha256": hashlib.sha256(wheel.read_bytes()).hexdigest(),
        "head": tree.head,
        "dirty": False,
        "venv": str(tree / "venv"),
        "python": platform.python_version(),
        "extras": [],
        "native_changes": [],
        "upstream_changes": [],
        "native_live": [],
        "native_stale": [],
        "native_unbuildable": [],
        "native_unused": [],
        "problems": [],
        "warnings": [],
    }
    said = tree.run("status", "--check").stdout
    assert "2 days ago" in said
    assert "HEAD is 1 commit ahead" in said


def test_a_tree_without_a_build(clone):
    assert (clone.status()["version"], clone.status()["problems"]) == (
        None,
        ["No build is in place: run `nightly.py sync`."],
    )
    clone.run("status", "--check", code=1)


def test_native_changes_committed_or_not(tree):
    committed = ["CMakeLists.txt", "aten/src/ATen/native/native_functions.yaml", "tools/autograd/derivatives.yaml"]
    harmless = ["torch/nn.py", "aten/README.md", "test/cpp/test_jit.cpp", "tools/linter.py"]
    tree.commit(dict.fromkeys(committed + harmless, ""))
    write(tree.path, {"torch/csrc/op.cpp": "// Edited\n", "c10/new kernel.cu": ""})
    assert tree.status()["native_changes"] == sorted([*committed, "c10/new kernel.cu", "torch/csrc/op.cpp"])
    assert "  CMakeLists.txt: CMake may change the flags of any file" in tree.run("status").stdout
    tree.run("status", "--check", code=1)


def test_native_sources_are_known_by_their_suffix_in_any_folder(tree):
    suffixes = ("c", "cc", "cpp", "h", "hpp", "cu", "cuh", "hip", "mm", "metal", "cmake", "h.in", "pyi.in")
    native = sorted(f"functorch/dim/op.{suffix}" for suffix in suffixes)
    write(tree.path, dict.fromkeys([*native, "functorch/dim/op.py", "functorch/dim/op.html"], ""))
    assert tree.status()["native_changes"] == native


def test_a_submodule_counts_unless_it_only_awaits_an_update(world, clone, upstream):
    module = world.project("torchaudio")
    local = ("-c", "protocol.file.allow=always", "submodule")
    upstream.git(*local, "add", module.path, "third_party/sub")
    upstream.publish(19)
    clone.run("checkout", "-b", "work")
    clone.git(*local, "update", "--init")
    Repo(world, upstream / "third_party/sub").git("pull", module.path, module.commit({"new.c": ""}))
    upstream.git("add", "third_party/sub")
    upstream.publish(20)
    clone.run("pull")
    assert clone.status()["native_changes"] == []
    clone.git(*local, "update")
    write(clone.path, {"third_party/sub/new.c": "// Edited\n"})
    assert clone.status()["native_changes"] == ["third_party/sub"]


DAMAGE = {
    "4 placed files missing": lambda tree: tree.git("clean", "-xdff"),
    "1 placed file altered": lambda tree: write(tree.path, {"torch/lib/libtorch.so": "CPU 18"}),
    "A second torch (unregistered)": lambda tree: write(tree.site, {"torch/__init__.py": ""}),
    "is broken": lambda tree: shutil.rmtree(tree.site.parent),
    "is missing": lambda tree: shutil.rmtree(tree / "venv"),
    "not fully registered": lambda tree: (tree.site / "nightly-torch.pth").unlink(),
    "was moved": lambda tree: setattr(tree, "path", tree.path.rename(tree.path.with_name("moved"))),
}


@pytest.mark.parametrize("words", DAMAGE)
def test_each_problem_comes_with_the_command_that_mends_it(tree, words):
    DAMAGE[words](tree)
    problem = tree.status()["problems"][0]
    assert words in problem
    tree.run("status", "--check", code=1)
    tree.run(*shlex.split(re.search(r"`nightly.py (.*?)`", problem)[1]), "-y")
    tree.run("status", "--check")
    assert tree.sees() == ("source 18", "cpu 18")
    assert tree.program("torchrun").stdout == "launched\n"


def test_a_branch_that_is_behind_its_binaries(tree):
    tree.git("switch", "main")
    assert tree.status()["problems"] == [
        "HEAD lacks 1 commit that the binaries were built from: run `nightly.py sync`."
    ]


def test_a_venv_that_another_checkout_took_over(world, tree, upstream):
    second = world.clone(upstream, "second")
    second.run("sync", "-p", tree / "venv")
    assert f"from {second.path}" in tree.status()["problems"][0]
    tree.run("clean")
    assert second.status()["problems"] == []


def test_it_needs_none_of_the_settings_for_downloads(world, tree):
    write(world.root, {"pip.conf": "not valid"})
    broken = {
        "NIGHTLY_MIRROR": "ftp://x",
        "NIGHTLY_CACHE_MAX_SIZE": "a lot",
        "PIP_CONFIG_FILE": str(world.root / "pip.conf"),
    }
    assert version(18) in tree.run("status", "--check", env=broken).stdout


def test_json_has_uncommitted_work_and_extras(world, tree):
    world.release("scipy", "1.0")
    tree.run("sync", "--with", "scipy>=1")
    write(tree.path, {"README.md": "Changed"})
    assert (tree.status()["dirty"], tree.status()["extras"]) == (True, ["scipy>=1"])


@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize(("path", "native"), [("torch/other.py", []), ("aten/mine.cpp", ["aten/mine.cpp"])])
def test_a_pull_request_is_judged_by_its_own_changes(world, clone, upstream, depth, path, native):
    """Its checkout is a merge with main, which has native changes that no nightly has."""
    upstream.git("switch", "-c", "pr")
    upstream.commit({path: "# Mine\n"})
    upstream.git("switch", "main")
    base = upstream.commit({"torch/csrc/op.cpp": "// Theirs\n"})
    upstream.git("switch", "-c", "merged")
    upstream.git("merge", "pr")
    runner = world.clone(upstream, "runner", f"--depth={depth}", "--branch=merged")
    runner.run("sync")
    runner.run("status", "--check", code=1)
    if depth == 1:
        assert "fetch-depth: 2" in runner.refuses("status", "--base", "HEAD^")
        runner.git("fetch", "--depth=1", "origin", base)
    actions = {"GITHUB_ACTIONS": "true", "GITHUB_OUTPUT": str(world.root / "outputs")}
    runner.run("status", "--check", "--base", base, code=len(native), env=actions)
    assert (world.root / "outputs").read_text() == f"native_changes={json.dumps(native)}\n"
