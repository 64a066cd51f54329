"""What servers and programs send never hangs a run, nor ends it as a bug."""

import gzip
import hashlib
import json

import pytest

from standins.world import version

PAGE = "/whl/nightly/cpu/torch/"


@pytest.mark.parametrize(("host", "part"), [("cdn", "body"), ("cdn", "headers"), ("index", "body")])
def test_a_server_that_sends_a_byte_at_a_time(world, clone, host, part):
    getattr(world, host).fail("", drip=part)
    world.index.fail(r"\.whl", status=404)
    assert "the server sent only" in clone.refuses("checkout", env={"NIGHTLY_TIMEOUT": "0.3"})


HOSTILE_PAGES = {
    "one tag": ("<a ", "x=y ", "a tag of over 1 MB"),
    "one value": ('<a href="', "xxxx", "a tag of over 1 MB"),
    "one comment": ("<!--", "xxxx", "a tag of over 1 MB"),
    "open tags": ("", "<a <", "more than 1,000,000 tags"),
    "nested JSON": ('{"files": ', "[[[[", "is not an index page"),
}


@pytest.mark.parametrize("kind", HOSTILE_PAGES)
def test_a_huge_page_within_the_limit(world, clone, kind):
    start, filling, words = HOSTILE_PAGES[kind]
    world.index.files[PAGE] = start + filling * 10_000_000
    assert words in clone.refuses("list")


def test_a_gzipped_page_is_read_and_a_bomb_is_not(world, clone):
    world.index.files[PAGE] = gzip.compress(world.index.files[PAGE].encode())
    assert version(18) in clone.run("list").stdout
    world.index.files[PAGE] = gzip.compress(bytes(70_000_000), 1)
    assert "is over 64 MB, the limit" in clone.refuses("list")


def test_json_pages_are_read(world, clone, upstream):
    good, yanked = upstream.publish(19), upstream.publish(20)
    sha256 = hashlib.sha256(good.read_bytes()).hexdigest()
    files = [{"url": f"../{good.name}", "hashes": {"sha256": sha256}}, {"url": f"../{yanked.name}", "yanked": "Bad"}]
    world.index.files[PAGE] = json.dumps({"meta": {"api-version": "1.1"}, "files": files}, indent=1)
    clone.run("checkout")
    assert clone.status()["sha256"] == sha256
    world.index.files["/whl/nightly/"] = json.dumps({"projects": [{"name": "cpu"}]})
    assert "It has: cpu" in clone.refuses("list", "--xpu")
    world.index.files[PAGE] = '{"message": "Token expired"}'
    assert "Token expired" in clone.refuses("list")


@pytest.mark.parametrize(
    ("path", "html"),
    [
        ("/portal", '<form><input name="u"><input type="password"></form><a href="/help">Help</a>'),
        ("/portal", "<title>Acme - Sign in</title><script src=app.js></script>"),
        ("/portal", '<body onload="submit()"><form><input type="hidden" name="SAMLRequest"></form>'),
        ("/users/sign_in", "<div id=app></div>"),
    ],
)
def test_a_sign_in_page_is_called_that(world, clone, path, html):
    world.index.files[path] = html
    world.index.fail("/whl/", status=302, headers={"Location": path})
    assert "is a sign-in page" in clone.refuses("checkout")


def test_a_sign_in_page_in_place_of_a_wheel(world, clone):
    world.index.files["/portal"] = "<title>Sign in</title>"
    world.cdn.fail(r"\.whl", status=302, headers={"Location": "/portal"})
    assert "sent a web page, such as one to sign in on" in clone.refuses("checkout")


def test_a_date_that_no_clock_has(world, clone):
    world.index.fail("", status=503, headers={"Retry-After": "Fri, 31 Dec 99999999999999999999 23:59:59 GMT"})
    assert "/cpu/torch/" in clone.refuses("list")


@pytest.mark.posix
@pytest.mark.parametrize(
    "script",
    [
        "echo hello",
        "echo '[1, 2, 3]'",
        """echo '["a", [], {}]'""",
        """echo '["a", "b", "c"]'""",
        """echo '["a", [], {}, "d", null, null]'""",
        """echo '["a", "b", {"python_full_version": "3.12.0"}, "d", null, null]'""",
        """echo '["a", ["cp312-none-any"], {"python_full_version": 3}, "d", null, null]'""",
        "echo '\"abc\"'",
        "yes",
    ],
)
def test_a_python_that_prints_something_else(world, clone, script):
    world.fake_program("snake", script)
    assert "snake is not a usable Python" in clone.refuses("checkout", "--python", "snake")


def test_a_marker_that_cannot_be_evaluated(clone, upstream):
    upstream.publish(19, requires=("dep; os_name ~= 'posix'",))
    assert "cannot tell whether" in clone.refuses("checkout")
