"""Programs of other versions than this machine's. They come from conda-forge, if micromamba is on PATH."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

STORE = Path(sys.prefix, "programs")


def installed(name, arguments, finish):
    """A conda environment, which `finish` has adapted. It is kept for the next run."""
    import fcntl

    prefix = STORE / name
    STORE.mkdir(exist_ok=True)
    with (STORE / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (prefix / "finished").exists():
            if not shutil.which("micromamba"):
                pytest.skip(f"needs micromamba, to get {name}")
            shutil.rmtree(prefix, ignore_errors=True)
            create = ["micromamba", "create", "--quiet", "--yes", "--channel=conda-forge", "--prefix", prefix]
            subprocess.run([*create, *arguments], env=os.environ | {"CONDA_OVERRIDE_WIN": "10"}, check=True)
            finish(prefix)
            (prefix / "finished").touch()
    return prefix


def folder_with(program, version):
    """A folder that holds that version of a program, and nothing else."""

    def link_alone(prefix):
        (prefix / "alone").mkdir()
        (prefix / "alone" / program).symlink_to(prefix / "bin" / program)

    return installed(f"{program}-{version}", [f"{program}={version}"], link_alone) / "alone"


def windows_python(version):
    def fit_to_wine(prefix):
        shutil.rmtree(prefix / "lib", ignore_errors=True)  # it would hide `Lib`
        (prefix / "DLLs/_wmi.pyd").unlink(missing_ok=True)  # Wine 8 lacks what this calls

    return installed(f"windows-{version}", ["--platform=win-64", f"python={version}"], fit_to_wine) / "python.exe"
