"""--auto, through fake driver files and programs."""

import re

import pytest

from nightly import Hardware, Variant
from standins.world import write

pytestmark = pytest.mark.linux


@pytest.fixture
def machine(world, clone, upstream):
    upstream.publish(19, variants=("cpu", "cu126", "cu130", "rocm7.14", "xpu"))
    world.fake_program("nvidia-smi", "exit 9")
    world.fake_program("rocm_agent_enumerator", "echo gfx000")
    return clone


def test_auto_asks_both_vendors_programs_and_says_why(world, machine):
    world.fake_program("nvidia-smi", "echo '470.57.02, 3.7'")
    world.fake_program("rocm_agent_enumerator", "echo gfx942")
    done = machine.run("checkout", "--auto", "--dry-run")
    assert re.search(r"\+(\S+)", done.stdout)[1] == "rocm7.14"
    assert "needs driver 525.60.13" in done.stderr
    assert "using the rocm7.14 build" in done.stderr


def test_an_explicit_cuda_that_the_driver_cannot_run(world, machine):
    world.fake_program("nvidia-smi", "echo '550.54.14, 8.0'")
    assert "warning: cu130 needs driver 580 or newer" in machine.run("checkout", "--cuda", "--dry-run").stderr
    assert "warning" not in machine.run("checkout", "--cuda", "12.6", "--dry-run").stderr


def amd_node(number, target):
    return {f"sys/class/kfd/kfd/topology/nodes/{number}/properties": f"simd_count 4\ngfx_target_version {target}\n"}


def card(address, vendor="0x8086", kind="0x030000"):
    return {f"sys/bus/pci/devices/{address}/vendor": f"{vendor}\n", f"sys/bus/pci/devices/{address}/class": f"{kind}\n"}


@pytest.mark.parametrize(
    ("files", "found"),
    [
        ({"sys/module/nvidia/version": "550.54.14\n"}, Hardware(driver="550.54.14")),
        (
            {"proc/driver/nvidia/version": "NVRM version: NVIDIA UNIX x86_64 Kernel Module  580.65.06\nGCC 13.2.0"},
            Hardware(driver="580.65.06"),
        ),
        (
            card("0000:00:02.0") | card("0000:05:00.0", kind="0x020000") | card("0000:06:00.0", vendor="0x1a03"),
            Hardware(),
        ),
        (amd_node(0, 0) | amd_node(1, 110501) | amd_node(2, 90010), Hardware(amd=("gfx1151", "gfx90a"))),
        (card("0000:03:00.0") | {"sys/bus/pci/devices/0000:03:00.0/device": "0x4905\n"}, Hardware()),
        (card("0000:00:02.0") | card("0000:03:00.0"), Hardware(intel=("0000:03:00.0",))),
    ],
)
def test_driver_files(tmp_path, monkeypatch, files, found):
    monkeypatch.setenv("PATH", str(tmp_path))
    write(tmp_path, files)
    assert Hardware.detect(tmp_path)._replace(is_arm=False) == found


def test_wsl_keeps_nvidia_smi_off_the_path(tmp_path, monkeypatch):
    write(tmp_path, {"wsl/nvidia-smi": "#!/bin/sh\necho '591.86, 8.9'\n"})
    (tmp_path / "wsl/nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr("nightly._WSL_PROGRAMS", str(tmp_path / "wsl"))
    assert Hardware.detect(tmp_path)[:2] == ("591.86", ("8.9",))


@pytest.mark.parametrize(("name", "is_served"), [("cu126", False), ("cu130", False), ("cu132", True)])
def test_jetson_orin(name, is_served):
    orin = Hardware("595.10", ("8.7",), is_arm=True)
    assert (orin.objection_to(Variant.parse(name)) is None) == is_served


@pytest.mark.parametrize("local", ["gitdf21fc2d.devrocm10.3.0.dev0", "devrocm10.3.0.dev0.ff57", "rocm10.3.0a20261220"])
def test_therocks_development_builds_are_for_rocm(local):
    assert str(Variant.of_version(f"2.16.0a0+{local}")) == "rocm10.3"
