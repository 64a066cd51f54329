"""A rebase keeps the branch's change, or nothing happens."""

import random

import pytest

from standins.world import write

FIX = {"torch/other.py": "OTHER = 'fixed'\n"}


def own_subjects(tree):
    return tree.git("log", "--reverse", "--format=%s", f"{tree.status()['commit']}..").splitlines()


def merge_with_an_edit(tree, upstream):
    tree.commit({"mine.txt": ""}, "Mine")
    upstream.publish(19)
    tree.run("pull")
    write(tree.path, FIX)
    tree.git("commit", "--all", "--amend", "-m", "Merge and fix")


@pytest.mark.parametrize("follow_up", [{"later.txt": ""}, {"torch/other.py": "OTHER = 'improved'\n"}])
def test_a_commit_that_has_landed_is_dropped_with_a_line(tree, upstream, follow_up):
    fix = tree.commit(FIX, "Fix")
    tree.commit({"mine.txt": ""}, "More")
    upstream.commit(FIX, "Fix (#7)")
    upstream.publish(19, follow_up)
    assert f"Dropping {fix[:12]} (Fix), which the new base has already" in tree.run("pull", "--rebase").stderr
    assert own_subjects(tree) == ["More"]


def test_a_later_commit_may_take_back_one_that_has_landed(tree, upstream):
    tree.commit(FIX, "Fix")
    tree.commit({"torch/other.py": "OTHER = 0\n"}, "Clean up")
    upstream.publish(19, FIX)
    tree.run("pull", "--rebase")
    assert own_subjects(tree) == ["Clean up"]


@pytest.mark.fast
def test_a_commit_that_landed_and_was_reverted_stays(tree, upstream):
    tree.commit(FIX, "Fix")
    upstream.commit(FIX, "Fix (#7)")
    upstream.git("revert", "--no-edit", "HEAD")
    upstream.publish(19)
    assert "Dropping" not in tree.run("pull", "--rebase").stderr
    assert own_subjects(tree) == ["Fix"]


def test_it_conflicts_if_those_lines_have_changed_since_and_git_stops_there(tree, upstream):
    tree.commit(FIX, "Fix")
    upstream.commit(FIX, "Fix (#7)")
    upstream.git("revert", "--no-edit", "HEAD")
    upstream.publish(19, {"torch/other.py": "OTHER = 'theirs'\n"})
    assert "conflicts in torch/other.py" in tree.refuses("pull", "--rebase")
    tree.run("pull", "--rebase", "--keep-conflicts", code=1)
    assert "OTHER = 'fixed'" in (tree / "torch/other.py").read_text()


@pytest.mark.parametrize(
    ("theirs", "flags"),
    [
        ({"later.txt": ""}, ["--rebase"]),
        ({"later.txt": ""}, ["--restack"]),
        ({"torch/other.py": "OTHER = 'theirs'\n"}, ["--rebase"]),
        ({"mine.txt": "theirs"}, ["--rebase", "--keep-conflicts"]),
    ],
)
def test_an_edit_in_a_merge_commit_is_not_dropped(tree, upstream, theirs, flags):
    merge_with_an_edit(tree, upstream)
    upstream.publish(20, theirs)
    said = tree.refuses("pull", *flags)
    assert "torch/other.py" in said
    assert f"{tree.head[:12]} (Merge and fix)" in said
    assert "`nightly.py pull --no-rebase`" in said


@pytest.mark.parametrize("more", [{}, {"mine.txt": ""}])
def test_a_revert_of_what_the_build_lacks_is_not_dropped(tree, upstream, more):
    upstream.commit({"torch/other.py": "OTHER = 'broken'\n"})
    tree.git("pull", "origin", "main")
    revert = tree.commit({"torch/other.py": "OTHER = 0\n", **more}, "Revert")
    assert f"lose changes to torch/other.py from {revert[:12]} (Revert)" in tree.refuses("pull", "--restack")
    upstream.publish(19)
    tree.run("pull", "--restack")
    assert (own_subjects(tree), (tree / "torch/other.py").read_text()) == (["Revert"], "OTHER = 0\n")


class History:
    """A branch and upstream that do random things. Each change of the user's is a file of its own."""

    def __init__(self, tree, upstream, seed):
        self.tree, self.upstream, self.random = tree, upstream, random.Random(seed)
        self.day, self.serial = 18, 0
        self.mine, self.unlanded, self.reverted = [], [], []

    def new_file(self, owner):
        self.serial += 1
        return {f"{owner}{self.serial}.txt": f"{owner} {self.serial}\n"}

    def commit(self):
        files = self.new_file("mine")
        self.tree.commit(files)
        self.mine += files
        self.unlanded.append(files)

    def land(self):
        if self.unlanded:
            self.upstream.commit(self.unlanded.pop(0), "Landed")

    def land_and_revert(self):
        if self.unlanded:
            self.upstream.commit(self.unlanded[0], "Landed")
            self.upstream.git("revert", "--no-edit", "HEAD")

    def take_main(self):
        self.upstream.commit(self.new_file("theirs"))
        self.tree.git("pull", "--no-rebase", "--no-edit", "origin", "main")

    def edit_in_a_merge(self):
        self.commit()
        self.take_main()
        files = self.new_file("mine")
        write(self.tree.path, files)
        self.tree.git("add", *files)
        self.tree.git("commit", "--amend", "--no-edit")
        self.mine += files

    def revert_theirs(self):
        self.take_main()
        self.reverted.append(f"theirs{self.serial}.txt")
        self.tree.commit({self.reverted[-1]: None})

    def publish(self):
        self.day += 1
        self.upstream.publish(self.day)

    def play_round(self):
        actions = [self.commit, self.land, self.land_and_revert, self.take_main, self.revert_theirs, self.publish]
        for action in self.random.choices([*actions, self.edit_in_a_merge], [4, 2, 3, 2, 1, 4, 1], k=4):
            action()
        before = self.tree.head
        done = self.tree.run("pull", self.random.choice(["--rebase", "--restack"]), "--no-verify", code=None)
        assert done.returncode == 0 or (done.returncode, self.tree.head) == (1, before), done.stderr
        return done.returncode == 0


@pytest.mark.parametrize("seed", range(4))
def test_random_histories_keep_every_change_of_the_users(tree, upstream, seed):
    history = History(tree, upstream, seed)
    for _ in range(4):
        history.play_round()
        own = tree.git("log", "--no-merges", "--diff-filter=A", "--name-only", "--format=", "origin/main..").split()
        assert [name for name in own if name.startswith("theirs")] == []
    history.publish()
    tree.run("pull", "--no-rebase", "--no-verify")
    assert [name for name in history.mine if not (tree / name).exists()] == []
    assert [name for name in history.reverted if (tree / name).exists()] == []


def test_a_commit_that_the_branch_has_reverted_and_applied_again_survives_its_landing(tree, upstream):
    tree.commit({"mine.txt": "mine\n"}, "Feature")
    tree.git("revert", "--no-edit", "HEAD")
    tree.git("revert", "--no-edit", "HEAD")
    upstream.commit({"other.txt": ""})
    upstream.commit({"mine.txt": "mine\n"}, "Feature, landed")
    upstream.publish(19)
    tree.run("pull", "--rebase")
    assert (tree / "mine.txt").read_text() == "mine\n"
