"""Release branches and tags: they get their own wheels, and never mix with the main branch."""

import re
import sys

import pytest

from standins.server import page
from standins.wheels import TAG, pack


def publish_release(world, project, number, variant="cpu", requires=()):
    """A release of the project's HEAD, on the index beside the nightlies'."""
    name = project.name
    full = f"{number}+{variant}"
    files = {path: (project / path).read_bytes() for path in project.git("ls-files", name).split()}
    files[f"{name}/version.py"] = f"__version__ = '{full}'\ngit_version = '{project.head}'\n"
    files[f"{name}/lib/lib{name}.so"] = f"release {full}"
    wheel = pack(world.root / "wheels", name, full, files, requires, TAG)
    world.index.files[f"/whl/{variant}/{wheel.name}"] = wheel
    world.list_on(world.index, f"/whl/{variant}/{name}/", f"../{wheel.name}")


def follow_advice(clone, said):
    clone.run(*re.search(r"`nightly.py (.*?)`", said)[1].split())


@pytest.mark.parametrize(
    ("declared", "ref"), [("2.14.0", "stable"), ("2.14.0a0", "release/2.14"), ("2.14.0a0", "v2.14.0")]
)
def test_a_release_is_told_the_command_for_its_wheel_and_never_to_pull(world, upstream, declared, ref):
    upstream.git("switch", "-c", "side")
    commit = upstream.commit({"version.txt": declared})
    upstream.git("tag" if ref.startswith("v") else "branch", ref)
    upstream.git("switch", "main")
    upstream.publish(18)
    files = {"torch/version.py": f"__version__ = ''\ngit_version = '{commit}'", "torch/lib/libtorch.so": "release"}
    wheel = world.release("torch", "2.14.0+cpu", files, tag=TAG)
    world.index.files |= {f"/whl/cpu/{wheel.name}": wheel, "/whl/cpu/torch/": page([f"../{wheel.name}"])}
    clone = world.clone(upstream, "clone", f"--branch={ref}")
    assert "would bring another branch into it" in clone.refuses("pull")
    said = clone.refuses("sync")
    assert "nightly.py pull" not in said
    follow_advice(clone, said)
    assert (clone.sees()[1], clone.run("sync").stdout[:7]) == ("release", "Already")


@pytest.fixture
def visitor(world, upstream):
    """On a topic of the main branch from before the version was raised, after a look at the release."""
    upstream.commit({"version.txt": "2.15.0a0\n"})
    upstream.publish(17)
    clone = world.clone(upstream, "clone", "--no-single-branch")
    clone.run("checkout", "-b", "work")
    upstream.git("switch", "-c", "release/2.15")
    upstream.commit({"release-only.txt": ""})
    publish_release(world, upstream, "2.15.0")
    upstream.git("switch", "main")
    upstream.commit({"version.txt": "2.16.0a0\n"})
    upstream.base = "2.16.0"
    upstream.publish(18)
    clone.git("fetch")
    clone.git("switch", "release/2.15")
    follow_advice(clone, clone.run("sync").stderr)
    assert clone.sees()[1] == "release 2.15.0+cpu"
    clone.git("switch", "work")
    return clone


@pytest.mark.parametrize(("command", "binaries"), [("sync", "cpu 17"), ("pull", "cpu 18")])
def test_back_on_the_main_branch_the_releases_index_is_left(visitor, command, binaries):
    visitor.run(command)
    assert visitor.sees()[1] == binaries
    assert not (visitor / "release-only.txt").exists()


def test_a_release_of_the_same_version_is_not_merged_into_the_main_branch(world, visitor):
    assert "would bring a release branch" in visitor.refuses("pull", "--index-url", f"{world.index.url}/whl/cpu")


@pytest.mark.parametrize("flags", [(), ("--no-tags",)])
def test_a_patch_release_that_left_version_txt_as_it_was(world, upstream, flags):
    upstream.commit({"version.txt": "2.14.0a0\n"})
    upstream.git("switch", "-c", "release/2.14")
    for number in ("2.14.0", "2.14.1"):
        upstream.commit({"torch/csrc/op.cpp": f"// {number}\n"})
        upstream.git("tag", f"v{number}")
        publish_release(world, upstream, number)
    upstream.git("switch", "main")
    upstream.publish(18)
    clone = world.clone(upstream, "clone", "--branch=release/2.14", *flags)
    if not flags:
        assert "--wheel-version 2.14.1" in clone.refuses("sync")
    clone.run("sync", "--index-url", f"{world.index.url}/whl/cpu")
    assert clone.sees()[1] == "release 2.14.1+cpu"


def test_a_topic_of_a_release_tag_in_a_clone_whose_main_is_older(world, upstream):
    upstream.commit({"version.txt": "2.15.0a0\n"})
    clone = world.clone(upstream)
    upstream.git("switch", "-c", "release/2.15")
    upstream.commit({"release-only.txt": ""})
    upstream.git("tag", "v2.15.0")
    upstream.git("switch", "main")
    upstream.publish(18)
    clone.git("fetch", "origin", "tag", "v2.15.0")
    clone.git("switch", "-c", "fix", "v2.15.0")
    assert "HEAD is on the release 2.15.0" in clone.refuses("pull")


@pytest.mark.parametrize(("installer", "required"), [("uv", "torch==2.14.0"), ("pip", "torch")])
def test_a_release_of_torchvision_gets_the_torch_of_its_variant(world, upstream, installer, required):
    world.release("torch", "2.14.0", {"torch/__init__.py": ""}, tag=TAG)  # for CUDA, as on PyPI
    for number in ("2.9.0", "2.14.0"):
        publish_release(world, upstream, number, "rocm7.14")
    vision = world.project("torchvision")
    vision.commit({"version.txt": "0.29.0\n"})
    publish_release(world, vision, "0.29.0", "rocm7.14", [required])
    clone = world.clone(vision)
    clone.run("sync", "--index-url", f"{world.index.url}/whl/rocm7.14", "--installer", installer)
    assert clone.installed()["torch"] == "2.14.0+rocm7.14"


def test_a_rollback_between_releases_of_torchvision_needs_no_index(world, upstream):
    vision = world.project("torchvision")
    clone = world.clone(vision)
    for torch, number in (("2.13.0", "0.28.0"), ("2.14.0", "0.29.0")):
        publish_release(world, upstream, torch)
        vision.commit({"version.txt": f"{number}\n"})
        publish_release(world, vision, number, requires=[f"torch=={torch}"])
        clone.run("checkout", "--index-url", f"{world.index.url}/whl/cpu", "--wheel-version", number)
    world.index.requests.clear()
    clone.run("rollback")
    assert (clone.installed()["torch"], world.index.requests) == ("2.13.0+cpu", [])


@pytest.mark.posix
def test_the_hooks_follow_between_a_release_and_the_main_branch(visitor):
    visitor.run("hooks", "install")
    for branch, binaries in [("release/2.15", "release 2.15.0+cpu"), ("work", "cpu 17")] * 2:
        visitor.git("switch", branch)
        assert visitor.sees()[1] == binaries


def test_a_shallow_topic_of_a_release_keeps_its_index(world, upstream):
    upstream.commit({"version.txt": "2.15.0a0\n"})
    upstream.publish(17)
    upstream.git("switch", "-c", "backport")
    upstream.commit({"release-only.txt": ""})
    publish_release(world, upstream, "2.15.0")
    upstream.commit({"torch/other.py": ""})
    upstream.git("switch", "main")
    clone = world.clone(upstream, "clone", "--depth=1", "--branch=backport")
    clone.run("sync", "--index-url", f"{world.index.url}/whl/cpu", "--wheel-version", "2.15.0")
    clone.run("sync")
    assert clone.sees()[1] == "release 2.15.0+cpu"


def test_a_branch_that_was_started_at_a_release_pulls_the_next_patch(world, upstream):
    upstream.commit({"version.txt": "2.14.0a0\n"})
    clone = world.clone(upstream)  # which has neither the branch nor a tag
    upstream.git("switch", "-c", "release/2.14")
    for number, command in (("2.14.0", ["checkout", "-b", "work"]), ("2.14.1", ["pull"])):
        upstream.commit({"torch/csrc/op.cpp": f"// {number}\n"})
        publish_release(world, upstream, number)
        clone.run(*command, "--index-url", f"{world.index.url}/whl/cpu")
    assert clone.sees()[1] == "release 2.14.1+cpu"


def test_on_a_release_branch_a_new_branch_still_starts_at_the_newest_nightly(visitor):
    visitor.run("sync")
    visitor.git("switch", "release/2.15")
    visitor.run("checkout", "-b", "fresh")
    assert visitor.sees() == ("source 18", "cpu 18")


@pytest.mark.skipif(sys.platform == "darwin", reason="macOS has one variant")
def test_on_a_release_branch_another_variant_stays(world, upstream):
    upstream.commit({"version.txt": "2.15.0a0\n"})
    upstream.publish(17, variants=("cpu", "cu130"))
    upstream.git("switch", "-c", "release/2.15")
    upstream.commit({"release-only.txt": ""})
    publish_release(world, upstream, "2.15.0")
    clone = world.clone(upstream, "clone", "--branch=release/2.15")
    clone.run("sync", "--index-url", f"{world.index.url}/whl/cpu")
    clone.run("sync", "--cuda", "13.0")
    clone.run("sync")
    assert clone.sees()[1] == "cu130 17"


def test_a_release_is_remembered_after_any_number_of_nightlies(world, upstream):
    upstream.commit({"version.txt": "2.15.0a0\n"})
    clone = world.clone(upstream)  # which has neither the branch nor a tag
    upstream.git("switch", "-c", "release/2.15")
    upstream.commit({"release-only.txt": ""})
    publish_release(world, upstream, "2.15.0")
    upstream.git("switch", "main")
    clone.run("checkout", "-b", "backport", "--index-url", f"{world.index.url}/whl/cpu")
    for number in (18, 19):
        upstream.publish(number)
        clone.run("checkout", "--cpu")
    clone.git("switch", "backport")
    assert "HEAD is on the release 2.15.0" in clone.refuses("pull")
    clone.run("sync")
    assert clone.sees()[1] == "release 2.15.0+cpu"


@pytest.mark.parametrize("branch", ["me/release/2.9", "me/release/2.15"])
def test_a_branch_of_main_is_no_release_for_having_one_in_its_name(clone, upstream, branch):
    upstream.publish(19, {"version.txt": "2.15.0a0\n"})
    clone.run("checkout", "-b", branch)
    upstream.publish(20)
    clone.run("pull")
    assert clone.sees() == ("source 20", "cpu 20")
