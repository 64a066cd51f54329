"""The placement rule."""

import glob
import os
import struct
import zipfile

import pytest

from standins.world import day, write


def cached(world, name):
    return max(world.cache.glob(f"v1/wheels/torch-*/files/{name}"))


@pytest.mark.fast
def test_binaries_are_linked_and_text_is_copied(world, tree):
    assert (tree / "torch/lib/libtorch.so").samefile(cached(world, "torch/lib/libtorch.so"))
    for name in ("torch/version.py", "torch/include/api.h", "torch/bin/helper"):
        assert (tree / name).stat().st_nlink == 1
    assert os.access(tree / "torch/bin/helper", os.X_OK)


@pytest.mark.fast
def test_what_the_new_build_lacks_goes_and_what_is_unchanged_stays(clone, upstream):
    upstream.publish(19, generated={"torch/old/__init__.py": "", "functorch/_C.so": ""})
    clone.run("checkout")
    clone.python("import torch.old")
    header = (clone / "torch/include/api.h").stat()
    upstream.publish(20)
    clone.run("pull")
    assert not (clone / "torch/old").exists()
    assert not (clone / "functorch").exists()
    assert (clone / "torch/include/api.h").stat().st_ino == header.st_ino
    assert clone.sees() == ("source 20", "cpu 20")  # a library of the same size


@pytest.mark.fast
def test_a_file_that_the_contributor_deleted_stays_deleted(tree, upstream):
    tree.commit({"torch/other.py": None})
    upstream.publish(19)
    tree.run("pull")
    assert not (tree / "torch/other.py").exists()


def test_a_file_that_the_contributor_tracks_is_never_touched(tree, upstream):
    (tree / "torch/include/api.h").unlink()
    tree.commit({"torch/include/api.h": "// Mine\n"})
    upstream.publish(19, generated={"torch/include/api.h": "// New\n"})
    tree.run("pull")
    assert tree.status()["problems"] == []
    tree.run("clean")
    assert (tree / "torch/include/api.h").read_text() == "// Mine\n"


def test_files_pass_between_git_and_the_build(clone, upstream):
    upstream.publish(19, generated={"torch/made.py": "BY = 'build'\n"})
    clone.run("checkout", "-b", "work")
    upstream.publish(
        20, {"torch/made.py": "BY = 'git'\n", "torch/other.py": None}, generated={"torch/other.py": "BY = 'build'\n"}
    )
    clone.run("pull")
    assert clone.python("from torch import made, other; print(made.BY, other.BY)") == "git build"
    assert clone.git("status", "--porcelain") == ""
    clone.run("rollback")
    assert clone.python("from torch import made, other; print(made.BY, other.OTHER)") == "build 0"


def test_a_local_build_stops_the_run_unless_forced(clone):
    write(clone.path, {"torch/lib/libtorch.so": "compiled here", "torch/lib/notes.txt": "mine"})
    said = clone.refuses("checkout")
    assert "torch/lib/libtorch.so" in said
    assert "--force" in said
    clone.run("checkout", "--force")
    assert clone.sees() == ("source 18", "cpu 18")
    assert clone.git("status", "--porcelain", "-uall") == "?? torch/lib/notes.txt"


def test_an_ignored_file_that_git_would_overwrite_stops_the_run(tree, upstream):
    write(tree.path, {"plugin.so": "mine"})
    upstream.publish(19, {"plugin.so": "theirs"})
    assert "plugin.so" in tree.refuses("pull")


def test_an_edited_generated_file_is_saved_before_it_is_replaced(tree):
    write(tree.path, {"torch/version.py": "__version__ = 'mine'\n"})
    assert "copies are in" in tree.run("sync").stderr
    assert [path.read_text() for path in tree.path.glob("nightly/saved/*/torch/version.py")] == [
        "__version__ = 'mine'\n"
    ]
    assert tree.git("status", "--porcelain") == ""


def test_a_cache_file_that_was_written_through_is_repaired_offline(world, tree, upstream):
    write(tree.path, {"torch/lib/libtorch.so": "CPU 18"})
    second = world.clone(upstream, "second")
    world.cdn.requests.clear()
    assert "Repairing 1 altered file" in second.run("checkout").stderr
    assert second.sees() == ("source 18", "cpu 18")
    tree.run("sync", "--offline")
    assert (tree.sees(), world.cdn.requests) == (("source 18", "cpu 18"), [])


@pytest.mark.parametrize("theirs", [b"", b"\xef\xbb\xbf# Mine\r\n*.log\r\n\r\ncaf\xe9"])
def test_the_users_own_exclusions_survive(clone, theirs):
    write(clone.path, {".git/info/exclude": theirs})
    clone.run("checkout")
    assert clone.git("status", "--porcelain") == ""
    clone.run("clean")
    assert (clone / ".git/info/exclude").read_bytes().rstrip(b"\n") == theirs


@pytest.mark.linux
def test_cuda_libraries_are_found_through_links_at_the_root(world, clone, upstream):
    world.release("nvidia-cublas", "13.0", {"nvidia/cu13/lib/libcublas.so": "cublas"})
    upstream.publish(19, variants=("cpu", "cu130"), requires=("nvidia-cublas",))
    clone.run("checkout", "--cuda")
    assert (clone / "torch/lib/../../nvidia/cu13/lib/libcublas.so").read_text() == "cublas"
    assert (clone / "nvidia/cu13/lib/libcublas.so").resolve() == clone.site / "nvidia/cu13/lib/libcublas.so"
    assert clone.git("status", "--porcelain") == ""
    assert clone.run("pull").stdout.startswith("Already up to date.")
    clone.run("sync", "--fresh", "-y")
    assert (clone / "nvidia/cu13").is_dir()
    clone.run("pull", "--cpu")
    assert not os.path.lexists(clone / "nvidia")
    assert (clone.site / "nvidia/cu13/lib/libcublas.so").exists()


@pytest.mark.linux
def test_cleaning_by_glob_does_not_reach_the_venv_and_links_follow_the_packages(world, clone, upstream):
    for number in (19, 20):
        world.release("nvidia-cusparselt", str(number), {f"cusparselt/lib/libcusparseLt.so.{number}": "sparse"})
        upstream.publish(number, variants=("cu130",), requires=(f"nvidia-cusparselt=={number}",))
        clone.run("checkout", "--cuda")
        assert os.listdir(clone / "cusparselt/lib") == [f"libcusparseLt.so.{number}"]
    for path in glob.glob("*/**/*.so*", root_dir=clone.path):  # as `setup.py clean` does
        (clone / path).unlink()
    assert (clone.site / "cusparselt/lib/libcusparseLt.so.20").exists()
    clone.run("sync", "--offline")
    assert (clone / "cusparselt/lib/libcusparseLt.so.20").read_text() == "sparse"


def test_stale_bytecode_does_not_outlive_its_source(tree, upstream):
    """Both versions of each file have the same size, and here the same time too."""
    upstream.publish(19)
    for number in (19, 18):
        for name in ("feature", "version"):
            os.utime(tree / f"torch/{name}.py", (10**9, 10**9))
        tree.python("import torch")
        tree.run("checkout", "--date", day(number), "--no-verify")
        for name in ("feature", "version"):
            os.utime(tree / f"torch/{name}.py", (10**9, 10**9))
        assert (
            tree.python("import torch; print(torch.VALUE, torch.__version__[-12:-4])")
            == f"source {number} {day(number):%Y%m%d}"
        )


def test_a_name_that_only_changes_case_on_a_file_system_that_ignores_it(clone, upstream):
    clone.git("config", "core.ignorecase", "true")
    upstream.publish(19, generated={"torch/OTHER.py": "OTHER = 'the wheel'\n"})
    clone.run("checkout")
    assert "OTHER.py" not in os.listdir(clone / "torch")
    assert (clone / "torch/other.py").read_text() == "OTHER = 0\n"


def test_an_ignored_file_that_a_rebase_would_pass_over_is_not_touched(tree, upstream):
    tree.git("rm", "--cached", "torch/other.py")
    tree.commit({".gitignore": "*.so\nother.py\nversion.py\n"})
    write(tree.path, {"torch/other.py": "OTHER = 'private'\n"})
    upstream.publish(19)
    tree.run("pull", "--rebase")
    assert (tree / "torch/other.py").read_text() == "OTHER = 'private'\n"


def test_force_saves_a_file_that_makes_way_for_gits(tree, upstream):
    write(tree.path, {"torch/csrc/new.cpp": "// Mine"})
    upstream.publish(19, {"torch/csrc/new.cpp": "// Theirs"})
    tree.run("pull", "--force")
    assert [path.read_text() for path in tree.path.glob("nightly/saved/*/torch/csrc/new.cpp")] == ["// Mine"]


def test_a_local_module_that_would_win_under_another_name_stops_the_run(clone, upstream):
    write(clone.path, {"torch/_C.cpython-311-x86_64-linux-gnu.so": "compiled here"})
    upstream.publish(19, generated={"torch/_C.abi3.so": ""})
    assert "torch/_C.cpython-311" in clone.refuses("checkout")


def test_zip64_as_the_big_rocm_wheels_have_it(monkeypatch, clone, upstream):
    """Their local headers carry a zip64 field that no size calls for, which stricter readers refuse."""
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 512)
    with zipfile.ZipFile(upstream.publish(19), "a") as archive:
        archive.writestr("torch/lib/libwide.so", "wide" * 200)
        info = zipfile.ZipInfo("torch/lib/liblate.so")
        info.extra = struct.pack("<HHQ", 1, 8, archive.start_dir)
        archive.writestr(info, "late")
    clone.run("checkout")
    assert [(clone / f"torch/lib/lib{name}.so").read_text() for name in ("wide", "late")] == ["wide" * 200, "late"]


def test_a_file_that_the_user_adds_beside_placed_ones_is_not_hidden(tree):
    write(tree.path, {"torch/include/mine.h": "", "torch/bin/mine": ""})
    assert tree.git("status", "--porcelain", "-uall") == "?? torch/bin/mine\n?? torch/include/mine.h"
