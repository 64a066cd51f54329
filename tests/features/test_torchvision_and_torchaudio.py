"""torchvision and torchaudio: in their own checkouts, and beside a PyTorch tree."""

import sys

import pytest

from standins.wheels import pack
from standins.world import day, version


@pytest.mark.parametrize("name", ["torchvision", "torchaudio"])
def test_a_checkout_gets_the_torch_of_its_day_and_variant(world, upstream, name):
    world.release("pillow", "1.0")
    project, variants = world.project(name), ("cpu",) if sys.platform == "darwin" else ("cpu", "cu130")
    clone = world.clone(project)
    for number in (18, 19):
        upstream.publish(number, variants=variants)
    project.publish_on_torch(18, variants=variants, generated={f"{name}.libs/libpng.so": ""})
    clone.run("checkout", "-b", "work")
    assert (clone.sees(name), clone.sees()) == (("source 18", "cpu 18"),) * 2
    assert (clone / f"{project.source}{name}.libs/libpng.so").exists()
    assert (clone.git("status", "--porcelain"), clone.status()["project"]) == ("", name)
    project.publish_on_torch(19, variants=variants)
    clone.run("pull")
    assert clone.sees() == ("source 19", "cpu 19")
    clone.run("rollback", "--offline")
    assert clone.sees() == ("source 18", "cpu 18")
    if "cu130" in variants:
        clone.run("sync", "--cuda")
        assert (clone.sees(name), clone.sees()) == (("source 18", "cu130 18"),) * 2


@pytest.mark.parametrize("installer", ["pip", "uv"])
def test_with_torchvision_is_kept_in_step(clone, upstream, vision, installer):
    vision.publish_on_torch(18)
    clone.run("checkout", "--with", "torchvision", "--installer", installer)
    assert clone.python("import torch; print(torch.__file__)") == str(clone / "torch/__init__.py")
    assert (clone.sees("torchvision"), clone.installed()["pillow"]) == (("source 18", "cpu 18"), "1.0")
    upstream.publish(19)
    assert f"there is no torchvision for {day(19)} yet" in clone.run("pull").stderr
    assert "--without torchvision" in clone.refuses("pull", "--date", day(19))
    vision.publish_on_torch(19)
    clone.run("pull", "--installer", installer)
    assert clone.sees("torchvision") == clone.sees() == ("source 19", "cpu 19")
    clone.run("rollback", "--offline")
    assert clone.sees("torchvision") == clone.sees() == ("source 18", "cpu 18")
    assert "follows the build" in clone.refuses("pull", "--with", "torchvision==0.1")
    assert "changes nothing" in clone.run("sync", "--without", "torchvison").stderr
    clone.run("pull", "--without", "torchvision")
    assert "torchvision" not in clone.installed()


@pytest.mark.parametrize("installer", ["pip", "uv"])
def test_a_companion_that_pins_yesterdays_torch(world, clone, upstream, vision, installer):
    for number in (19, 20):
        upstream.publish(number)
        vision.publish(number, requires=(f"torch=={version(number - 1, '')}",))
    clone.run("checkout", "--with", "torchvision", "--installer", installer)
    assert (clone.sees()[1], clone.sees("torchvision")[1]) == ("cpu 19", "cpu 20")
    beside = world.clone(vision, "vision")
    beside.run("checkout", "-p", clone / "venv")
    assert beside.status()["date"] == str(day(20))


@pytest.mark.parametrize("installer", ["pip", "uv"])
def test_any_extra_with_nightlies_follows_the_build_unless_it_has_a_version(world, clone, upstream, installer):
    def publish_torchao(number):
        requires = ["torch>=2", "more; extra == 'dev'"]
        world.release("torchao", version(number, base="0.20.0"), requires=requires, nightly="cpu", extras=["dev"])

    world.release("torchao", "0.19.0")
    world.release("more", "1.0")
    for number in (10, 17, 21):
        publish_torchao(number)
    clone.run("checkout", "--with", "torchao[dev]", "--installer", installer)
    assert (clone.installed()["torchao"], clone.installed()["more"]) == (version(17, base="0.20.0"), "1.0")
    upstream.publish(20)
    clone.run("pull", "--installer", installer)
    assert clone.installed()["torchao"] == version(21, base="0.20.0")
    world.unlist("torchao")
    assert clone.run("sync").stdout.startswith("Already up to date.")
    upstream.publish(22, variants=("cpu", "xpu"))
    if sys.platform != "darwin":
        assert "has no torchao built for" in clone.refuses("pull", "--xpu")
    clone.run("pull", "--with", "torchao==0.19.0", "--installer", installer)
    assert clone.installed()["torchao"] == "0.19.0"


def test_a_release_of_torch_never_stands_in_under_a_checkout(world, upstream, vision):
    world.release("torch", "9.0")
    clone = world.clone(vision)
    vision.publish(18, requires=("torch>=2",))
    assert "has no nightly that meets torch>=2" in clone.refuses("checkout")
    for number in (12, 17, 20):
        upstream.publish(number)
    clone.run("checkout")
    assert clone.installed()["torch"] == version(17)


@pytest.mark.parametrize("other", ["torchaudio", "torchao"])
def test_a_checkout_and_its_companion_agree_on_one_torch(world, upstream, vision, other):
    for number in (18, 19, 20):
        upstream.publish(number)
        required = {"torchaudio": f"torch=={version(number, '')}", "torchao": "torch>=2"}[other]
        world.release(other, version(number), requires=[required], nightly="cpu")
    vision.publish(20, requires=(f"torch=={version(19, '')}",))
    clone = world.clone(vision)
    clone.run("checkout", "--with", other)
    assert [clone.installed()[name] for name in ("torch", other)] == [version(19)] * 2


@pytest.mark.linux
@pytest.mark.parametrize("installed_by", ["us", "the user"])
def test_under_a_checkout_the_old_torchs_libraries_go_with_it_unless_they_are_the_users(
    world, upstream, vision, installed_by
):
    libraries = [world.release(f"nvrtc-cu{major}", "1") for major in (12, 13)]
    old_torch = upstream.publish(19, variants=("cu126",), requires=("nvrtc-cu12==1",))
    upstream.publish(19, changes={}, variants=("cu130",), requires=("nvrtc-cu13==1",))
    vision.publish_on_torch(19, variants=("cu126", "cu130"))
    timm = world.release("timm", "1", requires=["torch"])
    clone = world.clone(vision)
    if installed_by == "us":
        clone.run("checkout", "--cuda", "12.6", "--with", "timm")
    else:
        clone.install("--no-deps", old_torch, libraries[0], timm)
    clone.run("checkout", "--cuda", "13.0")
    expected = {"nvrtc-cu13"} if installed_by == "us" else {"nvrtc-cu12", "nvrtc-cu13"}
    assert {name for name in clone.installed() if "nvrtc" in name} == expected
    assert ("pip uninstall nvrtc-cu12" in str(clone.status()["warnings"])) == (installed_by != "us")


def test_an_old_release_finds_its_torchvision(world, clone):
    built = {"torch/version.py": f"__version__ = ''\ngit_version = '{clone.head}'", "torch/lib/libtorch.so": ""}
    world.release("torch", "2.7.0", built)
    for minor in range(7, 14):
        world.release("torchvision", f"0.{minor + 15}.0", requires=[f"torch==2.{minor}.0"])
    clone.run("sync", "--index-url", world.env["PIP_INDEX_URL"], "--wheel-version", "2.7.0", "--with", "torchvision")
    assert clone.installed()["torchvision"] == "0.22.0"


@pytest.mark.parametrize("installer", ["pip", "uv"])
@pytest.mark.parametrize("required", ["triton", "triton-rocm"])
def test_under_a_checkout_the_users_editable_triton_stays(world, upstream, vision, installer, required):
    clone = world.clone(vision)
    clone.install_editable("triton", "9.0")
    world.release(required, "3.8.0+git1a2b3c4d", {"triton/__init__.py": ""}, nightly="cpu")
    upstream.publish(19, requires=("dep", f"{required}==3.8.0+git1a2b3c4d"))
    vision.publish_on_torch(19)
    assert "your editable install of that is kept" in clone.run("checkout", "--installer", installer).stderr
    assert clone.python("import dep, torch, triton; print(triton.VERSION)") == "mine"
    assert clone.run("pull").stdout.startswith("Already up to date.")


def test_an_extra_that_would_replace_an_editable_is_refused(world, tree):
    tree.install_editable("triton", "9.0")
    world.release("triton", "1.0")
    world.release("kernels", "1.0", requires=["triton==1.0"])
    assert "would replace your editable triton" in tree.refuses("sync", "--with", "kernels")


def test_a_rollback_under_a_checkout_returns_to_the_torch_that_the_companion_pins(world, upstream, vision):
    clone = world.clone(vision)
    for torch_day, vision_day in ((17, 18), (19, 19)):
        upstream.publish(torch_day)
        world.release("torchaudio", version(torch_day), requires=[f"torch=={version(torch_day, '')}"], nightly="cpu")
        vision.publish(vision_day, requires=("torch>=2",))
        clone.run("pull", "--with", "torchaudio")
    clone.run("rollback")
    assert [clone.installed()[name] for name in ("torch", "torchaudio")] == [version(17)] * 2


@pytest.mark.parametrize(("name", "flags"), [("torch", ()), ("torchaudio", ("--with", "torchaudio"))])
def test_a_package_that_was_compiled_here_is_saved_before_a_wheel_replaces_it(world, upstream, vision, name, flags):
    upstream.publish(18)
    vision.publish_on_torch(18)
    world.release("torchaudio", version(18), nightly="cpu")
    clone = world.clone(vision)
    files = {f"{name}/__init__.py": "", f"{name}/lib/libmine.so": "an hour's work"}
    clone.install("--no-deps", pack(world.root / "built", name, "2.15.0a0+git1234567", files))
    origin = '{"url": "file:///home/user/source", "dir_info": {}}'  # as `pip install .` leaves it
    next(clone.site.glob(f"{name}-*/direct_url.json")).write_text(origin)
    clone.run("checkout", *flags)
    assert clone.installed()[name] == version(18)
    assert [path.read_text() for path in (clone / "nightly/saved").rglob("libmine.so")] == ["an hour's work"]


def test_a_checkout_goes_back_a_day_for_its_companion(world, upstream, vision):
    for number in (18, 19):
        upstream.publish(number)
        vision.publish_on_torch(number)
    world.release("torchaudio", version(18), requires=[f"torch=={version(18, '')}"], nightly="cpu")
    clone = world.clone(vision)
    assert "there is no torchaudio" in clone.run("checkout", "--with", "torchaudio").stderr
    assert (clone.sees("torchvision")[1], clone.sees()[1]) == ("cpu 18", "cpu 18")


def test_sync_goes_back_a_day_for_a_companion(clone, upstream, vision):
    vision.publish_on_torch(18)
    clone.run("checkout", "-b", "work", "--with", "torchvision")
    upstream.publish(19)
    clone.git("pull", "--rebase", "origin", "main")
    assert "there is no torchvision" in clone.run("sync").stderr
    assert clone.sees() == ("source 19", "cpu 18")


@pytest.mark.parametrize("installer", ["pip", "uv"])
def test_a_companion_that_an_extra_needs_is_the_nightly_and_follows_the_build(world, tree, upstream, vision, installer):
    world.release("torchvision", "0.29.1", requires=["torch"])
    world.release("timm", "1", requires=["torch", "torchvision"])
    world.release("models", "1", requires=["timm"])
    assert "torchvision" in tree.refuses("sync", "--with", "models", "--installer", installer)
    vision.publish_on_torch(18)
    tree.run("sync", "--with", "models", "--installer", installer)
    assert (tree.sees("torchvision")[1], tree.run("sync").stdout[:7]) == ("cpu 18", "Already")
    upstream.publish(19)
    vision.publish_on_torch(19)
    tree.run("pull", "--installer", installer)
    assert (tree.sees("torchvision")[1], tree.status()["extras"]) == ("cpu 19", ["models"])


def test_an_extra_that_needs_no_companion_gets_none(world, tree, vision):
    world.release("scipy", "1")
    vision.publish_on_torch(18)
    tree.run("sync", "--with", "scipy")
    assert "torchvision" not in tree.installed()
