"""Random sequences of commands, branch switches, edits and faults, from fixed seeds."""

import random

import pytest

from standins.world import day, signalled, write


class Contributor:
    def __init__(self, world, tree, upstream, seed):
        self.world, self.tree, self.upstream, self.random = world, tree, upstream, random.Random(seed)
        self.newest, self.serial = 18, 0
        self.files, self.commits, self.edit = {}, [], None
        self.successes = 0

    def fresh_name(self):
        self.serial += 1
        return f"mine{self.serial}"

    def publish(self):
        self.newest += 1
        self.world.release("dep", f"{self.newest}.0")
        broken = "unloadable" if self.random.random() < 0.15 else None
        generated = {f"torch/include/day{self.newest}.h": ""}
        self.upstream.publish(self.newest, native=broken, generated=generated, requires=(f"dep=={self.newest}.0",))

    def commit(self):
        if self.tree.branch and not self.tree.git("ls-files", "--unmerged"):
            name = self.fresh_name()
            write(self.tree.path, {f"torch/{name}.py": ""})
            self.tree.git("add", f"torch/{name}.py", "torch/other.py")
            self.tree.git("commit", "-m", name)
            self.commits.append(name)
            self.edit = None

    def add_file(self):
        name = self.random.choice(["", "torch/", "torch/lib/"]) + self.fresh_name()
        self.files[name] = name
        write(self.tree.path, {name: name})

    def edit_tracked(self):
        self.edit = f"OTHER = '{self.fresh_name()}'\n"
        write(self.tree.path, {"torch/other.py": self.edit})

    def switch(self):
        self.tree.git(
            "switch", self.random.choice(self.tree.git("branch", "--format=%(refname:short)").split("\n")), check=False
        )

    def damage(self):
        (self.tree / "torch/lib/libtorch.so").unlink(missing_ok=True)

    def command(self):
        pinned = ["--date", day(self.random.randint(18, self.newest))]
        choices = [["pull"], ["pull"], ["pull", "--rebase"], ["sync"], ["rollback"], ["clean"], ["checkout", *pinned]]
        words = self.random.choice([*choices, ["checkout", "-b", self.fresh_name()]])
        fault, options = self.random.random(), {}
        if fault < 0.35:
            name = self.random.choice(["SIGKILL", "SIGKILL", "SIGTERM"])
            options = signalled(name, self.random.randint(1, 35))
        elif fault < 0.5:
            self.world.cdn.fail(r"\.whl", times=1, **self.random.choice([{"status": 404}, {"cut": 200}]))
        done = self.tree.run(*words, code=None, **options)
        assert done.returncode in (0, 1, 130, -9), done.stderr
        if done.returncode == 0 and words != ["clean"]:
            self.check_match(words, done)

    def check_match(self, words, done):
        source, binaries = self.tree.sees()
        # After a rollback that moved no git, the binaries may differ from the source, and it must say so or be older.
        if words == ["rollback"]:
            assert binaries[4:] <= source[7:] or "newer than the source" in done.stderr
        else:
            assert source[7:] == binaries[4:]
            assert self.tree.status()["problems"] == []
        self.successes += 1

    def check_nothing_lost(self):
        for name, content in self.files.items():
            assert (self.tree / name).read_text() == content
        if self.edit:
            copies = [self.tree / "torch/other.py", *self.tree.path.glob("nightly/saved/*/torch/other.py")]
            assert self.edit in [path.read_text() for path in copies]
        assert set(self.commits) <= set(self.tree.git("log", "--branches", "--format=%s").split("\n"))


@pytest.mark.posix
@pytest.mark.parametrize("seed", range(4))
def test_work_survives_and_a_success_means_matching_source_and_binaries(world, tree, upstream, seed):
    tree.lighten()
    user = Contributor(world, tree, upstream, seed)
    actions = {
        user.command: 12,
        user.publish: 3,
        user.commit: 3,
        user.add_file: 1,
        user.edit_tracked: 1,
        user.switch: 1,
        user.damage: 1,
    }
    for action in user.random.choices(list(actions), list(actions.values()), k=35):
        action()
        user.check_nothing_lost()
    assert user.successes
