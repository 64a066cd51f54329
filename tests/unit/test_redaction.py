"""Hiding secrets in text."""

import string

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import nightly
from standins.text import soup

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
        "Fix authorization: check the rank first",
        "RPC authorization: token refresh no longer hangs",
        "http://[::1]:80/x",
    ],
)
def test_what_is_no_secret_stays(text):
    assert nightly.redact(text) == text
