"""nightly.py keeps the shape that docs/contributing.md describes."""

import ast
import re
import symtable
from functools import cache

import pytest

import nightly
from standins.world import TOOL

SOURCE = TOOL.read_text(encoding="utf-8")
LINES = SOURCE.split("\n")
MODULE = ast.parse(SOURCE)


@cache
def heading_above(node, rule):
    """The title under the nearest line of those characters."""
    for number in range(node.lineno - 1, 1, -1):
        if LINES[number].startswith(f"# {rule * 10}") and LINES[number - 2] == LINES[number]:
            return LINES[number - 1].removeprefix("# ")
    return ""


def part_of(node):
    title = heading_above(node, "#")
    return int(title.split()[1].rstrip(":")) if title else 0


def section_of(node):
    return heading_above(node, "=")


@cache
def scope_of(node):
    return symtable.symtable(ast.unparse(node), "nightly.py", "exec")


def globals_used(scope):
    names = {symbol.get_name() for symbol in scope.get_symbols() if symbol.is_global() and symbol.is_referenced()}
    return names.union(*map(globals_used, scope.get_children()))


def globals_defined(node):
    return {symbol.get_name() for symbol in scope_of(node).get_symbols() if symbol.is_assigned()}


def strings_in(node):
    """Without docstrings, which may give examples."""
    docstrings = {inner.value for inner in ast.walk(node) if isinstance(inner, ast.Expr)}
    constants = [inner for inner in ast.walk(node) if isinstance(inner, ast.Constant) and inner not in docstrings]
    return [constant.value for constant in constants if isinstance(constant.value, str)]


@pytest.fixture(scope="module")
def homes():
    """The section of each top-level name."""
    return {name: section_of(node) for node in MODULE.body if part_of(node) for name in globals_defined(node)}


@pytest.fixture(scope="module")
def used_elsewhere(homes):
    """The names that a section other than their own uses."""
    uses = {(name, section_of(node)) for node in MODULE.body for name in globals_used(scope_of(node))}
    return {name for name, section in uses if homes.get(name, section) != section}


def test_no_section_uses_anothers_private_name(used_elsewhere):
    assert "Journal" in used_elsewhere
    assert sorted(name for name in used_elsewhere if name.startswith("_")) == []


def test_what_only_its_section_uses_is_private(homes, used_elsewhere):
    public = {name for name in homes if not name.startswith("_")}
    assert public - used_elsewhere == {"main"}
    assert len(public) <= 350


def test_each_part_opens_with_its_sections_and_names_from_them(homes):
    offers = dict(re.findall(r"(?m)^#   (\w.{25}) (.*)", SOURCE))
    offers = {title.strip(): text for title, text in offers.items()}
    assert list(offers) == list(dict.fromkeys(homes.values()))
    for title, text in offers.items():
        assert {homes.get(name) for name in re.findall(r"`(\w+)`", text)} <= {title}, text


def test_no_part_uses_a_later_one():
    parts = {name: part_of(node) for node in MODULE.body for name in globals_defined(node)}
    assert set(parts.values()) >= {1, 2, 3, 4, 5, 6}
    forward = [
        (node.lineno, name)
        for node in MODULE.body
        for name in globals_used(scope_of(node))
        if parts.get(name, 0) > part_of(node)
    ]
    assert forward == []


def test_no_project_is_named_outside_the_table_and_the_wheel_sources():
    names = {name for project in nightly.PROJECTS for name in (project.name, project.package)}
    naming = re.compile(rf"\b({'|'.join(names)})\b(?!-backend)")  # which is a setting of uv
    sections = {section_of(node) for node in MODULE.body if any(map(naming.search, strings_in(node)))}
    assert sections == {"Projects", "Wheel sources"}


@pytest.mark.parametrize(("attribute", "place"), [("publishing", "Wheel sources"), ("command", "Part 6")])
def test_what_only_one_place_may_ask(attribute, place):
    """How a project is published, and which command is running."""
    asking = re.compile(rf"(project|options)\.{attribute}\b")
    places = {(heading_above(node, "#"), section_of(node)) for node in MODULE.body if asking.search(ast.unparse(node))}
    assert places
    assert [titles for titles in places if place not in " ".join(titles)] == []
