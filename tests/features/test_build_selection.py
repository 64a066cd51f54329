"""Which wheel is taken: variants, pins, interpreters and other indexes."""

import hashlib
import json
import re
import shutil

import pytest

from standins.server import page
from standins.wheels import TAG
from standins.world import day, version

pytestmark = pytest.mark.linux
OTHER_PYTHON = "cp39-cp39-manylinux_2_28_x86_64"


def selected(clone, *flags):
    done = clone.run("checkout", "--dry-run", *flags)
    return re.search(r"Dry run for torch (\S+)", done.stdout)[1], done.stderr


@pytest.fixture
def variants(world, clone, upstream):
    upstream.publish(-300, variants=("cu92", "cu140"))
    upstream.publish(19, variants=("cpu", "cu126", "cu130", "rocm7.14", "rocm10.0", "xpu"))
    world.list_on(world.index, "/whl/nightly/", "cu150/")  # listed, with no torch yet
    return clone


def test_each_flag_reaches_its_variant(variants):
    for flags, variant in {"": "cpu", "--cuda": "cu130", "--rocm 7.14": "rocm7.14", "--xpu": "xpu"}.items():
        chosen, said = selected(variants, *flags.split())
        assert chosen == version(19, variant)
        assert "warning" not in said


def test_a_stale_variant_is_taken_with_a_warning(variants):
    chosen, said = selected(variants, "--cuda", "14.0")
    assert chosen == version(-300, "cu140")
    assert f"cu140 is no longer being built: its last wheel is of {day(-300)}" in said


def test_a_missing_variant_names_those_there_are(world, variants):
    said = variants.refuses("checkout", "--cuda", "12.7")
    assert "no such variant as cu127" in said
    assert "Did you mean cu126?" in said
    assert f"cu130, cu140 (until {day(-300)}), rocm7.14, rocm10.0, xpu" in said
    assert "no such variant as cu150" in variants.refuses("checkout", "--cuda", "15.0")
    assert not world.cdn.requests


def test_a_failing_page_is_no_reason_to_take_another_variant(world, variants):
    world.index.fail("/cu130/torch/", status=500)
    assert "cu130/torch/ answered 500" in variants.refuses("checkout", "--cuda")


def test_a_kind_that_is_dead_or_absent_is_refused(clone, upstream):
    upstream.publish(-300, variants=("cu118",))
    assert "cu118 (until" in clone.refuses("checkout", "--cuda")
    assert "It has: cpu" in clone.refuses("checkout", "--rocm")


def test_the_variant_is_remembered(variants, upstream):
    variants.run("checkout", "--cuda", "12.6")
    upstream.publish(20, variants=("cpu", "cu126", "cu130"))
    variants.run("pull")
    assert variants.sees() == ("source 20", "cu126 20")
    variants.run("pull", "--cpu")
    assert variants.sees() == ("source 20", "cpu 20")


def test_versions_sort_as_numbers_and_releases_are_ignored(world, clone, upstream):
    upstream.base = "2.9.0"
    upstream.publish(1)
    world.release("torch", "3.0.0+cpu", nightly="cpu")
    assert selected(clone)[0] == version(18)


def test_an_older_build_is_not_taken_silently(clone, upstream):
    upstream.publish(19, tags=(OTHER_PYTHON,))
    chosen, said = selected(clone)
    assert chosen == version(18)
    assert f"the newest build, {version(19)}, has no wheel for this Python" in said


def test_no_wheel_for_this_python_lists_those_there_are(world, upstream):
    upstream.publish(18, tags=(OTHER_PYTHON, "cp38-cp38-manylinux_2_28_x86_64", "cp314-cp314t-win_amd64"))
    said = world.clone(upstream).refuses("checkout")
    assert "manylinux_2_28_x86_64: cp38, cp39\n  win_amd64: cp314t" in said
    assert not world.cdn.requests


@pytest.mark.parametrize("link", ["/whl/nightly/cpu/{}", "../{}", "../{}?v=1&amp;w=2"])
def test_relative_links_and_a_literal_plus(world, clone, link):
    world.index.files["/whl/nightly/cpu/torch/"] = page([link.format(f"torch-{version(18)}-{TAG}.whl")])
    assert selected(clone)[0] == version(18)


def test_pins(tree, upstream):
    upstream.publish(20)
    for flags in (("--date", day(18)), ("--date", f"{day(18):%Y%m%d}"), ("--wheel-version", version(18, ""))):
        assert selected(tree, *flags)[0] == version(18)
    assert f"The nearest: {day(18)}, {day(20)}." in tree.refuses("checkout", "--date", day(19))
    assert f"It has: {version(20)}, {version(18)}." in tree.refuses("sync", "--wheel-version", "2.1")
    assert "not a date" in tree.refuses("pull", "--date", "2026-13-01", code=2)
    assert "not allowed with" in tree.refuses("pull", "--date", day(18), "--wheel", "x.whl", code=2)


def test_a_wheel_by_path_or_url(world, clone, upstream):
    wheel = upstream.publish(19)
    sha256, url = hashlib.sha256(wheel.read_bytes()).hexdigest(), f"{world.cdn.url}/whl/nightly/cpu/{wheel.name}"
    assert f"its sha256 is {sha256}" in clone.refuses("checkout", "--wheel", f"{url}#sha256={'0' * 64}")
    assert "is not a sha256" in clone.refuses("checkout", "--wheel", f"{url}#sha256=abc")
    assert "there is no file" in clone.refuses("checkout", "--wheel", wheel.name)
    assert "not named like a wheel of torch" in clone.refuses("checkout", "--wheel", world.release("dep", "2.0"))
    assert "is a cpu build, not cuda" in clone.refuses("checkout", "--wheel", wheel, "--cuda")
    clone.run("checkout", "--wheel", f"{url}#sha256={sha256}")
    assert (clone.sees(), clone.status()["sha256"]) == (("source 19", "cpu 19"), sha256)
    assert not world.index.asked("/torch/")


def test_a_local_wheel_that_was_rebuilt_under_its_name_is_read_again(clone, upstream):
    clone.run("checkout", "--wheel", upstream.publish(19))
    clone.run("checkout", "--wheel", upstream.publish(19, {}, native="rebuilt"))
    assert clone.sees() == ("source 19", "rebuilt")


def test_a_release_wheel_names_its_source_commit_itself(world, clone, upstream):
    commit = upstream.commit({"torch/feature.py": "VALUE = 'released'\n"})
    files = {
        "torch/version.py": f'__version__ = "2.14.0+cu130"\r\ngit_version = "{commit}"\r\n',
        "torch/lib/libtorch.so": "release",
    }
    world.release("torch", "2.14.0", files, tag=TAG)
    clone.run("checkout", "--index-url", world.env["PIP_INDEX_URL"])
    assert (clone.head, clone.sees(), clone.status()["variant"]) == (commit, ("released", "release"), "cu130")


def test_amds_index_is_sorted_by_date_and_remembered(world, clone, upstream):
    def publish(local):
        full, commit = f"2.10.0+{local}", upstream.commit({})
        files = {
            "torch/version.py": f"__version__ = '{full}'\ngit_version = '{commit}'\n",
            "torch/lib/libtorch.so": local,
        }
        wheel = world.release("torch", full, files, tag=TAG)
        world.index.files[f"/amd/{wheel.name}"] = wheel
        world.list_on(world.index, "/amd/torch/", f"../{wheel.name}")

    publish("rocm7.14.0a20260617")
    publish("rocm7.9.0a20260101")
    clone.run("checkout", "--index-url", f"{world.index.url}/amd")
    assert clone.sees()[1] == "rocm7.14.0a20260617"
    publish("rocm10.0.0a20260820")
    assert "this build is rocm10.0, where the last one was rocm7.14" in clone.run("pull").stderr
    assert clone.sees()[1] == "rocm10.0.0a20260820"
    assert [row["date"] for row in json.loads(clone.run("list", "--json").stdout)] == [
        "2026-08-20",
        "2026-06-17",
        "2026-01-01",
    ]


@pytest.mark.fast
def test_list_marks_what_is_cached_and_in_place(world, tree, upstream):
    upstream.publish(19)
    tree.run("pull")
    wheel = upstream.publish(20)
    assert [line.split(None, 2)[1:] for line in tree.run("list").stdout.splitlines()] == [
        [version(20)],
        [version(19), "in place, cached"],
        [version(18), "cached"],
    ]
    url = f"{world.cdn.url}/whl/nightly/cpu/{wheel.name.replace('+', '%2B')}"
    newest = {
        "version": version(20),
        "date": str(day(20)),
        "variant": "cpu",
        "url": url,
        "cached": False,
        "in_place": False,
    }
    assert json.loads(tree.run("list", "--json").stdout)[0] == newest


def test_a_wheel_without_a_commit_is_refused(clone, upstream):
    upstream.publish(19, generated={"torch/version.py": "git_version = __import__('os').mkdir('ran')\n"})
    assert "names no commit" in clone.refuses("checkout")
    assert not (clone / "ran").exists()


def test_the_wheel_fits_the_venv_and_not_the_running_python(world, clone, upstream, other_python):
    executable, tag = other_python
    upstream.publish(19, tags=(tag,), native="the other one")
    clone.run("checkout", "--python", executable)
    upstream.publish(20, tags=(tag,), native="the other one again")
    clone.run("pull")
    assert clone.sees() == ("source 20", "the other one again")
    said = clone.refuses("pull", "--python", shutil.which("python", path=world.env["PATH"]))
    assert "but --python is Python" in said
    clone.run("pull", "--fresh", "-y")
    assert clone.sees() == ("source 20", "the other one again")


def test_a_page_of_several_variants_keeps_to_the_last_one(world, clone, upstream):
    for variant in ("cu126", "cu130"):
        world.list_release(upstream.publish(19, {}, variants=(variant,)), "/flat")
    clone.run("checkout", "--index-url", f"{world.pypi.url}/flat", "--cuda", "12.6")
    clone.run("pull")
    assert clone.status()["variant"] == "cu126"


def test_offline_a_release_that_another_clone_cached_is_not_taken(world, tree, upstream):
    files = {"torch/version.py": f"__version__ = '3.0'\ngit_version = '{upstream.head}'", "torch/lib/libtorch.so": ""}
    world.clone(upstream, "other").run("checkout", "--wheel", world.release("torch", "3.0+cpu", files, tag=TAG))
    assert selected(tree, "--offline")[0] == version(18)


def test_a_pinned_version_narrows_a_bare_cuda(variants):
    assert selected(variants, "--cuda", "--wheel-version", version(19, "cu126"))[0] == version(19, "cu126")


def test_the_variant_outlives_clean(variants):
    variants.run("checkout", "--xpu")
    variants.run("clean")
    assert selected(variants)[0] == version(19, "xpu")


def test_list_takes_another_python_than_the_venvs(tree, upstream, other_python):
    upstream.publish(19, tags=(other_python[1],))
    assert [row["version"] for row in json.loads(tree.run("list", "--json", "--python", other_python[0]).stdout)] == [
        version(19)
    ]


def test_the_newest_nightly_is_the_one_built_last(clone, upstream):
    upstream.base = "2.14.0"
    upstream.publish(19)
    assert selected(clone)[0] == version(19, base="2.14.0")
