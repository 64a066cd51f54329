"""Placed files that contributors change: headers through their sources, stubs and version.py by generators."""

import os
from pathlib import Path

import pytest

from standins.world import write

SOURCE, HEADER = "aten/src/ATen/cpu/vec.h", "torch/include/ATen/cpu/vec.h"
COPIES = {
    SOURCE: HEADER,
    "c10/util/half.h": "torch/include/c10/util/half.h",
    "aten/src/ATen/native/tags.yaml": "torchgen/packaged/ATen/native/tags.yaml",
    "tools/autograd/gen.py": "torchgen/packaged/autograd/gen.py",
}
STUB = "torch/_C/__init__.pyi"
GENERATED = dict.fromkeys([*COPIES.values(), STUB], "wheel")


@pytest.fixture
def dev(clone, upstream):
    upstream.publish(19, dict.fromkeys([*COPIES, "aten/src/ATen/cpu/private.h"], "built"), generated=GENERATED)
    clone.run("checkout", "-b", "work")
    return clone


@pytest.mark.fast
def test_a_copy_follows_its_changed_source_and_returns_with_it(world, dev, upstream):
    write(dev.path, dict.fromkeys(COPIES, "edited"))
    assert "Python reads an outdated copy of 4 files" in dev.status()["problems"][0]
    dev.run("sync")
    write(dev.path, {SOURCE: "edited again"})
    assert [(dev / copy).read_text() for copy in COPIES.values()] == ["edited again", "edited", "edited", "edited"]
    assert (dev.status()["problems"], dev.status()["native_changes"]) == ([], sorted(COPIES))
    second = world.clone(upstream, "second")
    second.run("checkout")
    assert (second / HEADER).read_text() == "wheel"
    dev.git("restore", ".")
    assert "run `nightly.py sync`" in dev.status()["problems"][0]
    dev.run("sync")
    assert ({(dev / copy).read_text() for copy in COPIES.values()}, dev.git("status", "--porcelain")) == ({"wheel"}, "")


def test_a_new_header_is_linked_but_not_one_that_the_wheel_leaves_out(dev):
    write(dev / "aten/src/ATen/cpu", {"new.h": "new", "new.cpp": "", "private.h": "edited"})
    dev.run("sync")
    assert sorted(os.listdir(dev / "torch/include/ATen/cpu")) == ["new.h", "vec.h"]
    write(dev.path, {"aten/src/ATen/cpu/new.h": None})
    dev.run("sync")
    assert os.listdir(dev / "torch/include/ATen/cpu") == ["vec.h"]


def test_a_committed_edit_is_followed_across_a_pull_and_clean_leaves_the_source(dev, upstream):
    dev.commit({SOURCE: "mine"})
    upstream.publish(20, generated=GENERATED)
    assert dev.run("pull").stdout.startswith("Ready.")
    assert (dev / HEADER).read_text() == "mine"
    dev.run("clean")
    assert ((dev / SOURCE).read_text(), os.path.lexists(dev / HEADER)) == ("mine", False)


def test_without_symlinks_it_says_so(dev):
    dev.git("config", "core.symlinks", "false")
    write(dev.path, {SOURCE: "edited"})
    assert "cannot follow the source" in dev.run("sync").stderr
    assert ((dev / HEADER).read_text(), dev.status()["problems"]) == ("wheel", [])


def test_a_regenerated_stub_is_the_users_until_the_build_changes_or_force(world, dev, upstream):
    other = world.clone(upstream, "other")
    other.run("checkout")
    assert [(tree / STUB).stat().st_nlink for tree in (dev, other)] == [2, 1]
    (dev / STUB).write_text("regenerated")
    assert dev.run("sync").stdout.startswith("Already up to date.")
    third = world.clone(upstream, "third")
    third.run("checkout")
    assert [(tree / STUB).read_text() for tree in (dev, other, third)] == ["regenerated", "wheel", "wheel"]
    for tree in (dev, other):
        tree.run("status", "--check")
    dev.run("sync", "--force")
    assert (dev / STUB).read_text() == "wheel"
    (dev / STUB).write_text("regenerated")
    upstream.publish(20, generated=GENERATED)
    dev.run("pull")
    assert (dev / STUB).read_text() == "wheel"


def test_a_stub_that_two_trees_share_is_parted(world, dev):
    os.link(dev / STUB, world.root / "another tree's")
    dev.run("sync")
    assert (dev / STUB).stat().st_nlink == 1


def test_status_explains_version_py_and_names_the_stub_generator(dev):
    write(dev.path, {"torch/version.py": "cuda = None\n", "torch/_C/__init__.pyi.in": ""})
    said = dev.run("status").stdout
    assert "torch/version.py was rewritten, as `spin lint` does" in said
    assert "`python -m tools.pyi.gen_pyi` regenerates the stubs" in said
    dev.run("sync")
    assert dev.status()["problems"] == []


def test_linters_are_told_to_skip_the_stubs(dev):
    assert (dev / "torch/.ignore").read_text().split("\n")[1:] == ["/_C/__init__.pyi", ""]
    assert dev.git("status", "--porcelain") == ""


def test_cpp_that_the_wheel_has_at_the_same_path_is_no_native_change(clone, upstream):
    upstream.publish(19, {"torch/_inductor/interface.cpp": "// Built\n"})
    clone.run("checkout")
    write(clone.path, {"torch/_inductor/interface.cpp": "// Edited\n", "torch/csrc/op.cpp": "// Edited\n"})
    assert clone.status()["native_changes"] == ["torch/csrc/op.cpp"]


def test_a_version_py_from_lint_is_restored_without_a_word(dev):
    write(dev.path, {"torch/version.py": "__version__ = '2.15.0a0+git1234567'\n"})
    assert "warning" not in dev.run("sync").stderr
    assert (dev.status()["problems"], (dev / "nightly/saved").exists()) == ([], False)


CACHES = "import os, torch; print(os.environ['TORCHINDUCTOR_CACHE_DIR'], os.environ['TORCH_EXTENSIONS_DIR'])"


def test_code_that_torch_compiles_is_kept_apart_by_build_and_edited_headers(dev, upstream):
    seen = [dev.python(CACHES)]
    write(dev.path, {SOURCE: "edited"})
    dev.run("sync")
    seen.append(dev.python(CACHES))
    write(dev.path, {SOURCE: "edited again"})
    seen.append(dev.python(CACHES))
    dev.git("restore", SOURCE)
    dev.run("sync")
    assert dev.python(CACHES) == seen[0]
    upstream.publish(20, generated=GENERATED)
    dev.run("pull")
    seen.append(dev.python(CACHES))
    assert len(set(" ".join(seen).split())) == 8
    assert dev.python(CACHES, env={"TORCHINDUCTOR_CACHE_DIR": "mine"}).split()[0] == "mine"


def test_that_code_goes_with_its_build(dev, upstream):
    folders = []
    for number in (20, 21):
        folders.append(Path(dev.python(CACHES).split()[0]))
        write(folders[-1], {"kernel.so": ""})
        upstream.publish(number, generated=GENERATED)
        dev.run("pull")
    assert [folder.exists() for folder in folders] == [False, True]  # `rollback` may return to the second
    dev.run("clean")
    assert not folders[1].exists()


def test_only_the_users_own_header_edits_go_live(dev, upstream):
    upstream.commit({SOURCE: "theirs"})
    dev.commit({"c10/util/half.h": "mine"})
    dev.git("pull", "--rebase", "origin", "main")
    dev.run("sync")
    assert ((dev / HEADER).read_text(), (dev / "torch/include/c10/util/half.h").read_text()) == ("wheel", "mine")
    assert dev.status()["problems"] == []


@pytest.mark.posix
def test_a_placed_library_is_read_only_and_a_stub_is_not(dev):
    assert [bool((dev / path).stat().st_mode & 0o222) for path in ("torch/lib/libtorch.so", STUB)] == [False, True]
