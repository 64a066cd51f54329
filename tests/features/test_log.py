"""The log of a run, and what it keeps secret."""

import hashlib
import re

import pytest

from standins.world import TOOL, version, write


def logs(folder):
    return sorted(folder.glob("log/2*"))


@pytest.mark.posix
def test_the_log_lets_someone_reproduce_the_run(world, clone):
    clone.run("checkout", "-q", "-b", "my-fix")
    (folder,) = logs(clone / "nightly")
    assert re.fullmatch(r"\d{4}-\d\d-\d\d_\d\dh\d\dm\d\ds_[0-9a-f-]{36}", folder.name)
    assert sorted(path.name for path in folder.iterdir()) == ["argv", "nightly.log"]
    assert (folder / "argv").read_text() == "nightly.py checkout --no-dev-tools -q -b my-fix\n"
    text = (folder / "nightly.log").read_text()
    assert hashlib.sha256(TOOL.read_bytes()).hexdigest() in text.partition("\n")[0]
    for part in (
        "OS: ",
        "Python: 3.",
        "git version",
        "GPU, as the kernel has it: ",
        version(18),
        "Placing took",
        "$ git checkout",
        "+ dep==1.0",
    ):
        assert part in text
    assert re.search(r"\| uv \d+\.\d+", text)


@pytest.mark.posix
def test_the_driver_is_asked_only_when_an_import_fails(world, clone, upstream):
    world.fake_program("nvidia-smi", f"touch {world.root}/asked; echo '580.65.06, 9.0'")
    clone.run("checkout")
    assert not (world.root / "asked").exists()
    upstream.publish(19, native="unloadable")
    log = clone.refuses("pull").rpartition("log: ")[2].strip()
    assert "driver 580.65.06, compute capability 9.0" in (clone / log).read_text()


@pytest.mark.fast
def test_a_failure_prints_the_logs_path_and_leaks_no_secret(world, clone):
    world.index.fail("", status=401)
    mirror = world.mirror.replace("//", "//me:hunter2@") + "?token=t0ps3cret"
    done = clone.run(
        "checkout", "-v", "--mirror", mirror, env={"NIGHTLY_REMOTE": "https://gh0token@127.0.0.1:1/x"}, code=1
    )
    (folder,) = logs(clone / "nightly")
    assert f"log: {folder / 'nightly.log'}" in done.stderr
    assert "answered 401" in (folder / "exception").read_text()
    for text in (done.stderr, *(path.read_text() for path in folder.iterdir())):
        assert "****" in text
        assert not re.search("hunter2|t0ps3cret|gh0token", text)


@pytest.mark.posix
def test_a_childs_output_is_redacted(world, clone):
    world.fake_program(
        "uv", "echo 'GET https://me:hunter2@host/x?sig=s1gn3d'; echo 'Authorization: Bearer b3arer' >&2; exit 1"
    )
    said = clone.refuses("checkout")
    for text in (said, *(path.read_text() for path in logs(clone / "nightly")[0].iterdir())):
        assert not re.search("hunter2|s1gn3d|b3arer", text)
    assert "https://****@host/x?sig=****" in said


@pytest.mark.fast
def test_rotation_keeps_the_newest_thousand_and_all_else(clone):
    old = [f"2020-01-01_00h{n // 60:02}m{n % 60:02}s_{n:08x}-0000-0000-0000-000000000000" for n in range(1003)]
    write(clone / "nightly/log", {f"{name}/argv": "" for name in [*old, "1999-keep-me"]})
    clone.run("checkout")
    assert [folder.name for folder in logs(clone / "nightly")[:-1]] == old[4:]
    assert (clone / "nightly/log/1999-keep-me/argv").exists()


def test_without_a_checkout_the_log_is_in_the_cache(world, clone):
    clone.run("cache", "prune", cwd=world.root)
    clone.run("status")
    assert len(logs(world.cache)) == 1
    assert not (clone / "nightly").exists()


def test_the_header_shows_only_our_variables_and_no_password_that_looks_like_a_port(world, tree):
    mirror = world.mirror.replace("://", "://u:12/abc@")
    tree.run("sync", "--offline", "--mirror", mirror, env={"NIGHTLY_MIRROR": mirror, "NIGHTLY_UPLOAD": "hunter2"})
    text = "".join(path.read_text() for path in logs(tree / "nightly")[-1].iterdir())
    assert "NIGHTLY_MIRROR=http://****@127.0.0.1" in text
    assert not re.search("12/abc|hunter2", text)


@pytest.mark.posix
def test_a_secret_that_we_were_given_is_hidden_wherever_it_turns_up(world, clone):
    write(world.root, {"home/.netrc": "machine example.invalid login me password fr0m-netrc\n"})
    world.fake_program("uv", "echo 'rejected: fr0m/url fr0m-variable fr0m-netrc.'; exit 1")
    index = world.env["PIP_INDEX_URL"].replace("://", "://me:fr0m%2Furl@")
    said = clone.refuses("checkout", env={"PIP_INDEX_URL": index, "HF_TOKEN": "fr0m-variable"})
    assert "rejected: **** **** ****." in said
    assert "fr0m" not in "".join(path.read_text() for path in logs(clone / "nightly")[0].iterdir())


@pytest.mark.posix
def test_a_token_in_a_user_name_or_a_query_is_hidden_too(world, clone):
    in_name, in_query = "ghp_" + "a1" * 18, "fr0m-query"
    world.fake_program("uv", f"echo rejected: {in_name} {in_query}; exit 1")
    index = world.env["PIP_INDEX_URL"].replace("://", f"://{in_name}:x-oauth-basic@")
    said = clone.refuses("checkout", env={"PIP_INDEX_URL": index, "NIGHTLY_MIRROR": f"{world.mirror}?token={in_query}"})
    assert "rejected: **** ****" in said
