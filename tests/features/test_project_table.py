"""A new project is a row of the table, and changes nothing for the others."""

import sys

import pytest

from standins.world import TOOL, Upstream, package_files, write

pytestmark = pytest.mark.fast
SCRIPT = f"""
import sys
sys.path[0] = {str(TOOL.parent)!r}
import nightly
nightly.PROJECTS += (nightly.Project("triton", "Triton", "triton-lang/triton", "triton", "triton/__init__.py"),)
sys.exit(nightly.main())
"""
WITH_A_ROW = (sys.executable, "-c", SCRIPT)


def test_a_row_is_all_that_a_project_with_nightlies_needs(world):
    upstream = Upstream(world, "triton-lang/triton", package_files("triton"), "triton", base="3.9.0")
    clone = world.clone(upstream)
    upstream.publish(18)
    clone.run("checkout", launcher=WITH_A_ROW)
    assert clone.sees("triton") == ("source 18", "cpu 18")


def test_a_row_changes_neither_extras_nor_constraints_for_pytorch(world, clone):
    for number in ("1.0", "2.0", "3.0"):
        world.release("triton", number)
    write(world.root, {"caps.txt": "triton<3\ntorch<2\n"})
    caps = {"PIP_CONSTRAINT": str(world.root / "caps.txt")}
    clone.run("checkout", "--with", "triton>1", launcher=WITH_A_ROW, env=caps)
    assert clone.installed()["triton"] == "2.0"
