"""The code that only Windows runs, on Windows' Python under Wine."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from standins.programs import windows_python
from standins.world import TOOL

pytestmark = [pytest.mark.linux, pytest.mark.real, pytest.mark.skipif(not shutil.which("wine"), reason="needs Wine")]


def test_the_oldest_and_the_newest_python(tmp_path):
    pythons = [windows_python(version) for version in ("3.10", "3.14")]
    prefix = tmp_path / "wine"
    env = {name: value for name, value in os.environ.items() if name != "SHELL"}
    env |= {"WINEPREFIX": str(prefix), "WINEDEBUG": "-all", "LANG": "C.UTF-8", "PYTHONPATH": f"Z:{TOOL.parent}"}
    quiet = {"env": env, "stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    prefix.mkdir()
    subprocess.run(["wineserver", "--persistent"], **quiet, check=True)  # one that a command starts keeps its pipes
    try:
        subprocess.run(["wine", "winecfg", "-v", "win10"], **quiet, check=True)
        share = prefix / "dosdevices/unc/server/share"
        for python in pythons:
            shutil.rmtree(share, ignore_errors=True)
            share.mkdir(parents=True)
            folder = tmp_path / python.parent.name
            folder.mkdir()
            command = ["wine", python, "-B", Path(__file__).with_name("on_windows.py")]
            done = subprocess.run(command, cwd=folder, env=env, input=b"", capture_output=True, timeout=600)
            assert done.stdout.split() == [b"passed"], done.stderr.decode("cp1252")
    finally:
        subprocess.run(["wineserver", "--kill"], **quiet)  # that of this prefix
        shutil.rmtree(prefix, ignore_errors=True)
