"""Reading the links of an index page."""

from html import escape
from pathlib import Path
from urllib.parse import quote

import pytest
from hypothesis import given

import nightly
from standins.text import NAME, soup

PAGE = "https://index.test/whl/cpu/torch/"


@given(soup)
def test_any_page_gives_only_web_links_and_plain_file_names(html):
    for link in nightly._links_in(nightly._Page(html, PAGE)):
        assert link.lower().startswith(("http:", "https:"))
        if wheel := nightly.Wheel.at(link):
            assert Path(wheel.filename).name == wheel.filename
            assert nightly.version_order(wheel.version).public


@pytest.mark.parametrize(
    "anchor",
    [
        '<a href="../{}">',
        "<A\r\n  HREF = '../{}' >",
        "<a href=../{}>",
        '<a data-requires-python=">=3.10,<4" href="../{}">',
        '<a title="href=x" data-core-metadata href=" ../{} ">',
        '<script>"<a href=/{0}>"</script><![odd[ ]]><a href="../{0}">',
        '<base href="/whl/cpu/"><a href="{}">',
        '<!-- <a href="/{0}"> --><a href="/old/{0}" data-yanked><a href="../{0}">',
    ],
)
def test_the_ways_to_write_a_link(anchor):
    (link,) = nightly._links_in(nightly._Page(anchor.format(escape(NAME).replace("+", "&#43;")), PAGE))
    assert nightly.Wheel.at(link).url == f"https://index.test/whl/cpu/{quote(NAME)}"
