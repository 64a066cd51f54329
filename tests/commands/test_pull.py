"""pull: merging a build's commit, and what it does about conflicts and older builds."""

import json

import pytest

from standins.world import day, version, write


def test_fast_forwards_and_updates_the_binaries(tree, upstream):
    upstream.publish(19)
    tree.run("pull")
    assert (tree.branch, tree.head) == ("work", upstream.commits[19])
    assert tree.sees() == ("source 19", "cpu 19")
    assert tree.installed()["torch"] == version(19)


@pytest.mark.parametrize(("flags", "parents"), [((), 2), (("--rebase",), 1)])
def test_keeps_the_contributors_commits(tree, upstream, flags, parents):
    tree.commit({"torch/other.py": "OTHER = 'mine'\n"}, "Mine")
    tree.git("config", "merge.ff", "only")
    tree.git("config", "branch.work.mergeOptions", "--no-commit")
    upstream.publish(19)
    tree.run("pull", *flags)
    assert len(tree.git("log", "-1", "--format=%p").split()) == parents
    assert tree.git("merge-base", "HEAD", upstream.commits[19]) == upstream.commits[19]
    assert tree.python("import torch.other; print(torch.other.OTHER, torch.VALUE)") == "mine source 19"


@pytest.mark.posix
def test_with_nothing_new_no_installer_starts_and_nothing_is_downloaded(world, tree):
    world.fake_program("uv", "exit 9")
    world.cdn.requests.clear()
    before = tree.state()
    assert json.loads(tree.run("pull", "--json").stdout)["changed"] is False
    assert (tree.state(), world.cdn.requests) == (before, [])


def test_never_downgrades(world, tree, upstream):
    upstream.publish(19)
    tree.run("pull")
    assert "never downgrades" in tree.refuses("pull", "--date", day(18))
    world.unlist(version(19))
    assert f"keeping {version(19)}" in tree.run("pull").stderr
    assert tree.sees() == ("source 19", "cpu 19")


def test_warns_of_native_changes(tree, upstream):
    tree.commit({"torch/csrc/op.cpp": "// mine\n", "CMakeLists.txt": ""})
    upstream.publish(19)
    said = tree.run("pull").stderr
    assert "only a full build would run your changes to CMakeLists.txt" in said
    assert "your changes to torch/csrc/op.cpp are not compiled yet" in said


@pytest.mark.parametrize("flags", [(), ("--rebase",)])
def test_works_without_a_git_identity(world, tree, upstream, flags):
    tree.commit({"mine.txt": ""})
    upstream.publish(19)
    tree.git("config", "--global", "--remove-section", "user")
    tree.git("config", "--global", "user.useConfigOnly", "true")
    tree.run("pull", *flags)
    assert tree.git("log", "-1", "--format=%cn") == "nightly.py"


def test_an_unrelated_history_is_refused(tree, upstream):
    tree.git("checkout", "--orphan", "alone")
    tree.commit({}, "Alone")
    upstream.publish(19)
    assert "shares no history" in tree.refuses("pull")


def test_never_downgrades_on_a_branch_between_the_two_builds(tree, upstream):
    for number in (19, 20):
        upstream.publish(number)
    tree.run("pull")
    tree.git("switch", "-c", "between", upstream.commits[19])
    assert "never downgrades" in tree.refuses("pull", "--date", day(18))
    tree.run("pull", "--date", day(19))
    assert tree.sees() == ("source 19", "cpu 19")


@pytest.mark.parametrize("command", ["pull", "checkout"])
def test_git_bisect_and_git_am_are_refused_by_name(tree, command):
    tree.git("bisect", "start")
    assert "`git bisect` is in progress" in tree.refuses(command)
    tree.git("bisect", "reset")
    tree.git("am", input=tree.git("format-patch", "--stdout", "-1") + "\n", check=False)
    assert "git am --abort" in tree.refuses(command)


@pytest.mark.posix
@pytest.mark.parametrize(("flags", "hook"), [((), "pre-merge-commit"), (("--rebase",), "pre-rebase")])
def test_the_users_hook_can_refuse(tree, upstream, flags, hook):
    tree.commit({"mine.txt": ""})
    upstream.publish(19)
    tree.hook_once(hook, "echo Not on a Friday; exit 1")
    assert "Not on a Friday" in tree.refuses("pull", *flags)


@pytest.mark.posix
def test_a_rebase_leaves_the_traces_that_gits_own_does(world, tree, upstream):
    old = tree.commit({"mine.txt": ""})
    upstream.publish(19)
    tree.hook_once("post-rewrite", "echo $1 $(cat) > ../rewritten")
    tree.run("pull", "--rebase")
    assert (world.root / "rewritten").read_text() == f"rebase {old} {tree.head}\n"
    assert (tree.git("rev-parse", "ORIG_HEAD"), tree.git("rev-parse", "work@{1}")) == (old, old)


@pytest.mark.parametrize("flags", [(), ("--rebase",)])
def test_edits_to_one_file_are_merged_as_its_attributes_say(tree, upstream, flags):
    tree.commit({"torch/.gitattributes": "other.py merge=union\n"})
    tree.commit({"torch/other.py": "MINE = 1\n"})
    upstream.publish(19, {"torch/other.py": "THEIRS = 2\n"})
    tree.run("pull", *flags)
    assert sorted((tree / "torch/other.py").read_text().splitlines()) == ["MINE = 1", "THEIRS = 2"]
    assert tree.git("status", "--porcelain") == ""


@pytest.mark.parametrize("start", ["origin/release/2.15", "v2.15.0"])
def test_a_topic_branch_of_a_release_does_not_get_main_and_one_of_main_does(world, upstream, start):
    cut = upstream.commit({"version.txt": "2.15.0a0\n"})
    upstream.git("switch", "-c", "release/2.15")
    upstream.commit({"backport.txt": ""})
    upstream.git("tag", "-m", "Release", "v2.15.0")
    upstream.git("switch", "main")
    upstream.publish(19)
    clone = world.clone(upstream, "clone", "--no-single-branch")
    clone.git("switch", "--no-track", "-c", "backport", start)
    assert "HEAD is on the release 2.15.0" in clone.refuses("pull")
    clone.git("switch", "-c", "topic", cut)
    clone.run("pull")
    assert clone.head == upstream.commits[19]


def test_placed_files_that_git_sees_again_are_no_native_changes(tree, upstream):
    upstream.publish(19, generated={"torch/csrc/generated.h": "// made"})
    tree.run("pull")
    (tree / ".git/info/exclude").write_text("")
    assert "your changes to" not in tree.run("pull").stderr


@pytest.mark.posix
@pytest.mark.parametrize(
    ("flags", "events"),
    [
        ((), ["pre-merge-commit", "prepare-commit-msg", "commit-msg", "post-merge"]),
        (("--rebase",), ["pre-rebase", "post-checkout", "post-rewrite"]),
    ],
)
def test_hooks_from_the_config_run_once_and_in_the_tree(world, tree, upstream, flags, events):
    world.use_git("2.56")
    tree.commit({"mine.txt": ""})
    write(tree.path, {"torch/feature.py": "VALUE = 'source 19'\n"})
    upstream.publish(19)
    for event in events:
        tree.git("config", f"hook.my-{event}.event", event)
        tree.git("config", f"hook.my-{event}.command", f'echo {event} "$PWD" >> "{world.root}/calls"; true')
    tree.run("pull", "--autostash", *flags)
    assert (world.root / "calls").read_text() == "".join(f"{event} {tree.path}\n" for event in events)


def test_a_rebase_has_the_identity_of_the_worktree(tree, upstream):
    tree.commit({"mine.txt": ""})
    tree.git("config", "--file", ".git/job", "user.email", "job@example.invalid")
    tree.git("config", f"includeIf.gitdir:{tree.path.as_posix()}/.git.path", "job")
    upstream.publish(19)
    tree.run("pull", "--rebase")
    assert tree.git("log", "-1", "--format=%ce") == "job@example.invalid"


def test_a_lower_branch_that_another_worktree_is_on_stays(tree, upstream):
    held = tree.commit({"mine.txt": ""})
    tree.git("worktree", "add", "-b", "held", "../second")
    tree.git("branch", "lower")
    tree.commit({"more.txt": ""})
    tree.git("config", "rebase.updateRefs", "true")
    upstream.publish(19)
    assert "git move lower too" in tree.run("pull", "--rebase", "--dry-run").stdout
    assert "not moving held" in tree.run("pull", "--rebase").stderr
    assert tree.git("rev-parse", "held", "lower").split() == [held, tree.git("rev-parse", "HEAD^")]


def test_a_branch_that_two_worktrees_are_on_is_refused(tree, upstream):
    tree.git("worktree", "add", "--force", "../second", "work")
    upstream.publish(19)
    assert "another worktree is on work too" in tree.refuses("pull")


@pytest.mark.parametrize(
    ("mine", "flags", "words"),
    [
        ({}, [], "Fast-forwarding work to"),
        ({"mine.txt": ""}, [], "Merging"),
        ({"mine.txt": ""}, ["--rebase"], "Rebasing"),
    ],
)
def test_the_move_is_named_in_gits_words(tree, upstream, mine, flags, words):
    if mine:
        tree.commit(mine)
    upstream.publish(19)
    assert words in tree.run("pull", *flags).stderr
    assert "Resetting work to" in tree.run("rollback").stderr


@pytest.mark.posix
def test_a_slow_step_is_announced(tree, upstream, world):
    upstream.publish(19)
    world.fake_program("nvidia-smi", "sleep 2; exit 1")
    assert "Running nvidia-smi" in tree.run("pull", "--auto").stderr
