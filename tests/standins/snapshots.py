"""Saving a world and putting it back, which is many times quicker than building it."""

import copy
import itertools
import os
import shutil
import subprocess
import sys
from pathlib import Path

from standins.world import signalled


def copy_folder(source, target):
    """Copy as `cp -a` does: with times, symlinks, and the hard links between its files."""
    if sys.platform == "linux":  # where cp does so, in half the time
        subprocess.run(["cp", "-aT", source, target], check=True)
        return
    copies = {}

    def copy_or_link(original, path):
        inode = os.lstat(original).st_ino
        if inode in copies:
            os.link(copies[inode], path)
        else:
            copies[inode] = shutil.copy2(original, path)

    shutil.copytree(source, target, symlinks=True, copy_function=copy_or_link)


class Snapshot:
    """A world's files, what its servers offer, and some repositories in it.

    Venvs and receipts hold absolute paths and URLs, so it can only go back into the same world.
    """

    def __init__(self, world, folder, **repos):
        self.world = world
        self.folder = Path(folder, "files")
        copy_folder(world.root, self.folder)
        self.state = self._copy({"world": vars(world), "files": self._files(), "repos": repos})
        self.requests = [list(server.requests) for server in world.servers]

    def _files(self):
        return [server.files for server in self.world.servers]

    def _copy(self, state):
        shared = [self.world, *self.world.servers, self.world.forks]
        return copy.deepcopy(state, memo={id(value): value for value in shared})

    def restore(self, trash):
        """Put the world back, and return the repositories by name. Its present files go to the trash folder."""
        state = self._copy(self.state)
        vars(self.world).update(state["world"])
        for server, files, requests in zip(self.world.servers, state["files"], self.requests, strict=True):
            server.reset(files)
            server.requests += requests
        self.world.root.rename(Path(trash, "world"))
        copy_folder(self.folder, self.world.root)
        return state["repos"]


def every_step(tree, name, *arguments, start=1, stride=1):
    """Signal the command before each of its steps in turn, each time from the same start."""
    original = tree.world.root / "original"
    copy_folder(tree.path, original)
    for step in itertools.count(start, stride):
        code = tree.run(*arguments, code=None, **signalled(name, step)).returncode
        if code == 0:
            assert step > 5
            return
        yield code
        shutil.rmtree(tree.path)
        copy_folder(original, tree.path)
