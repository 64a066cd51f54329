"""hooks: the binaries follow git, and the user's own hooks go on working."""

import json
import py_compile
import shutil
import subprocess

import pytest

from standins.world import LAUNCHER, TOOL, Repo, contents, version, write

pytestmark = pytest.mark.posix
OLD, NEW = ("source 18", "cpu 18"), ("source 19", "cpu 19")


@pytest.fixture
def hooked(world, tree, upstream):
    """On `work` at day 19, with the branch `old` at day 18, and every server down."""
    tree.git("branch", "old")
    world.release("dep", "2.0")
    upstream.publish(19, requires=("dep==2.0",))
    tree.run("pull")
    tree.run("hooks", "install")
    for server in world.servers:
        server.requests.clear()
    yield tree
    assert [server.requests for server in world.servers] == [[], [], []]


def said_by_hooks(tree, *arguments):
    done = subprocess.run(["git", *arguments], cwd=tree.path, env=tree.world.env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "warning" not in done.stderr
    return [line.partition("nightly.py: ")[2] for line in done.stderr.split("\n") if "nightly.py: " in line]


def test_a_switch_and_back(hooked):
    assert said_by_hooks(hooked, "switch", "old") == [f"now on torch {version(18)}"]
    assert hooked.sees() == OLD
    hooked.git("switch", "work")
    assert (hooked.sees(), hooked.installed()["dep"], hooked.status()["problems"]) == (NEW, "2.0", [])


def test_without_the_installers_cache_the_replaced_requirements_come_back(world, hooked):
    (world.root / "uv").rename(world.root / "gone")
    hooked.git("switch", "--detach", "old")
    hooked.git("switch", "work")
    assert (hooked.sees(), hooked.installed()["dep"]) == (NEW, "2.0")


def test_a_rollback_undoes_the_pull_and_not_what_the_hooks_did_since(hooked, upstream):
    hooked.git("switch", "old")
    assert "you have committed or switched" in hooked.refuses("rollback", "--offline")
    hooked.git("switch", "work")
    hooked.run("rollback", "--offline")
    assert (hooked.branch, hooked.head, hooked.sees()) == ("work", upstream.commits[18], OLD)
    hooked.run("status", "--check")


@pytest.mark.parametrize("own_commit", [False, True])
@pytest.mark.parametrize("command", ["merge", "rebase"])
def test_a_merge_or_a_rebase(hooked, command, own_commit):
    hooked.git("switch", "old")
    if own_commit:
        hooked.commit({"mine.txt": ""})
    assert said_by_hooks(hooked, command, "work") == [f"now on torch {version(19)}"]
    assert hooked.sees() == NEW


@pytest.mark.parametrize("command", ["merge", "rebase"])
def test_it_waits_for_the_end_of_a_conflict(hooked, command):
    hooked.git("switch", "old")
    hooked.commit({"torch/feature.py": "VALUE = 'mine'\n"})
    hooked.git(command, "work", check=False)
    assert (hooked / "torch/lib/libtorch.so").read_text() == "cpu 18"
    write(hooked.path, {"torch/feature.py": "VALUE = 'resolved'\n"})
    hooked.git("add", "-u")
    hooked.git("-c", "core.editor=true", command, "--continue")
    assert hooked.sees() == ("resolved", "cpu 19")


def test_a_step_of_git_bisect(hooked, upstream):
    hooked.git("bisect", "start", "work", upstream.first)
    assert hooked.sees() == OLD
    hooked.git("bisect", "reset")
    assert hooked.sees() == NEW


def test_while_the_build_stays_nothing_is_said_or_written(hooked):
    hooked.git("switch", "-c", "side")
    hooked.commit({"mine.txt": ""})
    state = contents(hooked / ".git/nightly"), sorted(hooked.path.glob("nightly/log/*"))
    assert said_by_hooks(hooked, "switch", "work") == []
    assert (contents(hooked / ".git/nightly"), sorted(hooked.path.glob("nightly/log/*"))) == state


def test_a_newer_build_that_another_clone_has_cached_is_taken(world, tree, upstream):
    tree.run("hooks", "install")
    upstream.publish(19)
    world.clone(upstream, "other").run("checkout")
    assert said_by_hooks(tree, "pull", "origin", "main") == [f"now on torch {version(19)}"]
    assert tree.sees() == NEW


def test_where_a_download_is_needed_one_line_names_the_command(hooked, upstream):
    (line,) = said_by_hooks(hooked, "switch", "main")
    assert line.endswith("run `nightly.py sync`")
    upstream.publish(20, {"torch/csrc/op.cpp": "// Later\n"})
    (line,) = said_by_hooks(hooked, "pull")
    assert line.startswith(
        "others have changed 1 native source since the build (torch/csrc/op.cpp); `nightly.py pull --restack`"
    )


def test_a_branch_on_a_later_main_is_told_from_the_users_own_change(hooked, upstream):
    hooked.git("switch", "-c", "mine")
    write(hooked.path, {"torch/csrc/op.cpp": "// Mine\n"})
    hooked.git("config", "user.email", "me@example.invalid")
    hooked.git("commit", "--all", "-m", "Mine")
    upstream.commit({"torch/csrc/op.cpp": "// Later\n"})
    hooked.git("fetch", "origin", "main:theirs")
    (line,) = said_by_hooks(hooked, "switch", "theirs")
    assert line.startswith("others have changed 1 native source")
    assert said_by_hooks(hooked, "switch", "mine") == []


def test_a_rebase_of_merges_whose_commits_have_all_landed(hooked):
    hooked.git("switch", "old")
    hooked.commit({"torch/feature.py": "VALUE = 'source 19'\n"})
    hooked.git("rebase", "--rebase-merges", "work")
    assert hooked.sees() == NEW


def test_a_live_header_outlasts_gits_own_autostash(clone, upstream):
    source, header = "aten/src/ATen/vec.h", "torch/include/ATen/vec.h"
    upstream.publish(19, {source: "built"}, generated={header: "the wheel's"})
    clone.run("checkout", "-b", "base")
    clone.commit({"base.txt": ""})
    clone.git("switch", "-c", "work", "HEAD^")
    clone.commit({"mine.txt": ""})
    write(clone.path, {source: "edited"})
    clone.run("sync")
    clone.run("hooks", "install")
    clone.git("rebase", "--autostash", "base")
    assert (clone / header).read_text() == "edited"


def test_the_users_hook_can_use_globs_during_a_pull(world, tree, upstream):
    upstream.publish(19)
    tree.hook_once("post-merge", "git diff --name-only ORIG_HEAD HEAD -- '*.py' > ../changed")
    tree.run("pull")
    assert (world.root / "changed").read_text() == "torch/feature.py\n"


def test_after_clean_it_places_nothing(hooked):
    hooked.run("clean")
    assert said_by_hooks(hooked, "switch", "old") == []
    assert not (hooked / "torch/lib").exists()


def test_a_worktree(world, hooked):
    (line,) = said_by_hooks(hooked, "worktree", "add", "--detach", "../second")
    assert line == "this tree has no binaries yet: run `nightly.py sync`"
    second = Repo(world, world.root / "second")
    second.run("sync", "--offline")
    second.git("switch", "old")
    assert (second.sees(), hooked.sees()) == (OLD, NEW)
    assert "no earlier build" in second.refuses("rollback", "--offline")


@pytest.mark.parametrize("setting", [None, "--local", "--global"])
def test_the_users_hooks_go_on_working_and_remove_leaves_them_as_they_were(world, tree, upstream, setting):
    folder = tree / (".githooks" if setting else ".git/hooks")
    if setting:
        tree.git("config", setting, "core.hooksPath", ".githooks")
    write(folder, {"helper.sh": 'echo "$(basename "$0") $3" >> ../calls\n'})

    def add_hook(name):
        write(folder, {name: '#!/bin/sh\n. "$(dirname "$0")/helper.sh"\n'})
        (folder / name).chmod(0o755)

    add_hook("post-checkout")
    upstream.publish(19)
    tree.run("pull")
    before = contents(folder), (tree / ".git/config").read_text()
    for _ in range(2):
        assert "are installed" in tree.run("hooks", "install").stdout
    add_hook("pre-commit")
    tree.git("switch", "--detach", upstream.commits[18])
    tree.commit({})
    assert (tree.sees(), (world.root / "calls").read_text()) == (OLD, "post-checkout 1\npre-commit \n")
    (folder / "pre-commit").unlink()
    tree.run("hooks", "remove")
    assert (contents(folder), (tree / ".git/config").read_text()) == before
    assert "are not installed" in tree.run("hooks").stdout


def test_they_outlive_the_script_and_the_venv_that_installed_them_and_remove_leaves_no_trace(world, hooked):
    hooked.run("hooks", "remove")
    before = contents(hooked / ".git/hooks")
    write(world.root, {"gone/nightly.py": TOOL.read_bytes()})
    subprocess.run([LAUNCHER[0], "-m", "venv", "--without-pip", world.root / "gone/venv"], check=True)
    hooked.run("hooks", "install", launcher=(world.root / "gone/venv/bin/python", world.root / "gone/nightly.py"))
    shutil.rmtree(world.root / "gone")
    hooked.git("switch", "old")
    assert hooked.sees() == OLD
    hooked.run("hooks", "remove")
    assert (contents(hooked / ".git/hooks"), (hooked / ".git/nightly/program").exists()) == (before, False)


def test_hooks_that_cannot_run_are_reported_and_do_not_fail_git(hooked):
    shutil.rmtree(hooked / ".git/nightly/program")
    hooked.git("switch", "old")
    assert "that the hooks run has gone: run `nightly.py hooks install`" in hooked.status()["problems"][0]
    assert "has gone" in json.loads(hooked.run("hooks", "--json").stdout)["problem"]


def test_they_take_the_release_that_last_changed_the_tree(world, hooked):
    later = TOOL.read_text(encoding="utf-8").replace("now on {", "today on {")
    write(world.root, {"nightly.py": later})
    hooked.run("sync", "--offline", launcher=(LAUNCHER[0], world.root / "nightly.py"))
    assert said_by_hooks(hooked, "switch", "old") == [f"today on torch {version(18)}"]


def test_they_work_when_the_tool_is_run_as_bytecode(world, hooked):
    compiled = py_compile.compile(TOOL, world.root / "nightly.pyc")
    hooked.run("sync", "--offline", launcher=(LAUNCHER[0], compiled))
    assert said_by_hooks(hooked, "switch", "old") == [f"now on torch {version(18)}"]
    assert hooked.status()["problems"] == []


def test_a_local_build_is_never_replaced(hooked):
    (hooked / "torch/lib/libtorch.so").unlink()
    write(hooked.path, {"torch/lib/libtorch.so": "an hour's work", "torch/version.py": "__version__ = '2.15.0a0'\n"})
    assert said_by_hooks(hooked, "switch", "old") == []
    assert hooked.sees() == ("source 18", "an hour's work")
    assert hooked.status()["problems"] == [
        "A local build has replaced the binaries: run `nightly.py clean` to take the rest of them away."
    ]


@pytest.mark.parametrize("name", ["pre-commit", "post-checkout"])
def test_a_hook_that_another_tool_has_put_in_our_folder_goes_on_working(world, tree, name):
    tree.hook_once("post-merge", "true")
    tree.run("hooks", "install")
    theirs = tree / tree.git("rev-parse", "--git-path", f"hooks/{name}")
    theirs.write_text("#!/bin/sh\necho called >> ../calls\n")
    tree.run("hooks", "install")
    tree.commit({})
    tree.git("switch", "--create", "other")
    assert (world.root / "calls").read_text() == "called\n"


def test_rollback_after_a_conflict_that_was_resolved_with_git_offers_the_build_before(tree, upstream):
    tree.commit({"torch/other.py": "OTHER = 'mine'\n"})
    upstream.publish(19)
    tree.run("pull", "--rebase")
    tree.run("hooks", "install")
    upstream.publish(20, {"torch/other.py": "OTHER = 'theirs'\n"})
    tree.refuses("pull", "--rebase")
    tree.git("rebase", "-Xtheirs", upstream.commits[20])
    assert f"nightly.py sync --wheel-version {version(19)}" in tree.refuses("rollback")


@pytest.mark.parametrize("action", ["install", "remove"])
def test_an_edit_to_one_of_our_hooks_is_saved(tree, action):
    tree.run("hooks", "install")
    with (tree / ".git/hooks/post-merge").open("a") as hook:
        hook.write("# mine\n")
    assert "post-merge is a hook of ours that you had edited" in tree.run("hooks", action).stderr
    assert [path.read_text()[-7:] for path in tree.path.glob("nightly/saved/*/post-*")] == ["# mine\n"]


def test_a_moved_clone_is_told_to_install_them_again(tree):
    tree.hook_once("post-merge", "true")
    tree.run("hooks", "install")
    tree.path = tree.path.rename(tree.path.with_name("moved"))
    assert "hooks install" in tree.status()["problems"][0]
    tree.run("hooks", "install")
    assert "hook" not in " ".join(tree.status()["problems"]).replace(str(tree.path), "")


@pytest.mark.parametrize(("hook", "arguments"), [("post-merge", "pull"), ("post-checkout", "checkout")])
def test_a_hook_that_calls_us_during_our_own_run(tree, upstream, hook, arguments):
    upstream.publish(19)
    tree.hook_once(hook, f"{LAUNCHER[0]} {TOOL} sync")
    tree.run("hooks", "install")
    tree.run(arguments)
    assert tree.sees() == NEW
