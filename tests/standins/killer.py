"""Run nightly.py, and signal it just before its Nth change to the tree or its venv.

Usage: killer.py SIGNAL N ARGUMENT... The program is not altered:
an audit hook counts its renames, links, deletions and child processes.
With FULL in place of a signal, no file can grow from then on, as on a full disk.
"""

import os
import resource
import signal
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

import nightly

fault, left = sys.argv[1], int(sys.argv[2])
root = os.getcwd()


def is_change(event, arguments):
    if event == "subprocess.Popen":
        if "GIT_INDEX_FILE" in (arguments[3] or {}) or "list" in arguments[1]:  # which change nothing
            return False
        return not {
            "checkout",
            "merge",
            "rebase",
            "reset",
            "update-ref",
            "update-index",
            "read-tree",
            "store",
            "drop",
            "worktree",
            "install",
            "venv",
            "-c",
        }.isdisjoint(arguments[1][1:4])
    paths = [str(argument) for argument in arguments[:2]]
    if event == "os.link" and ".nightly-undo" in paths[1]:  # one of a snapshot's many files stands for all
        return paths[1].endswith("pyvenv.cfg")
    if event == "os.rename" and paths[0].endswith(".new"):  # and so does one of the copies out of uv's cache
        return paths[1].endswith("/METADATA")
    watched = event in ("os.rename", "os.link", "os.symlink", "shutil.rmtree")
    return watched and any(path.startswith(root) and "/nightly/log" not in path for path in paths)


def hook(event, arguments):
    global left
    if is_change(event, arguments):
        left -= 1
        if left == 0 and fault == "FULL":
            resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
        elif left == 0:
            os.kill(os.getpid(), getattr(signal, fault))


sys.addaudithook(hook)
sys.exit(nightly.main(sys.argv[3:]))
