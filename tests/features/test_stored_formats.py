"""What earlier releases stored still opens. A new format adds its own samples; these never change."""

import json
import shutil
from pathlib import Path

import pytest

import nightly

pytestmark = pytest.mark.fast

SAMPLES = Path(__file__).parents[1] / "formats"
VERSION = "2.15.0.dev20261224+cpu"


def test_a_receipt_of_format_1():
    receipt = nightly.RECEIPT_FORMAT.read(SAMPLES / "1/receipt.json")
    assert (receipt.build.version, receipt.build.extras, receipt.venv) == (VERSION, ("scipy",), "venv")
    assert (receipt.previous.build.commit, receipt.previous.before) == ("a" * 40, ("work", "a" * 40))
    assert receipt.files["torch/lib/libtorch.so"] == ((6, 305419896), 1798070400000000000)
    assert json.loads(nightly.RECEIPT_FORMAT.dump(receipt)) == json.loads((SAMPLES / "1/receipt.json").read_text())


def test_a_cache_entry_of_format_1():
    entry = nightly.Entry.load(SAMPLES / "1")
    assert (entry.wheel.version, entry.wheel.sha256, str(entry.variant)) == (VERSION, "2" * 64, "cpu")
    assert entry.members == {"torch/lib/libtorch.so": ((6, 305419896), True)}


def test_a_journal_of_format_1_is_undone(clone):
    shutil.copytree(SAMPLES / "1/journal", clone / ".git/nightly/journal")
    (clone / ".nightly-undo/run").mkdir(parents=True)
    (clone / "README.md").rename(clone / ".nightly-undo/run/0")
    clone.git("rm", "--cached", "README.md")
    clone.run("clean")
    assert (clone / "README.md").read_text() == "Read me\n"
    assert not (clone / ".nightly-undo").exists()


@pytest.mark.parametrize(("content", "words"), [('{"format": 2}', "Update nightly.py"), ("{ half", "is damaged")])
def test_a_receipt_that_cannot_be_read_is_left_alone(tree, content, words):
    (tree / ".git/nightly/receipt.json").write_text(content)
    assert words in tree.refuses("pull")
    assert (tree / ".git/nightly/receipt.json").read_text() == content
