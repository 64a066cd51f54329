"""The real Windows and macOS wheels, through selection, placement and registration.

Their code cannot run here, so the venv's interpreter is a script that answers as theirs would.
"""

import json
import sys
import zipfile

import pytest
from packaging.markers import default_environment

import nightly
from standins.real import RealUpstream, download, members
from standins.world import write

pytestmark = pytest.mark.linux
PYTHON = f"cp3{sys.version_info.minor}"
MARKERS = {
    "win_amd64": {"sys_platform": "win32", "platform_system": "Windows", "os_name": "nt"},
    "macosx_14_0_arm64": {"sys_platform": "darwin", "platform_system": "Darwin"},
}


def pretend(clone, platform):
    """A venv of that platform, with every requirement installed."""
    markers = default_environment() | MARKERS[platform]
    answer = [sys.executable, [f"{PYTHON}-{PYTHON}-{platform}"], markers, "lib", False, None]
    names = ("pip", "dep", "filelock", "typing_extensions", "setuptools", "sympy", "networkx", "jinja2", "fsspec")
    write(
        clone / "venv",
        {"pyvenv.cfg": "", ".gitignore": "*", "bin/python": f"#!/bin/sh\ncat <<'END'\n{json.dumps(answer)}\nEND\n"},
    )
    write(
        clone / "venv/lib/python3/site-packages",
        {f"{name}-99.dist-info/{file}": "\n" for name in names for file in ("METADATA", "RECORD")},
    )
    (clone / "venv/bin/python").chmod(0o755)


@pytest.mark.real
@pytest.mark.parametrize(
    ("platform", "suffixes"), [("win_amd64", {"pyd", "dll", "lib"}), ("macosx_14_0_arm64", {"so", "dylib"})]
)
def test_every_member_of_the_real_wheel_ends_up_in_the_tree(real_world, platform, suffixes):
    upstream = RealUpstream(real_world, download("torch==2.13.0", platform))
    clone = real_world.clone(upstream)
    wheel = upstream.publish(20)
    real_world.release("torch", wheel.name.split("-")[1], nightly="cpu", tag=f"{PYTHON}-{PYTHON}-manylinux_2_28_x86_64")
    pretend(clone, platform)
    clone.run("checkout", "--no-verify")
    with zipfile.ZipFile(wheel) as archive:
        sizes = {
            info.filename: info.file_size
            for info in archive.infolist()
            if not info.is_dir() and ".dist-info/" not in info.filename
        }
    assert {name: (clone / name).stat().st_size for name in sizes} == sizes
    assert suffixes <= {name.rpartition(".")[2] for name in clone.git("ls-files", "--others", "torch").split()}
    assert (clone.git("status", "--porcelain"), clone.status()["commit"]) == ("", upstream.commits[20])


def test_macos_wheels_have_no_local_version_and_no_gpu_variants(world, clone, upstream):
    upstream.publish(19, variants=("",), tags=(f"{PYTHON}-{PYTHON}-macosx_14_0_arm64",))
    pretend(clone, "macosx_14_0_arm64")
    assert "there are no cuda builds for macOS" in clone.refuses("checkout", "--cuda")
    clone.run("checkout", "--no-verify")
    assert ("+" in clone.status()["version"], clone.status()["variant"]) == (False, "cpu")


def test_windows_has_no_rocm(clone):
    pretend(clone, "win_amd64")
    assert "It has: --cpu, --cuda, --xpu" in clone.refuses("checkout", "--rocm")


def test_a_windows_script_is_a_launcher_a_shebang_and_a_zip(tmp_path):
    venv = nightly.Venv(tmp_path / "my venv", nightly.WINDOWS)
    ((path, item),) = nightly._script_files(venv, {"torchrun": "print(42)"}).items()
    write(tmp_path, {"torchrun.exe": item.data})
    assert (path, item.data[:2]) == ("Scripts/torchrun.exe", b"MZ")
    assert f'#!"{tmp_path}/my venv/Scripts/python.exe"\nPK'.encode() in item.data
    assert members(tmp_path / "torchrun.exe", bool) == {"__main__.py": b"print(42)"}
