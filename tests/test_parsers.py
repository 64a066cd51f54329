"""Properties of the readers of untrusted text, and of the redactor."""

import configparser
import string
from html import escape
from pathlib import Path
from urllib.parse import quote

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import nightly

PAGE = "https://index.test/whl/cpu/torch/"
NAME = "torch-2.15.0.dev20260820+cpu-cp312-cp312-manylinux_2_28_x86_64.whl"
FRAGMENTS = [
    "<a ",
    "<base ",
    "href=",
    '"',
    "'",
    ">",
    "<",
    "<!--",
    "-->",
    "http://",
    "//[",
    "]",
    "%2F",
    "../",
    "&#",
    ";",
    "#sha256=",
    "\n",
    NAME,
]
soup = st.lists(st.sampled_from(FRAGMENTS) | st.text(max_size=3), max_size=25).map("".join)


@given(soup)
def test_any_page_gives_only_web_links_and_plain_file_names(html):
    for link in nightly.links_in(html, PAGE):
        assert link.lower().startswith(("http:", "https:"))
        if wheel := nightly.Wheel.at(link):
            assert Path(wheel.filename).name == wheel.filename
            assert nightly.rank_of(wheel.version)[0]


@pytest.mark.parametrize(
    "anchor",
    [
        '<a href="../{}">',
        "<A\r\n  HREF = '../{}' >",
        "<a href=../{}>",
        '<a data-requires-python=">=3.10,<4" href="../{}">',
        '<a title="href=x" data-core-metadata href=" ../{} ">',
        '<base href="/whl/cpu/"><a href="{}">',
        '<!-- <a href="/{0}"> --><a href="/old/{0}" data-yanked><a href="../{0}">',
    ],
)
def test_the_ways_to_write_a_link(anchor):
    (link,) = nightly.links_in(anchor.format(escape(NAME).replace("+", "&#43;")), PAGE)
    assert nightly.Wheel.at(link).url == f"https://index.test/whl/cpu/{quote(NAME)}"


@given(
    st.text(),
    st.sampled_from(["", ": str", " : Final[str] "]),
    st.sampled_from("'\""),
    st.sampled_from(["\n", "\r\n"]),
    st.booleans(),
)
def test_the_commit_is_read_from_any_version_file(noise, annotation, mark, newline, bom):
    lines = [
        f"# {noise!r}",
        "__all__ = ['git_version']",
        "torch_git_version = 'no'",
        f"git_version{annotation} = {mark}{'a' * 40}{mark} ",
    ]
    data = newline.join(lines).encode("utf-8-sig" if bom else "utf-8")
    assert nightly.version_file_value(nightly.decode_text(data), "git_version") == "a" * 40


PLACES = [
    "https://me:{}@host/path",
    "https://{}@host",
    "https://{}:x-oauth-basic@host/",
    "https://host/a.whl?x=1&Signature={}",
    "url: /a.whl?token={}",
    "Authorization: Basic {}",
    "{{'Proxy-Authorization': 'Bearer {}'}}",
]


@example("https://{}:x-oauth-basic@host/", "@", "", "")
@given(
    st.sampled_from(PLACES), st.text(string.ascii_letters + string.digits + "%_-.~!$*+=,;@'():", max_size=8), soup, soup
)
def test_no_secret_survives_redaction(place, filling, before, after):
    redacted = nightly.redact(f"{before} {place.format(f'SECRET{filling}HIDDEN')} {after}")
    assert "SECRET" not in redacted
    assert "HIDDEN" not in redacted


@pytest.mark.parametrize(
    "text",
    [
        "http://127.0.0.1:8080/a/b@c",
        "ssh://git@github.com/pytorch/pytorch",
        "git@github.com:a/b",
        "Is it? x=1",
        "http://[::1]:80/x",
    ],
)
def test_what_is_no_secret_stays(text):
    assert nightly.redact(text) == text


LINES = [
    "[global]",
    "[install]",
    "[list]",
    "# A comment",
    "",
    "retries = 1",
    "constraint = a.txt",
    "constraint =\n  b.txt",
]


@given(st.lists(st.sampled_from(LINES), unique_by=lambda line: line[:5]))
def test_our_constraint_joins_any_pip_conf_and_leaves_no_trace(lines):
    config = "".join(f"{line}\n" for line in ["[first]", *lines])
    venv, parser = Path("/a venv").absolute(), configparser.RawConfigParser()
    parser.read_string(config)
    theirs = parser.get("install", "constraint", fallback="").split()
    parser.read_string(changed := nightly.with_our_constraint(config, venv))
    assert parser.get("install", "constraint").split() == [(venv / nightly.CONSTRAINTS).as_uri(), *theirs]
    assert nightly.without_our_constraint(changed).replace("[install]\n", "") == config.replace("[install]\n", "")
