"""`pull` beside `git pull` in a twin clone, over many states and settings.

In each, a build that does not import changes nothing, a good pull ends as git's does, and `rollback` returns.
"""

import subprocess
from typing import NamedTuple

import pytest

from standins.snapshots import copy_folder
from standins.world import Repo, contents, write

pytestmark = pytest.mark.posix

LINES = "".join(f"line {number}\n" for number in range(30))
FILES = dict.fromkeys(["both.txt", "renamed.txt", "ours.txt", "docs/both.txt", "docs/ours.txt", "folder/gone.txt"])
OWN_COMMIT = "echo mine > mine.txt; git add mine.txt; git commit -m Mine"
STACK = f"""{OWN_COMMIT}; git branch lowest
    echo 2 >> mine.txt; git commit -am Second; git branch lower
    echo 3 >> mine.txt; git commit -am Third"""
OWN_MERGE = f"git switch -c side; {OWN_COMMIT}; git switch work; git merge --no-ff --no-edit side"
SIGNING = """ssh-keygen -q -t ed25519 -N '' -f .git/key
    git config gpg.format ssh; git config user.signingKey "$PWD/.git/key"; git config commit.gpgSign true"""
IDENTITY = "git config -f .git/job user.email job@example.invalid; git config includeIf.onbranch:work.path job"

IGNORING_INODES = ("-c", "core.checkStat=minimal", "-c", "core.trustctime=false")


def hook(name, script):
    return f"printf '#!/bin/sh\\n%s\\n' '{script}' > .git/hooks/{name}; chmod +x .git/hooks/{name}"


class State(NamedTuple):
    script: str
    flags: str = "--autostash"
    git: str = ""  # a version other than this machine's


STATES = {
    "a detached HEAD": State(f"git switch --detach; {OWN_COMMIT}"),
    "a detached HEAD, rebased": State(f"git switch --detach; {OWN_COMMIT}", "--rebase"),
    "pull.rebase": State(f"{OWN_COMMIT}; git config pull.rebase yes", ""),
    "pull.rebase, overruled": State(f"{OWN_COMMIT}; git config pull.rebase true", "--no-rebase"),
    "branch.NAME.rebase": State(f"{OWN_COMMIT}; git config pull.rebase false; git config branch.work.rebase 1", ""),
    "pull.rebase=merges": State(f"{OWN_MERGE}; git config pull.rebase merges", ""),
    "a merge that a rebase flattens": State(OWN_MERGE, "--rebase"),
    "rebase.autoStash": State(f"{OWN_COMMIT}; echo x >> both.txt; git config rebase.autoStash true", "--rebase"),
    "merge.autoStash": State(f"{OWN_COMMIT}; echo x >> both.txt; git config merge.autoStash true", ""),
    "pull.autoStash": State("echo x >> both.txt; git config pull.autoStash true", "", git="2.56"),
    "a stack": State(STACK, "--rebase"),
    "a stack with updateRefs": State(f"{STACK}; git config rebase.updateRefs true", "--rebase", git="2.56"),
    "a commit that has landed": State(f"git cherry-pick origin/main~1; {OWN_COMMIT}", "--rebase"),
    "a commit that has landed with more": State(
        f"git show origin/main:both.txt > both.txt; git commit -am Part; {OWN_COMMIT}", "--rebase"
    ),
    "main merged before, rebased": State(f"{OWN_COMMIT}; git merge --no-edit origin/main~1", "--rebase"),
    "mergeOptions": State(
        "sed -i.old 1s/.*/mine/ both.txt; git commit -am Mine; git config branch.work.mergeOptions -Xours"
    ),
    "a branch's identity, merged": State(f"{OWN_COMMIT}; {IDENTITY}"),
    "a signed merge": State(f"{OWN_COMMIT}; {SIGNING}", git="2.56"),
    "a signed rebase": State(f"{OWN_COMMIT}; {SIGNING}", "--rebase", git="2.56"),
    "a commit-msg hook": State(f"{OWN_COMMIT}; " + hook("commit-msg", 'printf "\\n\\nChange-Id: 1\\n" >> "$1"')),
    "hooks that git ignores": State(
        f"{OWN_COMMIT}; {hook('post-checkout', 'exit 1')}; {hook('post-rewrite', 'exit 1')}\n"
        f"{hook('pre-rebase', 'exit 1')}; chmod -x .git/hooks/pre-rebase",
        "--rebase",
    ),
    "edits here and there": State("echo x >> both.txt; echo y >> ours.txt; git add ours.txt; echo z > untracked.txt"),
    "a staged edit near upstream's": State("sed -i.old 4s/.*/mine/ both.txt; git add both.txt"),
    "the edit that upstream made": State("git show origin/main:both.txt > both.txt"),
    "an edit to a file that upstream renames": State("echo x >> renamed.txt"),
    "a staged rename of a file that upstream edits": State("git mv both.txt moved.txt"),
    "a deletion that upstream makes too": State("rm folder/gone.txt; git rm -q ours.txt"),
    "a change of mode": State("chmod +x both.txt ours.txt"),
    "a symlink in place of a file": State("rm ours.txt; ln -s both.txt ours.txt; echo x >> both.txt"),
    "odd names": State("echo x >> 'ü *\t.txt'; echo y > ./-n; git add ./-n"),
    "the user's own stash": State("echo x >> ours.txt; git stash; echo y >> both.txt"),
    "CRLF": State(
        "git config core.autocrlf true; rm -r *.txt docs folder; git checkout .; printf 'x\\r\\n' >> both.txt"
    ),
    "no file modes": State("git config core.fileMode false; chmod +x both.txt; echo x >> both.txt"),
    "a skip-worktree file": State("git update-index --skip-worktree both.txt"),
    "a split index": State(f"git config core.splitIndex true; {OWN_COMMIT}; echo x >> both.txt"),
    "a sparse checkout": State(f"git sparse-checkout set --cone torch; {OWN_COMMIT}; echo x >> both.txt", git="2.56"),
    "a sparse index": State(
        f"git sparse-checkout set --sparse-index torch; {OWN_COMMIT}; echo x >> both.txt",
        "--rebase --autostash",
        git="2.56",
    ),
    "no reflog": State(f"git config core.logAllRefUpdates false; rm -r .git/logs; {OWN_COMMIT}; echo x >> both.txt"),
    "reftable, merged": State(f"git refs migrate --ref-format=reftable; {OWN_COMMIT}; echo x >> both.txt", git="2.56"),
    "reftable, rebased": State(
        f"git refs migrate --ref-format=reftable; {STACK}; git config rebase.updateRefs true; echo x >> both.txt",
        "--rebase --autostash",
        git="2.56",
    ),
    "the oldest git, merged": State(f"{OWN_COMMIT}; echo x >> both.txt; echo y >> renamed.txt", git="2.31"),
    "the oldest git, rebased": State(f"{STACK}; echo x >> both.txt", "--rebase --autostash", git="2.31"),
}


def shell(repo, script):
    done = subprocess.run(["sh", "-ec", script], cwd=repo.path, env=repo.world.env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def outcome(repo):
    """All that two pulls can be expected to agree on. A merge's subject names where it came from."""
    history = {}
    for ref in ["HEAD", *repo.git("for-each-ref", "--format=%(refname)", "refs/heads").split()]:
        history[ref] = repo.git("log", "--graph", "--topo-order", "--format=%T %an %ce %(trailers)", ref)
    sources = {path: digest for path, digest in contents(repo.path).items() if not path.startswith(("venv", "torch"))}
    return {
        "branch": repo.branch,
        "history": history,
        "signed": "gpgsig" in repo.git("cat-file", "commit", "HEAD"),
        "uncommitted": repo.git("diff", "HEAD"),
        "files": sources,
        "hidden": [line for line in repo.git("ls-files", "-t").split("\n") if line.startswith("S")],
        "stash": repo.git("stash", "list", "--format=%H"),
        "worktrees": repo.git("worktree", "list").count("\n"),
    }


@pytest.fixture
def started(tree, upstream):
    """At day 19. Upstream has since edited, renamed, added and deleted files."""
    tree.lighten()
    upstream.publish(19, {name: name + "\n" + LINES.replace("line", name) for name in [*FILES, "ü *\t.txt"]})
    tree.run("pull", "--no-verify")
    edits = {name: "theirs\n" + (upstream / name).read_text().partition("\n")[2] for name in FILES if "both" in name}
    upstream.commit({"added.txt": "new\n"}, "Landed")
    upstream.git("mv", "renamed.txt", "new name.txt")
    upstream.commit({**edits, "ü *\t.txt": "theirs\n" + (upstream / "ü *\t.txt").read_text(), "folder/gone.txt": None})
    tree.git("fetch", "origin")
    return tree


@pytest.mark.parametrize("name", STATES)
def test_pull_ends_as_gits_does(world, started, upstream, name):
    tree, state = started, STATES[name]
    if state.git:
        world.use_git(state.git)
    shell(tree, state.script)
    twin = Repo(world, world.root / "twin")
    copy_folder(tree.path, twin.path)
    twin.git("config", "--global", "pull.rebase", "false")  # which git wants to be told
    twin.git(*IGNORING_INODES, "pull", "--no-edit", *state.flags.split(), "origin", "main")
    before = tree.state(), outcome(tree)

    upstream.publish(20, {}, native="unloadable")
    assert "undefined symbol" in tree.refuses("pull", *state.flags.split())
    assert (tree.state(), outcome(tree)) == before

    upstream.publish(21, {})
    tree.run("pull", "--no-verify", *state.flags.split())
    assert outcome(tree) == outcome(twin)

    tree.run("rollback", "--no-verify", "--autostash")
    if "upstream ma" not in name:  # an edit that upstream makes too is no longer uncommitted, as in git
        assert (tree.state(), outcome(tree)) == before
    assert tree.head == before[0][0]


@pytest.mark.parametrize("path", ["docs/both.txt", "docs/ours.txt"])
def test_an_edit_outside_a_sparse_checkout_comes_along(world, started, upstream, path):
    world.use_git("2.56")
    text = (started / path).read_text()
    started.git("sparse-checkout", "set", "torch")
    write(started.path, {path: text + "mine\n"})
    upstream.publish(20, {}, native="unloadable")
    started.refuses("pull", "--autostash")
    upstream.publish(21, {})
    started.run("pull", "--autostash")
    assert (started / path).read_text() == (upstream / path).read_text() + "mine\n"
    assert started.git("status", "--porcelain") == f"M {path}"
