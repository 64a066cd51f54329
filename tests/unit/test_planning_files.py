"""What goes, stays and comes in a tree. The tree is a plain folder."""

import os
from types import SimpleNamespace

import pytest

import nightly
from nightly import Change, OwnFile
from standins.world import write

TORCH = nightly.project_named("torch")
EDITED, ADDED, DELETED = Change("old", "new"), Change(None, "new"), Change("old", None)


@pytest.mark.parametrize(
    ("source", "change", "link"),
    [
        ("aten/src/ATen/A.h", EDITED, "torch/include/ATen/A.h"),
        ("c10/B.h", EDITED, "torch/include/c10/B.h"),
        ("tools/autograd/c.yaml", EDITED, "torchgen/packaged/autograd/c.yaml"),
        ("c10/New.h", ADDED, "torch/include/c10/New.h"),
        ("c10/New.cpp", ADDED, None),
        ("c10/test/New.h", ADDED, None),
        ("c10/NotInTheWheel.h", EDITED, None),
        ("c10/B.h", DELETED, None),
    ],
)
def test_which_placed_file_follows_a_changed_source(source, change, link):
    placed = {"torch/include/ATen/A.h", "torch/include/c10/B.h", "torchgen/packaged/autograd/c.yaml"}
    links = nightly._links_to_sources(TORCH, {source: change}, placed)
    targets = {path: os.path.normpath(f"{path}/../{item.target}") for path, item in links.items()}
    assert targets == ({link: os.path.normpath(source)} if link else {})


def plan(root, wanted, placed, tracked=()):
    """Contents stand for the files. The record of a placed one has no time, so its content is compared."""
    tree = SimpleNamespace(root=root, project=TORCH, fold=str, folded=set)
    tree.relative = lambda path: path.relative_to(root).as_posix()
    items = {path: OwnFile(text.encode()) for path, text in wanted.items()}
    records = {path: nightly.PlacedFile(*OwnFile(text.encode()).fingerprint, 0) for path, text in placed.items()}
    changes = nightly.FileChanges.between(tree, items, records, tracked)
    return " ".join(field for field, paths in changes._asdict().items() if paths)


@pytest.mark.parametrize(
    ("wanted", "placed", "present", "is_tracked", "outcome"),
    [
        ("new", None, None, False, "place"),
        ("old", "old", "old", False, "keep"),
        ("old", "old", None, False, "place"),
        ("new", "old", "old", False, "place remove"),
        (None, "old", "old", False, "remove"),
        ("old", "old", "edited", False, "place remove altered"),
        (None, "old", "edited", False, "remove altered"),
        ("new", None, "the user's", False, "place remove obstacles"),
        (None, None, "the user's", False, ""),
        (None, "old", "old", True, ""),
    ],
)
def test_what_becomes_of_a_file(tmp_path, wanted, placed, present, is_tracked, outcome):
    def files(content):
        return {"torch/a.so": content} if content else {}

    write(tmp_path, files(present))
    assert plan(tmp_path, files(wanted), files(placed), files(is_tracked)) == outcome


@pytest.mark.parametrize(
    ("wanted", "present"),
    [("torch/lib/a.so", "torch/lib"), ("torch/a", "torch/a/mine"), ("torch/_C.abi3.so", "torch/_C.cpython-311.so")],
)
def test_what_else_is_in_a_files_way(tmp_path, wanted, present):
    write(tmp_path, {present: "the user's"})
    assert plan(tmp_path, {wanted: "new"}, {}) == "place remove obstacles"
