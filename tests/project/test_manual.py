"""The commands that the manual shows are ones that the program takes, and its links lead somewhere."""

import re
import shlex

import nightly
from standins.world import TOOL

PAGES = [TOOL.parent / "README.md", TOOL.parent / "CHANGELOG.md", *sorted(TOOL.parent.glob("docs/*.md"))]


def test_every_command_in_the_manual_parses(tmp_path, monkeypatch):
    pin = nightly.PinnedSource("https://example.invalid/pytorch", "a" * 40, None, "2.13.0")
    (tmp_path / "pins.json").write_text(nightly.manifest_text({"pytorch": pin}))  # a flag that names it reads it
    monkeypatch.chdir(tmp_path)
    text = "".join(page.read_text(encoding="utf-8") for page in PAGES)
    lines = re.findall(r"(?m)^(?:\$ )?(?:\./)?nightly\.py ([^>\n]+)", text)
    lines += re.findall(r"`nightly\.py ([a-z][^`]*)`", text)
    commands = {nightly._parse_arguments(shlex.split(line, comments=True)).command for line in lines}
    assert {"checkout", "pull", "sync", "bisect", "manifest", "prep-editable"} <= commands


def test_the_readme_links_to_every_page_and_no_link_is_dead():
    links = {page: re.findall(r"\]\(([^)#:]+)[)#]", page.read_text(encoding="utf-8")) for page in PAGES}
    assert {TOOL.parent / link for link in links[PAGES[0]]} == set(PAGES[1:])
    assert [link for page in PAGES for link in links[page] if not (page.parent / link).exists()] == []
