"""Our line in a venv's pip.conf."""

import configparser
import textwrap
from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st

import nightly

LINES = [
    "[global]",
    "[install]",
    "[list]",
    "# A comment",
    "",
    "retries = 1",
    "constraint = a.txt",
    "constraint =\n  b.txt",
    "Constraint: c.txt",
]


@given(
    st.lists(st.sampled_from(LINES), unique_by=lambda line: line[:5].lower()),
    st.sampled_from(["", "  "]),
    st.sampled_from(["\n", "\r\n"]),
    st.booleans(),
)
def test_our_constraint_joins_any_pip_conf_and_leaves_no_trace(lines, indent, newline, has_final_newline):
    config = (
        textwrap.indent("\n".join(["[first]", *lines]), indent).replace("\n", newline) + newline * has_final_newline
    )
    venv, parser = Path("/a venv").absolute(), configparser.RawConfigParser()
    parser.read_string(config)
    theirs = parser.get("install", "constraint", fallback="").split()
    parser.read_string(changed := nightly.with_our_constraint(config, venv))
    assert parser.get("install", "constraint").split() == [(venv / nightly.CONSTRAINTS_FILE).as_uri(), *theirs]
    assert nightly.without_our_constraint(changed) == config
