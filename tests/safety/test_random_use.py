"""Random sequences of commands, faults and the user's own work, from fixed seeds.

NIGHTLY_TEST_SEEDS=40 runs that many in place of the usual few.
"""

import os
import random
import shutil
import subprocess
import sys
from collections import Counter

import pytest

from standins.snapshots import copy_folder
from standins.world import Repo, day, signalled, write

SEEDS = range(int(os.environ.get("NIGHTLY_TEST_SEEDS", 4)))
ROUNDS = 8
HOOKS = ("pre-merge-commit", "post-merge", "post-checkout", "post-rewrite", "reference-transaction")


class Contributor:
    """Does random things, and remembers what must not get lost."""

    def __init__(self, world, tree, upstream, seed):
        self.world, self.tree, self.upstream, self.random = world, tree, upstream, random.Random(seed)
        self.newest, self.serial = 18, 0
        self.files, self.commits, self.edits, self.packages = {}, [], [], []
        self.merging = False
        self.counts = Counter()

    def fresh_name(self):
        self.serial += 1
        return f"mine{self.serial}"

    def git_works(self, *arguments):
        """A killed run may have left git's lock, which the user does not remove."""
        done = subprocess.run(["git", *arguments], cwd=self.tree.path, env=self.world.env, capture_output=True)
        return done.returncode == 0

    def publish(self):
        self.newest += 1
        self.world.release("dep", f"{self.newest}.0")
        broken = "unloadable" if self.random.random() < 0.15 else None
        generated = {f"torch/include/day{self.newest}.h": ""}
        self.upstream.publish(self.newest, native=broken, generated=generated, requires=(f"dep=={self.newest}.0",))

    # What the user does

    def commit(self):
        name = self.fresh_name()
        write(self.tree.path, {f"torch/{name}.py": ""})
        on_a_branch = self.tree.branch and not self.merging  # a rebase drops merge commits
        can_commit = on_a_branch and self.git_works("add", f"torch/{name}.py", "torch/other.py")
        if can_commit and self.git_works("commit", "-m", name, f"torch/{name}.py", "torch/other.py"):
            self.commits.append(name)

    def add_file(self):
        name = self.random.choice(["", "torch/", "torch/lib/"]) + self.fresh_name()
        self.files[name] = name
        write(self.tree.path, {name: name})

    def edit(self):
        """A file of the user's own, one that every build's commit changes, or a placed one."""
        path = self.tree / self.random.choice(["torch/other.py", "torch/feature.py", "torch/version.py"])
        if path.exists():
            self.edits.append(f"# {self.fresh_name()} edited")
            with path.open("a") as file:
                file.write(f"{self.edits[-1]}\n")

    def stash(self):
        self.git_works("stash")

    def merge(self):
        side = self.tree.git("commit-tree", "-p", "HEAD", "-m", self.fresh_name(), "HEAD^{tree}")
        self.git_works("merge", "--no-ff", "--no-commit", side)

    def switch(self):
        branches = self.tree.git("for-each-ref", "--format=%(refname:short)", "refs/heads").split()
        self.git_works("switch", self.random.choice(branches))

    def pip_install(self):
        name = self.fresh_name()
        command = [
            sys.executable,
            "-m",
            "uv",
            "pip",
            "install",
            "-p",
            self.tree / "venv",
            self.world.release(name, "1"),
        ]
        if subprocess.run(command, env=self.world.env, capture_output=True).returncode == 0:
            self.packages.append(name)

    def work_in_a_copy(self):
        before = self.tree.state()
        copy = Repo(self.world, self.world.root / "copy")
        copy_folder(self.tree.path, copy.path)
        copy.run("clean", "--all")
        shutil.rmtree(copy.path)
        assert self.tree.state() == before

    def damage(self):
        (self.tree / "torch/lib/libtorch.so").unlink(missing_ok=True)

    def work(self):
        actions = [self.commit, self.add_file, self.edit, self.edit, self.stash, self.merge, self.switch]
        actions += [self.pip_install, self.work_in_a_copy, self.damage]
        for action in self.random.choices(actions, k=self.random.randint(0, 3)):
            action()
            self.merging = (self.tree / ".git/MERGE_HEAD").exists()

    def tidy_up(self):
        """So that the next command may move git."""
        if self.merging:
            self.tree.git("commit", "--no-edit")
            self.merging = False
        self.stash()

    # What nightly.py does

    def any_command(self):
        pinned = ["--date", day(self.random.randint(18, self.newest))]
        pulls = [["pull"], ["pull"], ["pull", "--rebase"], ["pull", "--rebase"]]
        others = [["sync"], ["rollback"], ["clean"], ["checkout", *pinned], ["checkout", "-b", self.fresh_name()]]
        return self.random.choice(pulls + others)

    def run(self, words, fault=None, last_step=40):
        options = {"start_new_session": True}
        if fault == "hook":
            self.tree.hook_once(self.random.choice(HOOKS), "kill -9 0")
        elif fault == "network":
            self.world.cdn.fail(r"\.whl", times=1, **self.random.choice([{"status": 404}, {"cut": 200}]))
        elif fault:
            options |= signalled(fault, self.random.randint(1, last_step))
        was_recovering = (self.tree / ".git/nightly/journal").exists()
        done = self.tree.run(*words, code=None, **options)
        self.world.cdn.faults.clear()
        if fault in ("hook", "FULL"):  # both kill git
            self.tree.remove_git_locks()
        for hook in HOOKS:
            (self.tree / f".git/hooks/{hook}").unlink(missing_ok=True)
        assert done.returncode in (0, 1, 130, -9), done.stderr
        if (self.tree / ".git/nightly/journal").exists():
            self.counts["stopped recoveries" if was_recovering else "stopped runs"] += 1
        if done.stdout.startswith(("Ready", "Already")):
            self.check_match(words)
        self.check_nothing_lost()
        return done

    def check_match(self, words):
        source, binaries = self.tree.sees()
        # A rollback that moves no git leaves binaries that are older than the source.
        if words == ["rollback"]:
            assert binaries[4:] <= source[7:]
        else:
            assert source[7:] == binaries[4:]
        assert self.tree.status()["problems"] == []
        self.tree.python("import dep")
        self.counts["successes"] += 1

    def check_nothing_lost(self):
        tree = self.tree
        for name, content in self.files.items():
            assert (tree / name).read_text() == content
        copies = [*tree.path.glob("torch/*.py"), *tree.path.glob("nightly/saved/*/torch/*.py")]
        copies += filter(os.path.isfile, tree.path.glob(".nightly-undo/*/*"))  # until the next run puts them back
        texts = "".join(path.read_text(errors="replace") for path in copies)
        texts += tree.git("log", "--branches", "--patch", "-m") + tree.git("stash", "list", "--patch")
        assert [edit for edit in self.edits if edit not in texts] == []
        assert set(self.commits) <= set(tree.git("log", "--branches", "--format=%s").split("\n"))
        assert [name for name in self.packages if not (tree.site / name / "__init__.py").exists()] == []
        assert (tree / ".git/MERGE_HEAD").exists() == self.merging

    def play_round(self):
        if self.random.random() < 0.7:
            self.publish()
        self.tidy_up()
        faults = ["SIGKILL", "SIGKILL", "hook", "hook", "FULL", "SIGTERM", "network", None]
        self.run(self.any_command(), self.random.choice(faults))
        self.work()
        if self.random.random() < 0.6:
            self.run(["sync"], self.random.choice(["SIGKILL", "FULL"]), last_step=10)
            self.work()
        done = self.run(["sync"])
        assert (
            done.stdout.startswith(("Ready", "Already"))
            or "undefined symbol" in done.stderr
            or "older than" in done.stderr
        ), done.stderr
        assert [*self.tree.path.glob(".git/nightly/journal*"), *self.tree.path.glob(".git/*.lock")] == []
        self.counts["rounds"] += 1


@pytest.mark.posix
@pytest.mark.parametrize("seed", SEEDS)
def test_work_survives_and_a_success_means_matching_source_and_binaries(world, tree, upstream, seed):
    tree.lighten()
    user = Contributor(world, tree, upstream, seed)
    for _ in range(ROUNDS):
        user.play_round()
    print(dict(user.counts))
    assert user.counts["successes"]
