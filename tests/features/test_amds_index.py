"""AMD's index: device wheels, several lines of torch, and manifests."""

import json

import pytest

from standins.amd import AmdIndex
from standins.world import day, package_files, write

pytestmark = pytest.mark.linux
both_installers = pytest.mark.parametrize("installer", ["pip", "uv"])


@pytest.fixture
def amd(world, upstream):
    return AmdIndex(world, upstream)


@pytest.fixture
def two_lines(amd, upstream):
    upstream.git("branch", "release/2.13")
    for number in (17, 18):
        amd.publish(number)
        amd.publish(number, "2.13.0", "release/2.13")
    return amd


def kernels(tree, name="torch"):
    return {path.name.partition(":")[0]: path.read_text() for path in tree.path.glob(f"{name}/.kpack/*")}


@both_installers
def test_the_kernels_land_in_the_tree_and_follow_the_build(world, amd, upstream, installer):
    clone = world.clone(upstream)
    first = amd.publish(18)
    clone.run("checkout", "--index-url", amd.url, "--with", "torch[device-gfx942]", "--installer", installer)
    assert (kernels(clone), clone.installed()["rocm-sdk-device-gfx942"]) == ({"gfx942": first}, "10.1.0")
    second = amd.publish(19)
    assert "warning" not in clone.run("pull", "--installer", installer).stderr
    assert (kernels(clone), (clone.site / "torch").exists()) == ({"gfx942": second}, False)
    assert clone.run("pull").stdout.startswith("Already up to date.")
    assert "No broken requirements" in clone.program("pip", "check").stdout
    clone.run("rollback", "--offline")
    assert kernels(clone) == {"gfx942": first}
    clone.run("sync", "--with", "torch[device-gfx1151]", "--installer", installer)
    assert (list(kernels(clone)), [name for name in clone.installed() if "gfx942" in name]) == (["gfx1151"], [])
    clone.run("status", "--check")


def test_without_a_device_wheel_it_warns_and_auto_adds_it(world, amd, upstream):
    clone = world.clone(upstream)
    version = amd.publish(18)
    assert "has no GPU kernels of its own" in clone.run("checkout", "--index-url", amd.url).stderr
    world.fake_program("rocm_agent_enumerator", "echo gfx1151")
    assert "warning" not in clone.run("sync", "--auto").stderr
    assert (kernels(clone), clone.status()["extras"]) == ({"gfx1151": version}, ["torch[device-gfx1151]"])


def test_two_cards(world, amd, upstream):
    clone = world.clone(upstream)
    amd.publish(18)
    clone.run("checkout", "--index-url", amd.url, "--with", "torch[device-gfx942]", "--with", "torch[device-gfx1151]")
    assert sorted(kernels(clone)) == ["gfx1151", "gfx942"]


@pytest.mark.parametrize("flag", ["--auto", "--rocm"])
def test_a_build_of_an_earlier_rocm_is_found(world, amd, upstream, flag):
    amd.publish(17, rocm="7.14.0")
    clone = world.clone(upstream)
    amd.publish(19)
    world.fake_program("rocm_agent_enumerator", "echo gfx942")
    clone.run("sync", "--index-url", amd.url, flag)
    assert clone.sees() == ("main 17", "2.15.0a0 17")


def test_a_delisted_build_stays_with_its_kernels(world, amd, upstream):
    clone = world.clone(upstream)
    amd.publish(18, rocm="7.14.0")
    clone.run("checkout", "--index-url", amd.url, "--with", "torch[device-gfx942]")
    amd.publish(19)
    world.unlist(f"{day(18):%Y%m%d}")
    assert clone.run("sync").stdout.startswith("Already up to date.")


def publish_vision(amd, torch, files):
    version = torch.replace("2.15.0a0", "0.30.0a0")
    amd.add_split("torchvision", version, files, [f"torch=={torch}"], [f"amd-torch-device-{{card}}=={torch}"])
    return version


@both_installers
def test_torchvisions_kernels_beside_a_pytorch_tree(world, amd, upstream, installer):
    clone = world.clone(upstream)
    version = publish_vision(amd, amd.publish(18), {"torchvision/__init__.py": ""})
    extras = ("--with", "torch[device-gfx942]", "--with", "torchvision[device-gfx942]")
    clone.run("checkout", "--index-url", amd.url, *extras, "--installer", installer)
    assert [path.read_text() for path in clone.site.glob("torchvision/.kpack/*")] == [version]
    assert not (clone.site / "torch").exists()
    clone.run("status", "--check")


def test_a_torchvision_checkout_gets_its_own_kernels_and_torchs(world, amd):
    vision = world.project("torchvision")
    torch = amd.publish(18)
    files = {
        "torchvision/version.py": f"__version__ = ''\ngit_version = '{vision.head}'",
        "torchvision/lib/libtorchvision.so": "",
    }
    version = publish_vision(amd, torch, package_files("torchvision") | files)
    clone = world.clone(vision)
    clone.run("sync", "--index-url", amd.url, "--with", "torchvision[device-gfx942]")
    assert kernels(clone, "torchvision") == {"gfx942": version}
    assert [path.read_text() for path in clone.site.glob("torch/.kpack/*")] == [torch]


def test_a_release_of_torchvision_gets_the_release_of_torch(world, two_lines):
    vision = world.project("torchvision")
    files = {
        "torchvision/version.py": f"__version__ = ''\ngit_version = '{vision.head}'",
        "torchvision/lib/libtorchvision.so": "",
    }
    local = f"+rocm10.1.0a{day(18):%Y%m%d}"
    two_lines.add_split("torchvision", f"0.28.0{local}", files, ["torch>=2.13"])
    clone = world.clone(vision)
    clone.run("sync", "--index-url", two_lines.url)
    assert clone.installed()["torch"] == f"2.13.0{local}"


@pytest.mark.parametrize(("branch", "line"), [("main", "2.15.0a0"), ("release/2.13", "2.13.0")])
def test_sync_pull_and_date_keep_to_the_branchs_line(world, two_lines, upstream, branch, line):
    clone = world.clone(upstream, "clone", f"--branch={branch}")
    assert "newest build" not in clone.run("sync", "--index-url", two_lines.url).stderr
    assert clone.sees() == (f"{branch} 18", f"{line} 18")
    two_lines.publish(19, line, branch)
    two_lines.publish(20, *({("2.15.0a0", "main"), ("2.13.0", "release/2.13")} - {(line, branch)}).pop())
    assert "newest build" not in clone.run("pull").stderr
    assert clone.sees() == (f"{branch} 19", f"{line} 19")
    clone.run("sync", "--date", day(17))
    assert clone.sees()[1] == f"{line} 17"


def test_main_goes_on_to_the_next_line(world, two_lines, upstream):
    clone = world.clone(upstream)
    clone.run("sync", "--index-url", two_lines.url)
    two_lines.publish(19, "2.16.0a0")
    clone.run("pull")
    assert clone.sees() == ("main 19", "2.16.0a0 19")


def test_a_release_is_not_merged_into_main(world, amd, upstream):
    upstream.git("branch", "release/2.13")
    upstream.commit({"version.txt": "2.16.0a0\n"})
    amd.publish(19, "2.13.0", "release/2.13")
    assert "would bring a release branch into it" in world.clone(upstream).refuses("pull", "--index-url", amd.url)


def test_main_is_not_merged_into_a_release_that_has_just_been_cut(world, amd, upstream):
    upstream.git("branch", "release/2.15")
    upstream.git("switch", "release/2.15")
    upstream.commit({"version.txt": "2.15.0\n"})
    amd.publish(18, "2.15.0a0")
    clone = world.clone(upstream, "clone", "--branch=release/2.15")
    assert "would bring another branch into it" in clone.refuses("pull", "--index-url", amd.url)
    amd.publish(17, "2.15.0", "release/2.15")
    clone.run("pull", "--index-url", amd.url)
    assert clone.sees() == ("release/2.15 17", "2.15.0 17")


def test_main_stays_main_after_its_line_has_become_a_release(world, amd, upstream):
    """The clone's origin/main is from before the cut, and its release branch from after it."""
    clone = world.clone(upstream)
    amd.publish(17)
    clone.run("checkout", "-b", "work", "--index-url", amd.url)
    upstream.git("branch", "release/2.15")
    for number in (18, 19):
        amd.publish(number, "2.15.0", "release/2.15")
        amd.publish(number, "2.16.0a0")
    clone.git("fetch", "--refmap=", "origin", "release/2.15:refs/remotes/origin/release/2.15")
    clone.run("pull")
    assert clone.sees() == ("main 19", "2.16.0a0 19")


def test_sync_downloads_only_the_build_that_it_takes(world, amd, upstream):
    versions = [amd.publish(number, size=5_000_000) for number in range(12, 20)]
    clone = world.clone(upstream)
    clone.git("switch", "--detach", amd.commits[versions[2]])
    clone.run("sync", "--index-url", amd.url)
    assert clone.sees() == ("main 14", "2.15.0a0 14")
    assert len([request for request in world.index.asked(r"\.whl") if "Range" not in request.headers]) == 1


@pytest.mark.parametrize("command", ["checkout", "sync"])
def test_a_manifest_pins_the_build(world, two_lines, upstream, command):
    version = f"2.13.0+rocm10.1.0a{day(17):%Y%m%d}"
    pinned = {"repo": "https://github.com/pytorch/pytorch", "commit": two_lines.commits[version], "version": version}
    clone = world.clone(upstream, "clone", "--branch=release/2.13")
    flags = ("--manifest", world.root / "manifest.json", "--index-url", two_lines.url)

    def save(**changes):
        text = json.dumps({"schema_version": 1, "pytorch": pinned | changes}, indent=2)
        write(world.root, {"manifest.json": "\ufeff" + text.replace("\n", "\r\n")})

    assert "cannot read the manifest" in clone.refuses(command, *flags)
    save(version=None)
    assert "is not a manifest" in clone.refuses(command, *flags)
    save(commit="1" * 40)
    assert f"the manifest pins {'1' * 40}" in clone.refuses(command, *flags)
    save()
    assert "Add --index-url" in clone.refuses(command, *flags[:2], code=2)
    clone.run(command, *flags)
    assert clone.sees() == (f"release/2.13 {17 if command == 'checkout' else 18}", "2.13.0 17")


def test_auto_refuses_a_build_without_kernels_for_the_card(world, amd, upstream):
    clone = world.clone(upstream)
    amd.publish(18)
    world.fake_program("rocm_agent_enumerator", "echo gfx90c")
    assert "no kernels for gfx90c" in clone.refuses("checkout", "--index-url", amd.url, "--auto")


def add_unpinned_vision(amd, line, files):
    amd.add("torchvision", f"{line}+rocm10.1.0a{day(18):%Y%m%d}", files, ["torch"])


@pytest.mark.parametrize(("branch", "line"), [("release/2.13", "0.28.0"), ("main", "0.30.0a0")])
def test_a_torchvision_that_pins_no_torch_is_of_torchs_own_line(world, two_lines, upstream, branch, line):
    clone = world.clone(upstream, "clone", "--branch", branch)
    command = ("sync", "--index-url", two_lines.url, "--with", "torchvision")
    add_unpinned_vision(two_lines, "0.29.0", {"torchvision/__init__.py": ""})
    assert "has no torchvision built for torch" in clone.refuses(*command)
    for other in ("0.27.0", "0.28.0", "0.30.0a0", "0.31.0a0"):
        add_unpinned_vision(two_lines, other, {"torchvision/__init__.py": ""})
    clone.run(*command)
    assert clone.installed()["torchvision"].startswith(f"{line}+")


def test_a_torchvision_checkout_that_pins_no_torch_gets_its_own_line(world, two_lines, upstream):
    upstream.git("branch", "release/2.12")
    two_lines.publish(18, "2.12.0", "release/2.12")
    vision = world.project("torchvision")
    files = {
        "torchvision/version.py": f"__version__ = ''\ngit_version = '{vision.head}'",
        "torchvision/lib/libtorchvision.so": "",
    }
    add_unpinned_vision(two_lines, "0.28.0", package_files("torchvision") | files)
    clone = world.clone(vision, "vision")
    clone.run("sync", "--index-url", two_lines.url)
    assert clone.installed()["torch"].startswith("2.13.0+")
