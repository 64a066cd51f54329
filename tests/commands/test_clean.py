"""clean: exactly what was placed and registered goes."""

import subprocess
import sys

from standins.world import contents, write


def test_the_tree_is_as_git_has_it_and_the_venv_stays(tree):
    write(tree.path, {"torch/lib/mine.txt": "", "build/object.o": ""})
    before = tree.state()
    assert "remove 4 files" in tree.run("clean", "--dry-run").stdout
    assert tree.state() == before
    tree.run("clean")
    untracked = set(contents(tree.path, skip=(".git", "venv", "nightly", "__pycache__"))) - set(
        tree.git("ls-files").split()
    )
    assert untracked == {"torch/lib/mine.txt", "build/object.o"}
    assert not (tree / "torch/include").exists()
    assert set(tree.installed()) == {"pip", "dep"}
    assert not list(tree.path.glob("venv/*.conf")) + list(tree.path.glob("venv/*.txt")) + list(tree.site.glob("*.pth"))
    assert len(list(tree.path.glob("nightly/log/2*"))) == 2
    assert tree.run("clean").stdout == "Nothing to clean.\n"


def test_all_takes_the_venv_and_the_logs_too(tree):
    tree.run("clean")
    tree.run("clean", "--all")
    assert not (tree / "venv").exists()
    assert not (tree / "nightly").exists()


def test_all_leaves_a_venv_that_the_tool_never_used(clone):
    write(clone.path, {"venv/pyvenv.cfg": ""})
    clone.run("clean", "--all")
    assert (clone / "venv/pyvenv.cfg").exists()


def test_a_file_that_a_local_build_has_replaced_stays(tree):
    (tree / "torch/lib/libtorch.so").unlink()
    write(tree.path, {"torch/lib/libtorch.so": "compiled here"})
    assert "leaving what was changed" in tree.run("clean").stderr
    assert (tree / "torch/lib/libtorch.so").read_text() == "compiled here"


def test_all_deletes_the_users_own_venv_only_with_consent(world, clone):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", world.root / "mine"], check=True)
    clone.run("checkout", "-p", "../mine")
    assert "-y deletes it too" in clone.run("clean", "--all").stderr
    assert (world.root / "mine/pyvenv.cfg").exists()
    clone.run("clean", "--all", "-y")
    assert not (world.root / "mine").exists()


def test_the_trees_own_development_install_does_not_keep_the_venv(tree):
    tree.run("clean")
    (tree.site / "torch.egg-link").write_text(f"{tree.path}\n.")
    tree.run("clean", "--all")
    assert not (tree / "venv").exists()
