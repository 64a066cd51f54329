"""Whose package is whose, decided over made-up .dist-info folders. No installer runs."""

import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import nightly
from standins.real import record_row
from standins.world import write

MARKERS = nightly.Python.running().markers
# What each package requires. A version N of one pins version N of those with `==`.
INDEX = {
    "cuda-toolkit": ["blas-cu13==", "dnn-cu13=="],
    "dnn-cu13": ["blas-cu13"],
    "blas-cu13": [],
    "sympy": ["mpmath"],
    "mpmath": [],
    "jax": ["blas-cu13"],
}


def requirements_of(name, version):
    return [text + version * text.endswith("==") for text in INDEX.get(name, [])]


class MadeUpVenv:
    def __init__(self, folder):
        self.site = Path(folder, nightly.HOST.site_packages.replace("*", "python3"))
        self.site.mkdir(parents=True)
        self.venv = nightly.Venv(Path(folder))
        self.changes = []  # for each: the replaced packages, and the added names

    @property
    def dists(self):
        return self.venv.dists_by_name()

    @property
    def marks(self):
        return {name: dist.mark for name, dist in self.dists.items()}

    def put(self, name, version, mark="users"):
        """As an installer does."""
        nightly._swap_packages(self.venv, nightly.PackageChanges(uninstall=[name]))
        info = f"{name.replace('-', '_')}-{version}.dist-info"
        requires = "".join(f"Requires-Dist: {text}\n" for text in requirements_of(name, version))
        files = {f"{name}.py": version, f"{info}/METADATA": f"Name: {name}\n{requires}", f"{info}/INSTALLER": "uv"}
        rows = "".join(record_row(*file) + "\n" for file in files.items())
        write(self.site, files | {f"{info}/RECORD": f"{rows}{info}/RECORD,,\n"})
        self.dists[name].write_mark(mark)

    def install(self, wanted):
        """Return the names of what was written."""
        written = set()
        while unmet := nightly.unmet_at_any_depth(wanted, self.dists, MARKERS):
            written.add(unmet[0].name)
            self.put(unmet[0].name, nightly.pinned_version(unmet[0]) or "1")
        return written

    def change_build(self, needs, takes_last_change_back=False):
        dists, marks = self.dists, self.marks
        after = dists
        if takes_last_change_back and self.changes:
            earlier, added = self.changes[-1]
            after = nightly._rolled_back(dists, earlier, added, needs, MARKERS)
            after = nightly._fill_unmet_from(after, needs, earlier, MARKERS)
        restore = {name: dist for name, dist in after.items() if dist != dists.get(name)}
        ours = [name for name in after if marks.get(name) == "requirement"]
        after = nightly.without_keys(after, nightly._unneeded_packages(after, ours, needs, MARKERS))
        snapshot = nightly.Venv(self.venv.path / f".nightly-undo/{len(self.changes)}")
        nightly.link_files(self.venv.path, snapshot.path, nightly.files_of(dists.values()))
        changes = nightly.PackageChanges(uninstall=list(dists.keys() - after), restore=list(restore.values()))
        nightly._swap_packages(self.venv, changes)
        self.install(needs)
        nightly._Ownership(marks, nightly.versions_of(dists), restore, (), needs).write_marks(self.venv, MARKERS)
        versions = nightly.versions_of(self.dists)
        replaced = {name: old for name, old in snapshot.dists_by_name().items() if versions.get(name) != old.version}
        self.changes.append((replaced, versions.keys() - dists))


@pytest.fixture
def venv(tmp_path):
    return MadeUpVenv(tmp_path)


@pytest.mark.parametrize(
    ("marks", "needs", "going"),
    [
        ({"sympy": "requirement", "mpmath": "requirement"}, [], []),
        ({"dnn-cu13": "requirement", "blas-cu13": "requirement"}, [], ["blas-cu13", "dnn-cu13"]),
        ({"dnn-cu13": "requirement", "blas-cu13": "requirement"}, ["dnn-cu13"], []),
        ({"dnn-cu13": "requirement", "blas-cu13": "users"}, [], ["dnn-cu13"]),
        ({"dnn-cu13": "adjusted", "blas-cu13": "requirement"}, [], []),
        ({"dnn-cu13": "requested", "blas-cu13": "requirement"}, [], []),
        (
            {"cuda-toolkit": "requirement", "blas-cu13": "requirement", "dnn-cu13": "requirement"},
            ["cuda-toolkit==2"],
            ["blas-cu13", "dnn-cu13"],
        ),
        ({"cuda-toolkit": "users", "blas-cu13": "requirement", "dnn-cu13": "users"}, ["cuda-toolkit==2"], []),
        ({"cuda-toolkit": "requirement", "blas-cu13": "requirement", "jax": "users"}, [], ["cuda-toolkit"]),
    ],
)
def test_what_goes(venv, marks, needs, going):
    for name, mark in marks.items():
        venv.put(name, "1", mark)
    assert venv.marks == marks
    ours = [name for name in marks if marks[name] == "requirement"]
    assert nightly._unneeded_packages(venv.dists, ours, needs, MARKERS) == going


@pytest.mark.parametrize(
    ("before", "version", "requested", "after"),
    [
        (None, "1", [], "requirement"),
        (None, "1", ["blas-cu13"], "requested"),
        ("requirement", "2", [], "requirement"),
        ("requirement", "1", ["blas-cu13"], "requested"),
        ("requested", "2", [], "requested"),
        ("users", "1", ["blas-cu13"], "users"),
        ("users", "2", [], "adjusted"),
        ("adjusted", "1", [], "adjusted"),
    ],
)
def test_the_mark_after_an_install(venv, before, version, requested, after):
    if before:
        venv.put("blas-cu13", "1", before)
    ownership = nightly._Ownership(venv.marks, nightly.versions_of(venv.dists), {}, requested, ["blas-cu13"])
    venv.put("blas-cu13", version)
    venv.put("meanwhile", "1")
    ownership.write_marks(venv.venv, MARKERS)
    assert venv.marks == {"blas-cu13": after, "meanwhile": "users"}


@pytest.mark.parametrize("marks", [["requested"], ["requested", "requirement"], ["requirement", "adjusted"]])
def test_a_mark_keeps_the_record_valid_and_writes_through_no_link(venv, marks):
    venv.put("blas-cu13", "1")
    info = venv.dists["blas-cu13"].info
    originals = {path.name: path.read_bytes() for path in info.iterdir()}
    nightly.link_files(info, venv.venv.path / "cache", originals)
    for mark in marks:
        venv.dists["blas-cu13"].write_mark(mark)
    files = [path for path in venv.site.rglob("*") if path.is_file() and path.name != "RECORD"]
    rows = [record_row(path.relative_to(venv.site).as_posix(), path.read_bytes()) for path in files]
    assert sorted((info / "RECORD").read_text().splitlines()) == sorted([*rows, f"{info.name}/RECORD,,"])
    assert {path.name: path.read_bytes() for path in (venv.venv.path / "cache").iterdir()} == originals


VERSIONS = st.sampled_from("123")
BUILDS = st.dictionaries(st.sampled_from(["cuda-toolkit", "sympy", "mpmath"]), VERSIONS)
EVENTS = st.one_of(
    st.tuples(st.just("user"), st.tuples(st.sampled_from(list(INDEX)), VERSIONS)),
    st.tuples(st.sampled_from(["pull", "rollback"]), BUILDS),
)


@settings(max_examples=60)
@given(st.lists(EVENTS, min_size=4, max_size=10))
def test_what_the_user_installed_never_disappears_and_no_needless_gpu_package_of_ours_stays(events):
    with tempfile.TemporaryDirectory() as folder:
        venv = MadeUpVenv(folder)
        users = set()
        for kind, what in events:
            if kind == "user":
                users |= venv.install(["==".join(what)])
                continue
            needs = [f"{name}=={version}" for name, version in what.items()]
            venv.change_build(needs, takes_last_change_back=kind == "rollback")
            assert users <= venv.dists.keys()
            assert nightly.unmet_requirements(needs, venv.dists, MARKERS) == []
            if kind == "pull":
                needed = nightly.reachable_names([*needs, *users], venv.dists, MARKERS)
                assert venv.dists.keys() - needed <= {"sympy", "mpmath"}
