"""Reading the texts that describe a wheel."""

from hypothesis import given
from hypothesis import strategies as st

import nightly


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


def test_headers_are_read_and_rewritten_as_mail_headers():
    metadata = nightly.Metadata(
        "name: a\nRequires-Dist: b\n  >=1\nSummary: Zoë\nrequires-dist: c\n\nRequires-Dist: prose\n"
    )
    assert metadata.values("Requires-Dist") == ["b >=1", "c"]
    rewritten = metadata.rewritten({"Name": ["z"], "Requires-Dist": ["d"], "Version": ["1"]})
    assert rewritten == "name: z\nRequires-Dist: d\nSummary: Zoë\nVersion: 1\n\nRequires-Dist: prose\n"
