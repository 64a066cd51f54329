"""What Python or the loader would find in place of the checkout's files is named, with its remedy."""

import pytest

from standins.world import version, write


def egg_info(world, tree):
    write(tree.path, {"torch.egg-info/PKG-INFO": "Name: torch\nVersion: 2.9.0a0\n"})
    return "torch.egg-info is left from 2.9.0a0"


def library_path(world, tree):
    write(world.root, {"libtorch/libtorch.so": ""})
    world.env["LD_LIBRARY_PATH"] = str(world.root / "libtorch")
    return f"LD_LIBRARY_PATH may load another libtorch.so than the build's: take {world.root / 'libtorch'} out"


def committed_file(world, tree):
    tree.commit({"torch/version.py": (tree / "torch/version.py").read_text()})
    return "run `git rm torch/version.py`"


@pytest.mark.parametrize("cause", [egg_info, library_path, committed_file])
def test_status_and_a_failed_import_check_name_it(world, tree, upstream, cause):
    words = cause(world, tree)
    assert [words in warning for warning in tree.status()["warnings"]] == [True]
    assert words in tree.run("status").stdout
    upstream.publish(19, native="unloadable")
    assert words in tree.refuses("pull")


def test_what_leads_to_the_checkouts_own_files_is_not_named(world, tree):
    write(tree.path, {"torch.egg-info/PKG-INFO": f"Version: {version(18)}\n"})
    tree.commit({"test/data.so": "", "torch/new.py": ""})
    world.env |= {"LD_LIBRARY_PATH": str(tree / "torch/lib"), "PYTHONPATH": str(tree.path)}
    assert tree.status()["warnings"] == []
