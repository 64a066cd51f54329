"""manifest, against local remotes that stand in for GitHub through `insteadOf`."""

import json
import os
import re
import sys

import pytest

from standins.world import TOOL, Repo, Upstream, contents, write

GITHUB = "https://github.com/"
TRITON, TRITON_PIN, TRITON_VERSION = "1" * 40, ".ci/docker/ci_commit_pins/triton.txt", ".ci/docker/triton_version.txt"
THEROCK = ("--therock-commit", "c0ffee", "--therock-repo", f"{GITHUB}ROCm/TheRock", "--therock-branch", "main")


class Remotes:
    def __init__(self, world):
        pins = {TRITON_PIN: f"{TRITON}\n", TRITON_VERSION: "3.8.0\n", "big/file.cpp": "// Never fetched\n"}
        self.world, self.here = world, Repo(world, world.root / "here")
        self.here.path.mkdir()
        world.env["GIT_CEILING_DIRECTORIES"] = str(world.root)
        self.pytorch, self.audio, self.vision, self.apex = (
            self._repository(slug, branch, files)
            for slug, branch, files in (
                ("pytorch/pytorch", "nightly", pins),
                ("pytorch/audio", "nightly", {}),
                ("pytorch/vision", "nightly", {}),
                ("ROCm/apex", "master", {}),
            )
        )
        pinned = {
            "torchaudio": (self.audio, "pytorch/audio"),
            "torchvision": (self.vision, "pytorch/vision"),
            "apex": (self.apex, "ROCm/apex"),
        }
        self.rows = "".join(
            f"{system}|pytorch|{name}|release/1|{repo.first}|{GITHUB}{slug}\n"
            for name, (repo, slug) in pinned.items()
            for system in ("ubuntu", "centos")
        )
        self.rows += f"ubuntu|pytorch|torchtext|main|TODO|{GITHUB}pytorch/text\n"
        self.rocm = Upstream(world, "ROCm/pytorch", pins | {"version.txt": "2.12.0\n", "related_commits": self.rows})
        self.rocm.git("branch", "release/2.12")

    def _repository(self, slug, branch, files):
        repo = Upstream(self.world, slug, {"version.txt": "1.0.0\n", **files})
        repo.git("branch", "x/nightly")  # which ls-remote would also match
        repo.git("branch", branch, repo.commit({"version.txt": "2.0.0a0\n"}))
        return repo

    def release(self, changes, name="release/2.12"):
        self.rocm.git("branch", "--force", name, self.rocm.commit(changes))

    def run(self, *flags, ref="release/2.12", **options):
        common = ("--rocm-version", "7.10.0", "--platform", "linux", "--pytorch-git-refs", ref)
        output = () if {"--manifest-dir", "--output"} & set(flags) else ("--output", "-")
        return self.here.run("manifest", *common, *output, *flags, **options)

    def manifest(self, *flags, **options):
        return json.loads(self.run(*flags, **options).stdout)


@pytest.fixture
def remotes(world):
    return Remotes(world)


def entry(slug, commit, version, branch=None):
    return {"repo": GITHUB + slug, "commit": commit, **({"branch": branch} if branch else {}), "version": version}


def test_both_kinds_of_ref_byte_for_byte(remotes):
    r = remotes
    r.run(*THEROCK, "--manifest-dir", "out/new", ref="nightly; release/2.12,nightly")
    triton, therock = (
        entry("ROCm/triton", TRITON, "3.8.0+rocm7.10.0"),
        entry("ROCm/TheRock", "c0ffee", "7.10.0", "main"),
    )
    expected = {
        "nightly": {
            "pytorch": entry("pytorch/pytorch", r.pytorch.head, "2.0.0a0+rocm7.10.0", "nightly"),
            "pytorch_audio": entry("pytorch/audio", r.audio.head, "2.0.0a0+rocm7.10.0", "nightly"),
            "pytorch_vision": entry("pytorch/vision", r.vision.head, "2.0.0a0+rocm7.10.0", "nightly"),
            "triton": triton,
            "apex": entry("ROCm/apex", r.apex.head, "2.0.0a0+rocm7.10.0", "master"),
        },
        "release-2.12": {
            "pytorch": entry("ROCm/pytorch", r.rocm.head, "2.12.0+rocm7.10.0", "release/2.12"),
            "pytorch_audio": entry("pytorch/audio", r.audio.first, "1.0.0+rocm7.10.0"),
            "pytorch_vision": entry("pytorch/vision", r.vision.first, "1.0.0+rocm7.10.0"),
            "triton": triton,
            "apex": entry("ROCm/apex", r.apex.first, "1.0.0+rocm7.10.0"),
        },
    }
    assert {path.name: path.read_text() for path in (r.here / "out/new").iterdir()} == {
        f"therock-manifest_torch_linux_{ref}.json": json.dumps(
            {"schema_version": 1, **projects, "therock": therock}, indent=2
        )
        + "\n"
        for ref, projects in expected.items()
    }


@pytest.mark.parametrize(
    ("flags", "suffix"),
    [
        (("--rocm-version", "7.0.0.dev0+abc"), "+devrocm7.0.0.dev0-abc"),
        (("--rocm-version", "7.13.0-A.20260501"), "+rocm7.13.0a20260501"),
        (("--version-suffix", "+mine"), "+mine"),
        (("--version-suffix", ""), "+rocm7.10.0"),
    ],
)
def test_suffixes(remotes, flags, suffix):
    assert remotes.manifest("--projects", "pytorch", *flags)["pytorch"]["version"] == f"2.12.0{suffix}"


def test_tags_and_shas(remotes):
    remotes.rocm.git("branch", "no\N{NO-BREAK SPACE}break")
    remotes.rocm.git("tag", "--annotate", "-m", "Annotated", "v2.12.0")
    for ref in ("v2.12.0", remotes.rocm.head):
        assert remotes.manifest(ref=ref)["pytorch"] == entry(
            "ROCm/pytorch", remotes.rocm.head, "2.12.0+rocm7.10.0", ref
        )


def test_the_default_refs_with_each_thing_asked_for_once(world, remotes):
    for name in ("release/2.8", "release/2.9", "release/2.10", "release/2.14_rc"):
        remotes.release({}, name)
    remotes.release({"related_commits": None}, "release/2.13")
    packets = world.root / "packets"
    said = remotes.run("-v", "--manifest-dir", ".", ref="", env={"GIT_TRACE_PACKET": str(packets)}).stderr
    names = [name.removeprefix("therock-manifest_torch_linux_") for name in sorted(os.listdir(remotes.here.path))]
    assert names == ["nightly.json", "release-2.10.json", "release-2.12.json", "release-2.9.json"]
    assert (said.count("$ git ls-remote"), said.count("--depth=1")) == (5, 4 + 4 + 3)
    assert remotes.rocm.git("rev-parse", "HEAD:big/file.cpp") not in packets.read_text()
    assert "filter blob:none" in packets.read_text()


def test_projects_come_in_the_tables_order(remotes):
    assert list(remotes.manifest("--projects", "apex,pytorch triton")) == [
        "schema_version",
        "pytorch",
        "triton",
        "apex",
        "therock",
    ]
    remotes.release({"related_commits": None})
    assert "triton" in remotes.manifest("--projects", "pytorch;triton")


def test_windows(remotes):
    windows, triton = ("--platform", "windows"), ("--projects", "pytorch triton")
    assert list(remotes.manifest(*windows))[1:-1] == ["pytorch", "pytorch_audio", "pytorch_vision"]
    assert "only for the ref nightly" in remotes.run(*windows, *triton, code=1).stderr
    assert "checkout of TheRock" in remotes.run(*windows, *triton, ref="nightly", code=1).stderr
    remotes.here.git("init")
    remotes.here.commit({"external-builds/pytorch/ci_commit_pins/triton-windows.txt": f"\ufeff{'2' * 40}\r\n"})
    found = remotes.manifest(*windows, *triton, ref="nightly", cwd=remotes.here / "external-builds")
    assert found["triton"] == entry("triton-lang/triton-windows", "2" * 40, "3.8.0+rocm7.10.0")


def test_the_therock_entry(remotes):
    done = remotes.run()
    assert json.loads(done.stdout)["therock"] == entry("ROCm/TheRock", "unknown", "7.10.0", "unknown")
    assert done.stderr.count("warning: cannot tell TheRock's") == 3
    remotes.here.git("init", "--initial-branch=topic")
    remotes.here.git("remote", "add", "origin", "https://me:t0ken@github.com/me/TheRock.git")
    commit = remotes.here.commit({})
    assert remotes.manifest()["therock"] == entry("me/TheRock", commit, "7.10.0", "topic")


def test_files_as_people_save_them(remotes):
    clean = remotes.manifest()
    rows = "\ufeff# Pins\r\n\r\n" + remotes.rows.replace("|", " | ").replace("\n", "  \r\n")
    remotes.release(
        {"related_commits": rows, "version.txt": "\ufeff 2.12.0 \r\n\r\n", TRITON_PIN: f"\r\n{TRITON}".encode("utf-16")}
    )
    assert remotes.manifest() == clean | {"pytorch": clean["pytorch"] | {"commit": remotes.rocm.head}}


@pytest.mark.parametrize(
    ("path", "edit", "words"),
    [
        ("related_commits", lambda rows: f"\n{rows}a|b|c\n", ", line 9: 3 fields"),
        (
            "related_commits",
            lambda rows: rows.replace("pytorch/audio", "other/audio", 1),
            ", line 2: this row for torchaudio disagrees with line 1",
        ),
        ("related_commits", lambda rows: rows.replace("|apex|", "|other|"), ": it has no row for apex"),
        (
            "related_commits",
            lambda rows: re.sub("[0-9a-f]{40}", "TODO", rows),
            ", line 1: the commit of torchaudio, 'TODO', is not",
        ),
        ("related_commits", lambda rows: rows.replace(GITHUB, "--upload-pack="), ", line 1: the origin of torchaudio"),
        ("related_commits", lambda rows: rows.replace(GITHUB, "file:///"), ", line 1: the origin of torchaudio"),
        ("related_commits", lambda rows: None, ": there is no such file"),
        (TRITON_VERSION, lambda rows: "<<<<<<< HEAD\n3.7.0\n=======\n", ", line 1: '<<<<<<< HEAD' is not a version"),
        (TRITON_PIN, lambda rows: "\nabc123\n", ", line 2: 'abc123' is not a full commit SHA"),
        ("version.txt", lambda rows: "2.0\n2.1\n", ", line 2: '2.1' follows"),
        ("version.txt", lambda rows: "\n", ", line 1: it is empty"),
    ],
)
def test_errors_name_the_repository_the_ref_the_file_and_the_line(remotes, path, edit, words):
    remotes.release({path: edit(remotes.rows)})
    said = remotes.run("--manifest-dir", ".", ref="nightly release/2.12", code=1).stderr
    assert f"{GITHUB}ROCm/pytorch at release/2.12, {path}{words}" in said
    assert os.listdir(remotes.here.path) == []


def test_bad_flags(remotes):
    assert "Did you mean release/2.12?" in remotes.run(ref="release/2.21", code=1).stderr
    assert f"cannot fetch {'3' * 40}" in remotes.run(ref="3" * 40, code=1).stderr
    assert "Did you mean pytorch_audio?" in remotes.run("--projects", "pytorch torch_audio", code=1).stderr
    assert "lacks pytorch" in remotes.run("--projects", "apex", code=1).stderr
    assert "not a valid ROCm version" in remotes.run("--rocm-version", "seven", code=1).stderr
    assert "cannot end a version" in remotes.run("--version-suffix", "rocm x", code=1).stderr
    for folder in (".", "new/"):
        assert "is a folder" in remotes.run("--output", folder, code=1).stderr
    assert "exactly one ref" in remotes.run(ref="nightly release/2.12", code=2).stderr
    assert "not allowed with" in remotes.run("--output", "a", "--manifest-dir", "b", code=2).stderr
    remotes.release({}, "release-2.12")
    assert "both be written" in remotes.run("--manifest-dir", ".", ref="release/2.12 release-2.12", code=1).stderr


def test_all_files_are_written_or_none(remotes):
    write(
        remotes.here.path,
        {"therock-manifest_torch_linux_nightly.json": "old", "therock-manifest_torch_linux_release-2.12.json/x": ""},
    )
    before = contents(remotes.here.path)
    assert "No file was changed" in remotes.run("--manifest-dir", ".", ref="nightly release/2.12", code=1).stderr
    assert contents(remotes.here.path) == before
    remotes.run("--output", "deep/one.json")
    assert json.loads((remotes.here / "deep/one.json").read_text())["schema_version"] == 1


def test_a_pull_requests_ref(remotes):
    commit = remotes.rocm.commit({"version.txt": "2.12.1\n"})
    remotes.rocm.git("update-ref", "refs/pull/7/head", commit)
    assert remotes.manifest(ref="refs/pull/7/head")["pytorch"]["commit"] == commit
    assert "has no branch or tag 'refs/pull/8/head'" in remotes.run(ref="refs/pull/8/head", code=1).stderr


def test_recording_another_checkout_as_therock_gets_a_warning(remotes):
    remotes.here.git("init")
    remotes.here.commit({"README.md": ""})
    assert "is not a checkout of TheRock" in remotes.run().stderr
    assert "warning" not in remotes.run(*THEROCK).stderr
    remotes.here.commit({"external-builds/pytorch/README.md": ""})
    assert "is not a checkout of TheRock" not in remotes.run().stderr


@pytest.mark.linux
def test_a_manifest_that_cannot_be_printed_is_a_failure(remotes):
    to_full_disk = ("sh", "-c", 'exec "$@" > /dev/full', "sh", sys.executable, TOOL)
    assert "No space left" in remotes.run(launcher=to_full_disk, code=1).stderr


@pytest.mark.linux
def test_a_reader_that_has_gone_causes_no_complaint(remotes):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer) as pipe:
        done = remotes.run(launcher=(sys.executable, TOOL), stdout=pipe, code=1)
    assert "pipe" not in done.stderr
