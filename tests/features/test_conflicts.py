"""A conflict changes nothing, unless --keep-conflicts hands it over to git."""

import pytest

from standins.world import Repo, write

METHODS = pytest.mark.parametrize(("how", "flag"), [("merge", "--no-rebase"), ("rebase", "--rebase")])


@pytest.fixture
def conflicting(world, tree, upstream):
    """The next build changes the line that the user has changed, and has a new requirement."""
    tree.commit({"torch/feature.py": "VALUE = 'mine'\n"})
    world.release("dep", "2.0")
    upstream.publish(19, requires=("dep==2.0",))
    return tree


def go_offline(world):
    for server in world.servers:
        server.fail("", status=500)
    (world.root / "github").rename(world.root / "gone")
    (world.root / "uv").rename(world.root / "gone-too")


@METHODS
@pytest.mark.parametrize("finished_by", ["sync", "hook"])
def test_it_is_kept_resolved_and_finished_without_a_network(world, conflicting, how, flag, finished_by):
    tree = conflicting
    write(tree.path, {"README.md": "Unfinished"})
    if finished_by == "hook":
        tree.run("hooks", "install")
    said = tree.refuses("pull", flag, "--autostash")
    assert f"the {how} would have conflicts in torch/feature.py" in said
    assert "--keep-conflicts" in said
    assert f"git {how} --continue" in tree.run("pull", flag, "--autostash", "--keep-conflicts", code=1).stderr
    go_offline(world)
    write(tree.path, {"torch/feature.py": "VALUE = 'resolved'\n"})
    tree.git("add", "-u")
    tree.git("-c", "core.editor=true", how, "--continue")
    if finished_by == "sync":
        tree.run("sync", "--offline")
    assert (tree.sees(), tree.installed()["dep"]) == (("resolved", "cpu 19"), "2.0")
    assert (tree.git("status", "--porcelain"), tree.status()["problems"]) == ("M README.md", [])


@METHODS
def test_it_is_given_up_as_the_error_says(world, conflicting, how, flag):
    before = conflicting.state()
    said = conflicting.run("pull", flag, "--keep-conflicts", code=1).stderr
    assert f"`git {how} --abort` and `nightly.py rollback`" in said
    go_offline(world)
    conflicting.git(how, "--abort")
    conflicting.run("rollback")
    assert conflicting.state() == before


@pytest.mark.posix
def test_a_git_that_refuses_to_start_changes_nothing(conflicting):
    conflicting.hook_once("pre-rebase", "echo Not on a Friday; exit 1")
    write(conflicting.path, {"README.md": "Unfinished"})
    assert "Not on a Friday" in conflicting.refuses("pull", "--rebase", "--autostash", "--keep-conflicts")


@METHODS
def test_run_and_sync_have_the_new_binaries_meanwhile(conflicting, how, flag):
    conflicting.run("pull", flag, "--keep-conflicts", code=1)
    write(conflicting.path, {"torch/feature.py": "VALUE = 'resolved'\n"})
    assert conflicting.run("run", "--", "python", "-c", "import torch; print(torch.native())").stdout == "cpu 19\n"
    assert conflicting.run("sync").stdout.startswith(("Ready.", "Already"))
    assert conflicting.sees() == ("resolved", "cpu 19")


def saved(tree):
    return {path.name: path.read_text() for path in tree.path.glob("nightly/saved/*/*") if path.is_file()}


@METHODS
@pytest.mark.parametrize("hidden_by", ["--assume-unchanged", "--skip-worktree", "--no-skip-worktree"])
def test_uncommitted_files_are_saved_first(conflicting, how, flag, hidden_by):
    conflicting.git("update-index", hidden_by, "README.md")
    write(conflicting.path, {"README.md": "Unfinished"})
    conflicting.run("pull", flag, "--autostash", "--keep-conflicts", code=1)
    conflicting.git(how, "--abort")
    write(conflicting.path, {"README.md": "Later"})
    assert saved(conflicting) == {"README.md": "Unfinished"}


def test_an_ignored_file_that_a_commit_once_had_is_saved_first(conflicting):
    conflicting.commit({"built.so": "By mistake"})
    conflicting.commit({"built.so": None})
    write(conflicting.path, {"built.so": "An hour"})
    conflicting.run("pull", "--rebase", "--keep-conflicts", code=1)
    assert saved(conflicting) == {"built.so": "An hour"}


def test_a_staged_version_that_git_would_drop_is_refused(conflicting):
    write(conflicting.path, {"README.md": "Staged"})
    conflicting.git("add", "README.md")
    write(conflicting.path, {"README.md": "Not staged"})
    assert "staged version of README.md" in conflicting.refuses("pull", "--autostash", "--keep-conflicts")
    assert conflicting.git("show", ":README.md") == "Staged"


def test_a_conflict_of_the_uncommitted_work_is_kept_in_the_stash(tree, upstream):
    write(tree.path, {"torch/feature.py": "VALUE = 'mine'\n"})
    upstream.publish(19)
    assert "--keep-conflicts" in tree.refuses("pull", "--autostash")
    assert "git has kept them in `git stash`" in tree.run("pull", "--autostash", "--keep-conflicts", code=1).stderr
    assert (tree.head, "mine" in tree.git("stash", "show", "--patch")) == (upstream.commits[19], True)


@pytest.mark.posix
@pytest.mark.parametrize("native", ["cpu 19", "unloadable"])
def test_a_merge_driver_that_lies_in_the_tree(tree, upstream, native):
    tree.commit({".gitattributes": "feature.py merge=mine\n", "driver.sh": 'echo "VALUE = 7" > "$1"'})
    tree.commit({"torch/feature.py": "VALUE = 'mine'\n"})
    tree.git("config", "merge.mine.driver", "sh driver.sh %A")
    before = tree.state()
    upstream.publish(19, native=native)
    assert "--keep-conflicts" in tree.refuses("pull")
    done = tree.run("pull", "--keep-conflicts", code=None)
    if native == "unloadable":
        assert (done.returncode, "run `nightly.py rollback`" in done.stderr) == (1, True)
    else:
        assert (done.stdout.split("\n")[0], tree.sees()) == ("Ready.", ("7", "cpu 19"))
    tree.run("rollback")
    assert tree.state() == before


def test_a_submodule_that_git_fast_forwards(world, tree, upstream):
    library = Repo(world, world.root / "library")
    Repo(world, world.root).git("init", "library")
    first, second, third = (library.commit({"number": number}) for number in "123")
    upstream.git("-c", "protocol.file.allow=always", "submodule", "add", library.path, "library")
    upstream.git("update-index", "--cacheinfo", f"160000,{first},library")
    upstream.publish(19)
    tree.run("pull")
    tree.git("-c", "protocol.file.allow=always", "submodule", "update", "--init")
    for repo, commit in ((tree, second), (upstream, third)):
        repo.git("update-index", "--cacheinfo", f"160000,{commit},library")
        repo.commit({})
    upstream.publish(20)
    tree.run("pull", "--keep-conflicts")
    assert (tree.git("rev-parse", "HEAD:library"), tree.sees()) == (third, ("source 20", "cpu 20"))
