"""Faults of the network, credentials, proxies and certificates."""

import base64
import hashlib
import random
import shutil
import time
from contextlib import closing

import pytest

from standins.server import Server, page
from standins.world import contents, version, write

WHEEL = r"\.whl$"


def big(seed):
    """A member that makes a wheel large enough to be unpacked while it arrives."""
    return {"torch/lib/libbig.so": random.Random(seed).randbytes(6_000_000)}


def offsets(server):
    """Where each open-ended request for a wheel started."""
    ranges = [request.headers.get("Range", "bytes=0-") for request in server.asked(WHEEL)]
    return [int(text[6:-1]) for text in ranges if text.endswith("-")]


@pytest.mark.parametrize("fault", [{"status": 500}, {"status": 503}, {"reset": True}, {"cut": 30}])
def test_passing_faults_are_retried(world, clone, fault):
    world.index.fail("/torch/", times=2, **fault)
    world.cdn.fail(WHEEL, times=2, **fault)
    assert clone.run("checkout").stderr.count("Retrying") == 4
    assert clone.sees() == ("source 18", "cpu 18")


def test_retry_after_is_honoured(world, clone):
    world.cdn.fail(WHEEL, times=1, status=429, headers={"Retry-After": 2})
    assert "Retrying in 2.0 s" in clone.run("checkout", "--dry-run").stderr
    world.index.fail("/torch/", status=429, headers={"Retry-After": 3600})
    assert "try again in 3600 s" in clone.refuses("checkout")


@pytest.mark.parametrize(
    ("status", "tries", "advice"), [(404, 1, "not there"), (401, 1, "not allowed"), (500, 5, "again later")]
)
def test_a_lasting_fault_names_the_url_and_the_status(world, tree, upstream, status, tries, advice):
    upstream.publish(19)
    world.cdn.requests.clear()
    world.cdn.fail(WHEEL, status=status)
    world.index.fail(WHEEL, status=404)
    said = tree.refuses("pull")
    assert f"{world.cdn.asked(WHEEL)[0].target} answered {status}" in said
    assert advice in said
    assert len(world.cdn.requests) == tries
    assert tree.sees() == ("source 18", "cpu 18")


def test_a_forbidden_index_is_not_taken_for_a_missing_variant(world, clone):
    world.index.fail("", status=403)
    said = clone.refuses("checkout")
    assert "not allowed" in said
    assert "no such variant" not in said


def test_a_silent_server_times_out(world, clone):
    world.cdn.fail(WHEEL, times=1, stall=100)
    assert "timed out" in clone.run("checkout", env={"NIGHTLY_TIMEOUT": "1"}).stderr
    assert offsets(world.cdn) == [0, 100]


@pytest.mark.parametrize("ranges", [True, False])
def test_a_big_wheel_arrives_whole_through_cuts(world, clone, upstream, ranges):
    wheel = upstream.publish(19, generated=big(1))
    world.cdn.ranges = ranges
    world.cdn.fail(WHEEL, times=3, cut=1_000_000)
    clone.run("checkout")
    assert (clone / "torch/lib/libbig.so").read_bytes() == big(1)["torch/lib/libbig.so"]
    assert clone.status()["sha256"] == hashlib.sha256(wheel.read_bytes()).hexdigest()


@pytest.mark.parametrize("server", ["plain", "ignores If-Range", "has no validators"])
@pytest.mark.parametrize("replaced", [False, True])
def test_a_later_run_resumes_only_the_same_file(world, clone, upstream, server, replaced):
    world.cdn.honours_if_range, world.cdn.validators = server != "ignores If-Range", server != "has no validators"
    upstream.publish(19, native="first")
    world.cdn.fail(WHEEL, times=1, cut=900)
    world.cdn.fail(WHEEL, times=1, status=404)
    clone.refuses("checkout")
    if replaced:
        upstream.publish(19, {}, native="other")
    world.cdn.requests.clear()
    said = clone.run("checkout").stderr
    assert clone.sees()[1] == ("other" if replaced else "first")
    assert ("Resuming" in said) == (not replaced and world.cdn.validators)
    assert offsets(world.cdn)[0] == (900 if world.cdn.validators else 0)


def test_a_big_wheel_that_is_replaced_midway_is_never_mixed(world, clone, upstream):
    path = f"/whl/nightly/cpu/{upstream.publish(19, generated=big(1)).name}"
    first = world.cdn.files[path].read_bytes()
    second = upstream.publish(19, {}, generated=big(2)).read_bytes()
    world.cdn.files[path] = first

    def replace_once_the_preview_is_read():
        while not (clone / "venv").exists():
            time.sleep(0.05)
        world.cdn.files[path] = second

    world.cdn.fail(WHEEL, times=1, cut=3_000_000, then=replace_once_the_preview_is_read)
    assert "is not a usable wheel" in clone.refuses("checkout")
    clone.run("checkout")
    assert (clone / "torch/lib/libbig.so").read_bytes() == big(2)["torch/lib/libbig.so"]


def test_what_was_read_ahead_must_be_what_arrives(world, clone, upstream):
    """Ranges come from a twin with the same ETag, whose directory differs only in a file's mode."""
    wheel = upstream.publish(19, generated=big(1))
    data = bytearray(wheel.read_bytes())
    data[data.rindex(b"PK\x01\x02") + 40] |= 0o111
    twin = world.root / "twin"
    twin.write_bytes(data)
    shutil.copystat(wheel, twin)
    world.cdn.fail(WHEEL, times=1, content=wheel)
    world.cdn.fail(WHEEL, content=twin)
    assert "changed on the server during the download" in clone.refuses("checkout")
    assert not list(world.cache.rglob("*.whl"))


@pytest.mark.parametrize(
    "generated", [{"torch/lib/libsmall.so": random.Random(1).randbytes(20_000)}, big(1)], ids=["small", "big"]
)
def test_a_corrupt_wheel_is_never_cached(world, clone, upstream, generated):
    wheel = upstream.publish(19, generated=generated)
    good = wheel.read_bytes()
    wheel.write_bytes(good[:9000] + bytes(8) + good[9008:])
    assert "fails the size or CRC check" in clone.refuses("checkout")
    assert not list(world.cache.rglob("*.whl"))
    wheel.write_bytes(b"Service temporarily unavailable")
    assert "not a zip file" in clone.refuses("checkout")
    wheel.write_bytes(good)
    clone.run("checkout")


def test_a_published_hash_is_checked(world, clone, upstream):
    wheel = upstream.publish(19, generated=big(1))
    world.index.files["/whl/nightly/cpu/torch/"] = page([f"../{wheel.name}#sha256={'1' * 64}"])
    assert f"where {'1' * 64} was expected" in clone.refuses("checkout")
    assert not list(world.cache.rglob("*.whl"))


def test_offline_works_from_the_cache(world, tree, upstream):
    second = world.clone(upstream, "second")
    upstream.publish(19)
    world.index.fail("", status=500)
    world.pypi.fail("", status=500)
    world.index.requests.clear()
    second.run("checkout", "--offline")
    assert (second.sees(), world.index.requests) == (("source 18", "cpu 18"), [])
    assert "the cache has no xpu build" in second.refuses("sync", "--offline", "--xpu")
    assert version(18) in second.run("list", "--offline").stdout


@pytest.mark.parametrize("how", ["url", "netrc"])
def test_credentials_go_only_to_their_host_and_are_stored_nowhere(world, clone, upstream, how):
    world.index.login = "me:p@ss/w0rd"
    elsewhere = world.cdn.url.replace("127.0.0.1", "localhost")
    path = f"/whl/nightly/cpu/{upstream.publish(19).name.replace('+', '%2B')}"
    world.index.files["/whl/nightly/cpu/torch/"] = page([path])
    world.index.fail(WHEEL, status=302, headers={"Location": f"{elsewhere}{path}?Signature=s1gn3d"})
    if how == "url":
        world.env["NIGHTLY_MIRROR"] = world.mirror.replace("//", "//me:p%40ss%2Fw0rd@")
    else:
        write(
            world.root,
            {"home/.netrc": "default login all password all\nmachine 127.0.0.1\n  login me\n  password p@ss/w0rd\n"},
        )
    done = clone.run("checkout", "-v", "--mirror", world.env["NIGHTLY_MIRROR"])
    assert [request.headers.get("Authorization") for request in world.cdn.requests] == [None]
    kept = [folder / name for folder in (clone.path, world.cache) for name in contents(folder, skip=("pip", "python"))]
    everything = (done.stdout + done.stderr).encode() + b"".join(
        path.read_bytes() for path in kept if not path.is_symlink()
    )
    for secret in (b"ss%2Fw0rd", b"ss/w0rd", b"s1gn3d", base64.b64encode(world.index.login.encode())):
        assert secret not in everything


@pytest.mark.parametrize(
    "url",
    [
        "ftp://127.0.0.1/x",
        "http://",
        "http://me:pa/ss@127.0.0.1/x",
        "http://[::1",
        "me:pa/ss@127.0.0.1/x",
        "http://me:a pa/ss@127.0.0.1/",
    ],
)
def test_an_unusable_url_is_refused(clone, url):
    said = clone.refuses("checkout", "--mirror", url)
    assert "is not a usable URL" in said
    assert "pa/ss" not in said + "".join(path.read_text() for path in clone.path.glob("nightly/log/*/*"))


@pytest.mark.parametrize("fault", ["refuses", "blocked", "fails"])
def test_when_the_links_host_is_down_the_index_is_asked(world, clone, fault):
    if fault == "refuses":
        path = "/whl/nightly/cpu/torch/"
        world.index.files[path] = world.index.files[path].replace(world.cdn.url, world.dead_url())
    world.cdn.fail("", status=403 if fault == "blocked" else 503)
    said = clone.run("checkout").stderr
    assert f"Trying {world.mirror}/cpu/torch-" in said
    assert ("Retrying" in said) == (fault == "fails")


@pytest.mark.parametrize("host", ["", "http://download-r2.pytorch.org"])
def test_a_mirror_that_copies_the_originals_pages(world, clone, upstream, host):
    """All goes through a proxy on loopback, which shows that the original is not asked."""
    wheel = upstream.publish(19)
    files = {f"/copy/cpu/{wheel.name}": wheel, "/copy/cpu/torch/": page([f"{host}/whl/nightly/cpu/{wheel.name}"])}
    with closing(Server(files)) as proxy:
        clone.run("checkout", "--dry-run", "--mirror", f"{world.index.url}/copy", env={"http_proxy": proxy.url})
    assert proxy.requests[-1].path == f"/copy/cpu/{wheel.name}"
    assert [request.target for request in proxy.requests if "pytorch.org" in request.target] == []
