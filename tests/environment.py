"""The environment that the tests, the demo and the benchmark run in: `.venv`, made on first use."""

import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
HOME = ROOT / ".venv"
PYTHON = HOME / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
REQUIREMENTS = ROOT / "tests/requirements.txt"


def enter():
    """Run this script again inside the environment, unless that is where it is running."""
    if Path(sys.prefix).resolve() == HOME.resolve():
        return
    stamp = HOME / "requirements.txt"
    if not PYTHON.exists() or not stamp.exists() or stamp.read_bytes() != REQUIREMENTS.read_bytes():
        print(f"Making {HOME}", file=sys.stderr)
        venv.create(HOME, clear=True, with_pip=True, symlinks=os.name != "nt")
        subprocess.check_call(
            [PYTHON, "-m", "pip", "install", "-qq", "--disable-pip-version-check", "-r", REQUIREMENTS]
        )
        stamp.write_bytes(REQUIREMENTS.read_bytes())
    sys.exit(subprocess.call([PYTHON, *sys.argv]))
