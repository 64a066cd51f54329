"""--auto, through fake driver files and programs."""

import re

import pytest

from nightly import Hardware, Log, detect_hardware
from standins.world import write

pytestmark = pytest.mark.linux


@pytest.fixture
def machine(world, clone, upstream):
    upstream.publish(19, variants=("cpu", "cu126", "cu130", "rocm7.14", "xpu"))
    world.fake_program("nvidia-smi", "exit 9")
    world.fake_program("rocm_agent_enumerator", "echo gfx000")
    return clone


@pytest.mark.parametrize(
    ("smi", "amd", "variant", "reason"),
    [
        ("580.65.06, 9.0", "", "cu130", "driver 580.65.06, compute capability 9.0"),
        ("570.133.07, 8.6", "", "cu126", "cu130 needs driver 580"),
        ("580.65.06, 7.0", "", "cu126", "cu130 does not support compute capability 7.0"),
        ("580.65.06, 9.0\n580.65.06, 6.1", "", "cu126", "capability 6.1"),
        ("570.133.07, 12.0", "", "cpu", "cu126 does not support compute capability 12.0"),
        ("470.57.02, 3.7", "gfx942", "rocm7.14", "needs driver 525.60.13"),
        ("", "gfx000\ngfx1100", "rocm7.14", "AMD gfx1100"),
    ],
)
def test_auto_picks_and_says_why(world, machine, smi, amd, variant, reason):
    world.fake_program("nvidia-smi", f"echo '{smi}'")
    world.fake_program("rocm_agent_enumerator", f"echo '{amd}'")
    done = machine.run("checkout", "--auto", "--dry-run")
    assert re.search(r"\+(\S+)", done.stdout)[1] == variant
    assert reason in done.stderr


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
        (card("0000:00:02.0") | card("0000:03:00.0"), Hardware(intel=("0000:03:00.0",))),
    ],
)
def test_driver_files(tmp_path, monkeypatch, files, found):
    monkeypatch.setenv("PATH", str(tmp_path))
    write(tmp_path, files)
    assert detect_hardware(Log(), tmp_path)._replace(is_arm=False) == found
