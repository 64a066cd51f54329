"""Programs of other versions than this machine's. They come from conda-forge, if micromamba is on PATH."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

STORE = Path(sys.prefix, "programs")


def folder_with(program, version):
    """A folder that holds that version of a program, and nothing else. It is kept for the next run."""
    import fcntl

    prefix = STORE / f"{program}-{version}"
    alone = prefix / "alone"
    STORE.mkdir(exist_ok=True)
    with (STORE / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (alone / program).exists():
            if not shutil.which("micromamba"):
                pytest.skip(f"needs micromamba, to get {program} {version}")
            shutil.rmtree(prefix, ignore_errors=True)
            create = ["micromamba", "create", "--quiet", "--yes", "--channel=conda-forge", "--prefix", prefix]
            subprocess.run([*create, f"{program}={version}"], check=True)
            alone.mkdir()
            (alone / program).symlink_to(prefix / "bin" / program)
    return alone
