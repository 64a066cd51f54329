"""Damage is seen, and the command that is named for it works."""

import os
import re
import shlex
import shutil

import pytest

from standins.wheels import PURE
from standins.world import write


def zero(*paths):
    """As a power cut does: the size and the time stay."""
    assert paths
    for path in paths:
        status = path.stat()
        with path.open("r+b") as file:
            file.write(bytes(status.st_size))
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def zeroing(pattern):
    return lambda tree: zero(*filter(os.path.isfile, tree.world.root.glob(pattern)))


def zero_the_original_alone(tree):
    """The tree has a copy, as when the cache is on another file system."""
    library = tree / "torch/lib/libtorch.so"
    os.replace(shutil.copy2(library, tree / "copy"), library)
    zeroing("cache/v1/wheels/*/files/torch/lib/libtorch.so")(tree)


def follow_advice(tree, text):
    tree.run(*shlex.split(re.search(r"`nightly.py (.*?)`", text)[1]), "-y")
    tree.run("status", "--check")


SITE = "clone/venv/lib/*/site-packages"
HIDDEN_DAMAGE = {
    "a library": (zeroing("clone/torch/lib/*"), "full of zeros"),
    "a header": (zeroing("clone/torch/include/*"), "full of zeros"),
    "a copied file": (zeroing("clone/torch/version.py"), "full of zeros"),
    "the original of a copied library": (zero_the_original_alone, "damaged in the cache"),
    "the whole entry": (zeroing("cache/v1/wheels/**/*"), "full of zeros"),
    "all of it but entry.json": (zeroing("cache/v1/wheels/*/**/[!e]*"), "full of zeros"),
    "our RECORD": (zeroing(f"{SITE}/torch-*/RECORD"), "not fully registered"),
    "our path file": (zeroing(f"{SITE}/*.pth"), "not fully registered"),
    "a requirement": (zeroing(f"{SITE}/dep/*.py"), "dep 1.0 in the venv has lost"),
    "its RECORD": (zeroing(f"{SITE}/dep-*/RECORD"), "dep 1.0 in the venv has lost"),
    "a lost file": (lambda tree: (tree.site / "dep/__init__.py").unlink(), "dep 1.0 in the venv has lost"),
    "pip's settings": (zeroing("clone/venv/pip.*"), "in the venv is full of zeros"),
    "the constraints": (zeroing("clone/venv/*constraints.txt"), "in the venv is full of zeros"),
    "the receipt": (zeroing("clone/.git/nightly/receipt.json"), "receipt.json is damaged"),
}


@pytest.mark.parametrize("what", HIDDEN_DAMAGE)
def test_the_check_compares_content_and_sync_repairs_it(world, tree, upstream, what):
    damage, words = HIDDEN_DAMAGE[what]
    before = tree.state()
    damage(tree)
    said = tree.run("status", "--check", code=1).stdout
    assert words in said
    follow_advice(tree, said)
    assert tree.state() == before
    second = world.clone(upstream, "second")
    assert "Repairing" not in second.run("checkout").stderr


@pytest.mark.parametrize("installer", ["pip", "uv"])
def test_a_zeroed_pip_and_gitignore_are_repaired(tree, installer):
    zero(*tree.site.glob("pip/*.py"), tree / "venv/.gitignore")
    said = tree.run("status", "--check", code=1).stdout
    assert re.search(r"(?s)\.gitignore in the venv is full of zeros.*pip \S+ in the venv has lost", said)
    tree.run("sync", "--installer", installer)
    assert (tree.program("pip", "--version").stdout[:4], tree.git("status", "--porcelain")) == ("pip ", "")


PLAIN_DAMAGE = {
    "does not meet the requirement dep": lambda tree: tree.program("pip", "uninstall", "-y", "dep"),
    "left other-1.0.dist-info empty": lambda tree: (tree.site / "other-1.0.dist-info").mkdir(),
    "left dep-1.0.dist-info empty": lambda tree: [path.unlink() for path in tree.site.glob("dep-*/*")],
    "dep 1.0 in the venv has lost": lambda tree: write(tree.site, {"dep-1.0.dist-info/RECORD": None}),
}


@pytest.mark.parametrize("words", PLAIN_DAMAGE)
def test_plain_status_names_a_requirement_that_is_not_there(tree, words):
    PLAIN_DAMAGE[words](tree)
    problem = tree.status()["problems"][0]
    assert words in problem
    follow_advice(tree, problem)
    assert tree.python("import dep; print(dep.VERSION)") == "1.0"


@pytest.mark.posix
def test_a_python_that_was_upgraded_under_the_venv(clone, upstream, other_python):
    upstream.publish(19, tags=(PURE,))
    clone.run("checkout")
    for link in clone.path.glob("venv/bin/python*"):
        link.unlink()
        link.symlink_to(other_python[0])
    assert "its interpreter is now" in clone.refuses("pull")
    problem = clone.status()["problems"][0]
    assert "The venv was made for Python" in problem
    follow_advice(clone, problem)


def test_a_new_clone_does_not_get_the_zeros(world, tree, upstream):
    zero(next(world.cache.glob("v1/wheels/*/files/torch/lib/libtorch.so")))
    second = world.clone(upstream, "second")
    assert "Repairing 1 altered file" in second.run("checkout").stderr
    assert second.sees() == ("source 18", "cpu 18")


def test_a_failed_import_check_names_the_damage(tree, upstream):
    generated = {"torch/made.py": "MADE = 1\n"}
    upstream.publish(19, {"torch/feature.py": "from torch.made import MADE as VALUE\n"}, generated=generated)
    tree.run("pull")
    shutil.rmtree(tree / "torch/__pycache__")
    zero(tree / "torch/made.py")
    upstream.publish(20, {"README.md": "New"}, generated=generated)
    said = tree.refuses("pull")
    assert "1 placed file full of zeros (torch/made.py)" in said
    follow_advice(tree, said)
    tree.run("pull")


@pytest.mark.linux
def test_a_damaged_receipt_does_not_lose_the_variant(clone, upstream):
    upstream.publish(19, variants=("cpu", "cu130"))
    clone.run("checkout", "--cuda")
    zero(clone / ".git/nightly/receipt.json")
    assert "give any earlier -p, --with or --index-url again" in clone.run("sync").stderr
    assert clone.sees() == ("source 19", "cu130 19")


@pytest.mark.posix
def test_an_installer_that_installs_nothing_is_no_success(world, tree, upstream):
    upstream.publish(19, requires=("absent",))
    world.fake_program("uv", "exit 0")
    assert "reports success, but" in tree.refuses("pull")
