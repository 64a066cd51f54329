"""Run nightly.py, and signal it just before its Nth change to the tree or its venv.

Usage: killer.py SIGNAL N ARGUMENT... The program is not altered:
an audit hook counts its renames, links, deletions and child processes.
"""

import os
import signal
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

import nightly

number, left = getattr(signal, sys.argv[1]), int(sys.argv[2])
root = os.getcwd()


def is_change(event, arguments):
    if event == "subprocess.Popen":
        return not {
            "checkout",
            "merge",
            "rebase",
            "reset",
            "update-ref",
            "checkout-index",
            "install",
            "venv",
            "-c",
        }.isdisjoint(arguments[1][1:4])
    paths = [str(argument) for argument in arguments[:2]]
    if event == "os.link" and ".nightly-undo" in paths[1]:  # one of a snapshot's many files stands for all
        return paths[1].endswith("pyvenv.cfg")
    watched = event in ("os.rename", "os.link", "os.symlink", "shutil.rmtree")
    return watched and any(path.startswith(root) and "/nightly/log" not in path for path in paths)


def hook(event, arguments):
    global left
    if is_change(event, arguments):
        left -= 1
        if left == 0:
            os.kill(os.getpid(), number)


sys.addaudithook(hook)
sys.exit(nightly.main(sys.argv[3:]))
