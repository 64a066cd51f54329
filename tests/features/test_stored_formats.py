"""What earlier releases stored still opens. A new format adds its own samples; these never change."""

import json
import shutil
from pathlib import Path

import pytest

import nightly
from standins.world import write

pytestmark = pytest.mark.fast

SAMPLES = Path(__file__).parents[1] / "formats"
VERSION = "2.15.0.dev20261224+cpu"


def holds(new, old):
    """Has it all the old keys with their values, at every depth?"""
    if isinstance(old, dict):
        return all(key in new and holds(new[key], value) for key, value in old.items())
    return new == old or (new, old) == (None, "")  # every release reads both as no string


def test_a_receipt_of_format_1():
    receipt = nightly.RECEIPT_FORMAT.read(SAMPLES / "1/receipt.json")
    assert (receipt.build.version, receipt.build.extras, receipt.venv) == (VERSION, ("scipy",), "venv")
    assert (receipt.previous.build.commit, receipt.previous.before) == ("a" * 40, ("work", "a" * 40))
    assert receipt.files["torch/lib/libtorch.so"] == (6, 305419896, 1798070400000000000)
    rewritten = json.loads(nightly.RECEIPT_FORMAT.dump(receipt)) | {"format": 1}
    assert holds(rewritten, json.loads((SAMPLES / "1/receipt.json").read_text()))


def test_a_receipt_of_format_2():
    receipt = nightly.RECEIPT_FORMAT.read(SAMPLES / "2/receipt.json")
    assert receipt.tools == ("ruff==0.9.8",)
    assert (receipt.build.preferred_variant, receipt.venv_state) == ("cu13", "dbad2afbfb")
    assert receipt.files["torch/include/c10/util/Half.h"].is_symlink
    old = json.loads((SAMPLES / "2/receipt.json").read_text())
    del old["installed"]  # it becomes the packages' marks: see test_earlier_releases.py
    assert holds(json.loads(nightly.RECEIPT_FORMAT.dump(receipt)), old)


def test_a_journal_of_format_2(clone):
    folder = shutil.copytree(SAMPLES / "2/journal", clone / ".git/nightly/journal")
    nightly.upgrade_journal(nightly.Tree.around(clone.path))
    venv, packages, files, work, head, exclude = map(nightly._STEP_FORMAT.read, sorted(folder.glob("0*.json")))
    assert (venv.base, packages.dists, files.set_aside) == ("venv", ("dep-3.0.dist-info",), ("torch/version.py",))
    assert (work.before, work.stash, head.after) == (("work", "a" * 40), "e" * 40, (None, "b" * 40))
    assert exclude.old_patterns == ("__pycache__/",)
    assert nightly._JOURNAL_HEADER_FORMAT.read(folder / "run.json") == ("/home/user/pytorch", "venv")


def test_a_record_of_hooks_of_format_1():
    record = nightly._HOOKS_FORMAT.read(SAMPLES / "1/hooks.json")
    assert (record.folder, record.old_setting) == ("/home/user/pytorch/.git/nightly/hooks", ".githooks")


def test_a_record_of_ancestry_of_format_1():
    assert nightly._ANCESTRY_FORMAT.read(SAMPLES / "1/ancestry.json").ancestors == {"b" * 40: ("a" * 40,)}


def test_a_record_of_releases_of_format_1():
    (release,) = nightly._RELEASES_FORMAT.read(SAMPLES / "1/releases.json").releases
    assert release == ("2.14.0+cpu", "cpu", "a" * 40, "https://index.example/whl/cpu")


def test_the_records_of_build():
    overlay = nightly.RECEIPT_FORMAT.read(SAMPLES / "2/receipt-with-overlay.json").overlay
    assert (overlay.sources, overlay.capabilities) == ({"c10/core/Device.cpp": (6, 305419896)}, ("AVX2",))
    assert nightly._BUILD_OPTIONS_FORMAT.read(SAMPLES / "1/build-options.json") == (True, "b" * 40, "a" * 40, 50)
    refusals = nightly._REFUSALS_FORMAT.read(SAMPLES / "1/build-refusals.json")
    assert refusals.reasons == {"c10/util/Logging.cpp": "a reason"}


def test_a_cache_entry_of_format_1():
    entry = nightly.Entry.load(SAMPLES / "1")
    assert (entry.wheel.version, entry.wheel.sha256, str(entry.variant)) == (VERSION, "2" * 64, "cpu")
    assert entry.members == {"torch/lib/libtorch.so": (6, 305419896, True)}


def test_a_journal_of_format_1_is_undone(clone):
    shutil.copytree(SAMPLES / "1/journal", clone / ".git/nightly/journal")
    (clone / ".nightly-undo/run").mkdir(parents=True)
    (clone / "README.md").rename(clone / ".nightly-undo/run/0")
    clone.git("rm", "--cached", "README.md")
    clone.run("clean")
    assert (clone / "README.md").read_text() == "Read me\n"
    assert not (clone / ".nightly-undo").exists()


@pytest.mark.parametrize(("content", "words"), [('{"format": 99}', "Update nightly.py"), ("{ half", "is damaged")])
def test_a_receipt_that_cannot_be_read_is_left_alone(tree, content, words):
    (tree / ".git/nightly/receipt.json").write_text(content)
    assert words in tree.refuses("pull")
    assert (tree / ".git/nightly/receipt.json").read_text() == content


def with_later_keys(value, inside=""):
    """As a later release might write it. Some objects map names, and have no keys of ours."""
    if isinstance(value, list):
        return [with_later_keys(item) for item in value]
    if not isinstance(value, dict) or inside in ("files", "installed", "members", "sources", "texts"):
        return value
    return {key: with_later_keys(item, key) for key, item in value.items()} | {"later": 1}


def test_unknown_keys_are_passed_over(world, tree, upstream):
    paths = [*tree.path.glob(".git/nightly/*.json"), *world.cache.glob("v1/**/*.json")]
    assert {"receipt.json", "entry.json", "members.json"} < {path.name for path in paths}
    for path in paths:
        path.write_text(json.dumps(with_later_keys(json.loads(path.read_text()))))
    assert "Dropped 0 wheels" in tree.run("cache", "prune").stdout
    assert tree.run("pull", "--offline").stdout.startswith("Already up to date.")


def test_an_unknown_step_stops_the_undoing_before_it_starts(tree):
    shutil.copytree(SAMPLES / "1/journal", tree / ".git/nightly/journal")
    (tree / ".git/nightly/journal/000.json").write_text('{"format": 1, "kind": "later"}')
    assert "a step of the kind 'later'" in tree.refuses("sync")
    assert len(list(tree.path.glob(".git/nightly/journal/*.json"))) == 3


def test_what_a_newer_release_keeps_in_the_cache_is_left_to_it(world, tree, upstream):
    newer = [world.cache / "v1/wheels/torch-9-0/entry.json", world.cache / "v1/trees/0.json"]
    write(world.cache, dict.fromkeys(newer, '{"format": 99}'))
    upstream.publish(19)
    tree.run("pull", env={"NIGHTLY_CACHE_MAX_SIZE": "1"})
    assert "Update nightly.py" in tree.refuses("cache", "prune")
    assert [path.exists() for path in newer] == [True, True]


@pytest.mark.parametrize(
    "change",
    [
        {"venv": 5},
        {"files": {"a": [1]}},
        {"build": []},
        {"format": "1"},
        {"tools": [1]},
        {"cleaned": {"version": "1"}},
        {"cleaned": {"version": "1", "variant": "cpu", "commit": "", "wheels": [{"filename": "../a", "url": ""}]}},
    ],
)
def test_a_value_of_the_wrong_kind_is_damage(tmp_path, change):
    path = tmp_path / "receipt.json"
    path.write_text(json.dumps(json.loads((SAMPLES / "1/receipt.json").read_text()) | change))
    with pytest.raises(nightly.DamagedFile):
        nightly.RECEIPT_FORMAT.read(path)
