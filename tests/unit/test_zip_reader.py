"""Listing and inflating members, against what the standard library wrote."""

import io
import struct
import sys
import zipfile
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

import nightly

WHEEL = nightly.Wheel.at("https://index.test/torch-1.0-py3-none-any.whl")
MEMBERS = st.dictionaries(
    st.text("abcé文 ", min_size=1, max_size=8).map("torch/x{}".format),
    st.tuples(st.binary(max_size=200), st.sampled_from([zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED]), st.booleans()),
    max_size=6,
)


@pytest.fixture(scope="module", autouse=True, params=["isal.isal_zlib", "zlib"])
def inflater(request):
    """With isal, and as if it were not installed."""
    missing = {"zlib": {"isal.isal_zlib": None}}.get(request.param, {})
    with mock.patch.dict(sys.modules, missing):
        nightly.fastest_zlib.cache_clear()
        assert nightly.fastest_zlib().__name__ == request.param
    yield
    nightly.fastest_zlib.cache_clear()


class Stream(io.BytesIO):
    """Into which zipfile writes sizes after each member, as it cannot go back."""

    def seek(self, *_):
        raise OSError


def zipped(members, zip64_from=2**31, comment=b"", streamed=False):
    buffer = Stream() if streamed else io.BytesIO()
    with mock.patch.object(zipfile, "ZIP64_LIMIT", zip64_from), zipfile.ZipFile(buffer, "w") as archive:
        archive.comment = comment
        for name, (content, method, executable) in members.items():
            info = zipfile.ZipInfo(name)
            info.external_attr, info.comment = (0o755 if executable else 0o644) << 16, comment[:9]
            info.extra = struct.pack("<HHBI", 0x5455, 5, 1, 0)  # a time, as Info-ZIP adds
            info.compress_type = method
            with archive.open(info, "w", force_zip64=zip64_from < 2**31) as member:
                member.write(content)
    return buffer.getvalue()


def read(data):
    archive = io.BytesIO(data)
    reader = nightly._MemberReader(archive)
    with nightly._archive_errors(WHEEL):
        return {p.name: (b"".join(reader.content(p)), p.member.executable) for p in nightly._list_members(archive)}


@given(MEMBERS, st.sampled_from([0, 100, 2**31]), st.sampled_from([b"", b"note", b"n" * 65535]), st.booleans())
def test_it_reads_what_zipfile_wrote(members, zip64_from, comment, streamed):
    expected = {name: (content, executable) for name, (content, _, executable) in members.items()}
    assert read(zipped(members, zip64_from, comment, streamed)) == expected


@given(MEMBERS, st.sampled_from([0, 2**31]), st.integers(1, 400), st.binary(max_size=8), st.integers(0, 8))
def test_damage_is_refused_or_leaves_the_contents_whole(members, zip64_from, back, junk, dropped):
    data = bytearray(zipped(members, zip64_from))
    start = max(0, len(data) - back)
    data[start : start + dropped] = junk
    try:
        found = read(bytes(data))
    except nightly.BadWheel:
        return
    assert {content for content, _ in found.values()} <= {content for content, *_ in members.values()}


def test_the_zip64_field_is_found_among_others():
    data = zipped({"torch/x": (b"wide", zipfile.ZIP_STORED, False)}, zip64_from=0)
    record = data.index(b"PK\1\2")
    extra = record + 46 + len("torch/x")
    zip64, time = data[extra : extra + 20], data[extra + 20 : extra + 29]
    assert (zip64[:2], time[:2]) == (b"\1\0", b"UT")
    assert read(data[:extra] + time + zip64 + data[extra + 29 :]) == {"torch/x": (b"wide", False)}


@pytest.mark.parametrize("size", [nightly.CHUNK_SIZE - 1, nightly.CHUNK_SIZE, 5 * nightly.CHUNK_SIZE + 1])
def test_a_member_that_inflates_to_many_pieces(size):
    content = (bytes(9000) + b"text") * (size // 9004) + bytes(size % 9004)
    assert read(zipped({"torch/x": (content, zipfile.ZIP_DEFLATED, False)})) == {"torch/x": (content, False)}
