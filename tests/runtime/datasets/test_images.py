import bz2
import gzip
import io
import lzma
import tarfile
import tracemalloc
import zipfile
from pathlib import Path
from types import SimpleNamespace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st

from a4d.datasets.images import read_images
from a4d.datasets.inputs import list_files
from shard_support import build_samples, write_files, write_tar, write_zip

COMPRESSORS = {"": bytes, ".gz": gzip.compress, ".bz2": bz2.compress, ".xz": lzma.compress, ".zst": zstandard.compress}
VIDEO = b"\0\0\0\x18ftypmp42" + bytes(16)
# The readers do not decode, so these need only a signature.
STUBS = [b"\x89PNG" + bytes([index]) * 700 for index in range(4)]


def read_entries(*paths, **options):
    return [(image.member, image.error or image.source) for image in read_images(list_files(paths), **options)]


def write_streamed_zip(path, members):
    """Without `seek`, zipfile stores each member's sizes after its data."""
    with path.open("wb") as file:
        write_zip(SimpleNamespace(write=file.write, flush=file.flush), members)
    return path


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_tar_is_read_in_each_compression_and_without_a_suffix(images, suffix):
    plain = write_tar(Path("plain"), build_samples(images)).read_bytes()
    content = COMPRESSORS[suffix](plain[:5000]) + COMPRESSORS[suffix](plain[5000:])  # as parallel compressors write
    write_files(Path("data"), {f"a.tar{suffix}": content, "no-suffix": content})
    assert read_entries("data") == [(f"{index}.png", png) for index, png in enumerate(images)] * 2


@pytest.mark.parametrize(
    "write",
    [write_tar, lambda *args: write_tar(*args, "w:gz"), write_zip, write_streamed_zip],
    ids=["tar", "tar.gz", "zip", "streamed zip"],
)
def test_any_truncation_gives_the_readable_members_and_then_an_error(write):
    path = write(Path("shard"), build_samples(STUBS))
    complete, expected, counts = path.read_bytes(), read_entries(path), set()
    end = len(complete.rstrip(b"\0"))
    for length in sorted({*range(300 if write is write_tar else 10, end, end // 100), *range(512, end, 512)}):
        path.write_bytes(complete[:length])
        *readable, (member, error) = read_entries(path)
        assert readable == expected[: len(readable)] and member is None and isinstance(error, str), length
        counts.add(len(readable))
    assert counts >= {0, 1, 2, 3}


@settings(max_examples=150)
@given(write=st.sampled_from([write_tar, write_zip]), position=st.floats(0, 0.999), byte=st.integers(0, 255))
def test_one_corrupt_byte_never_loses_an_image_silently(write, position, byte):
    content = bytearray(write(Path("source"), build_samples(STUBS)).read_bytes())
    content[int(position * len(content))] = byte
    Path("shard").write_bytes(content)
    entries = read_entries("shard")
    assert len(entries) >= len(STUBS) or isinstance(entries[-1][1], str)


def test_joined_tars_are_both_read_and_a_zero_filled_download_is_an_error():
    content = write_tar(Path("a.tar"), {"a.png": STUBS[0]}).read_bytes()
    write_files(Path("data"), {"joined.tar": content * 2, "zeros.tar": content + bytes(5 << 20)})
    *entries, (_, error) = read_entries("data")
    assert entries == [("a.png", STUBS[0])] * 3 and "truncated" in error


def test_members_that_may_hold_images_get_an_entry_and_others_do_not():
    link = tarfile.TarInfo("link.jpg")
    link.type, link.linkname = tarfile.SYMTYPE, "a"
    inner = write_zip(Path("inner.zip"), {"a.png": STUBS[0]}).read_bytes()
    members = {"a": STUBS[0], "a.json": b"{}", "._a.png": b"\0\5\x16\7", "a.npz": inner, "empty.JPG": b""}
    entries = dict(read_entries(write_tar(Path("a.tar"), members | {"clip": VIDEO, "inner.bin": inner, link: b""})))
    assert list(entries) == ["a", "empty.JPG", "clip", "inner.bin", "link.jpg"]
    assert "video" in entries["clip"] and "nested" in entries["inner.bin"] and "link" in entries["link.jpg"]


@pytest.mark.parametrize("write", [write_zip, lambda *args: write_tar(*args, "w:gz")], ids=["zip", "tar.gz"])
def test_oversized_member_is_refused_without_being_held_in_memory(write):
    path = write(Path("shard"), {"bomb.png": bytes(30 << 20), "a.png": STUBS[0]})
    tracemalloc.start()
    (_, error), last = read_entries(path, max_bytes=10_000)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert "max_bytes=10000" in error and last == ("a.png", STUBS[0]) and peak_bytes < 10 << 20


def test_oversized_tar_header_and_parquet_rows_are_refused():
    write_tar(Path("data/a.tar"), {"a" * (2 << 20): STUBS[0]})
    pq.write_table(pa.table({"png": [bytes(20_000), STUBS[0]]}), "data/b.parquet", row_group_size=1)
    (_, header_error), (_, row_error), last = read_entries("data", max_bytes=10_000)
    assert "header has size" in header_error and "max_bytes=10000" in row_error and last == (1, STUBS[0])


def test_zip_member_with_a_bad_checksum_does_not_hide_the_next():
    path = write_zip(Path("a.zip"), build_samples(STUBS[:2]), zipfile.ZIP_STORED)
    path.write_bytes(path.read_bytes().replace(STUBS[0], STUBS[3]))
    (_, error), last = read_entries(path)
    assert "CRC" in error and last == ("1.png", STUBS[1])


def test_truncated_zip_is_not_mistaken_for_a_zip_inside_it():
    inner = write_zip(io.BytesIO(), {"inner.png": STUBS[1]}).getvalue()
    path = write_zip(Path("a.zip"), {"a.png": STUBS[0], "inner.zip": inner, "b.png": STUBS[2]}, zipfile.ZIP_STORED)
    path.write_bytes(path.read_bytes()[:-500])
    assert [member for member, _ in read_entries(path)] == ["a.png", "inner.zip", None]


def test_zip64_and_a_prefixed_zip_are_read(monkeypatch):
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 10)
    content = write_zip(io.BytesIO(), {"é.png": STUBS[0], "b.png": STUBS[1]}).getvalue()
    assert b"PK\6\6" in content
    write_files(Path("data"), {"a.zip": content, "b.zip": b"#!/bin/sh\n" + content})
    assert read_entries("data") == [("é.png", STUBS[0]), ("b.png", STUBS[1])] * 2


def test_parquet_images_are_found_in_every_column_and_list():
    cells = [{"bytes": stub, "path": None} for stub in STUBS]
    columns = {"image": [cells[0], None], "views": [[], [cells[1], {"bytes": None, "path": "/a.png"}]]}
    pq.write_table(pa.table(columns | {"jpg": [None, STUBS[2]], "hash": [b"12", b"34"]}), "a.parquet")
    entries = list(read_images(list_files(["a.parquet"])))
    assert [(entry.member, entry.column, entry.source) for entry in entries] == [
        (0, "image", STUBS[0]),
        (1, "views[0]", STUBS[1]),
        (1, "views[1]", b""),
        (1, "jpg", STUBS[2]),
    ]
    assert "only path='/a.png'" in entries[2].error


def test_corrupt_parquet_gives_its_readable_row_groups_and_then_an_error():
    pq.write_table(pa.table({"png": STUBS}), path := Path("a.parquet"), row_group_size=2)
    offset, content = pq.read_metadata(path).row_group(1).column(0).dictionary_page_offset, path.read_bytes()
    path.write_bytes(content[:offset] + b"\xff" * 20 + content[offset + 20 :])
    *readable, (member, error) = read_entries(path)
    assert readable == list(enumerate(STUBS[:2])) and member is None and "cannot read it" in error
    path.write_bytes(content[:-20])
    assert [member for member, _ in read_entries(path)] == [None]


def test_shard_without_images_is_an_error_only_if_it_is_named():
    pq.write_table(pa.table({"url": ["a"]}), "data/metadata.parquet")
    assert read_entries("data") == []
    assert read_entries("data/metadata.parquet") == [(None, "it holds no images")]


@pytest.mark.parametrize("write", [write_tar, write_zip])
def test_memory_does_not_grow_with_the_member_count(write):
    def measure_peak_bytes(member_count):
        files = list_files([write(Path("shard"), {f"{index}.png": b"\x89PNG" for index in range(member_count)})])
        tracemalloc.start()
        assert sum(1 for _ in read_images(files)) == member_count
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak_bytes

    small_peak_bytes = measure_peak_bytes(1200)
    assert measure_peak_bytes(3000) < small_peak_bytes + 100_000
