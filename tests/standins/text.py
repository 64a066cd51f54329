"""Made-up text for property-based tests."""

from hypothesis import strategies as st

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
