"""Turns files, URLs and shards into one stream of named images."""

import sys
import zlib
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from itertools import groupby, islice
from typing import Any

from a4d.datasets.inputs import REQUEST_THREADS, STDIN_PATH, InputFile
from a4d.datasets.kinds import SHARD_KINDS, Kind
from a4d.datasets.locations import describe_read_error, open_stream
from a4d.datasets.members import Member, format_size_error
from a4d.image.decode import read_stream
from a4d.image.limits import Limits
from a4d.scan import is_url

UNSCORED_REASONS = {
    Kind.VIDEO: "not scored: it is a video; name it as a local file to score its frames",
    Kind.UNSUPPORTED: "not scored: it may hold images, in a container that a4d does not read; use tar, zip or Parquet",
}


@dataclass(frozen=True, slots=True)
class NamedImage:
    """An encoded image, or the reason why a file or a member yields none.

    Attributes:
        path: The file or shard.
        source: What `Detector.score` takes: a path or bytes. It is empty if `error` is set.
        error: Why there is no image to score, or None.
        member: Within a shard, the member's name or the Parquet row index.
        column: The Parquet cell, if a row can hold several images.
        checksum: The CRC-32 of a member's bytes.
    """

    path: str
    source: str | bytes = b""
    error: str | None = None
    member: str | int | None = None
    column: str | None = None
    checksum: str | None = None

    @property
    def name(self) -> str:
        return format_image_name(self.path, self.member, self.column)


def format_image_name(path: str, member: str | int | None, column: str | None) -> str:
    return "::".join(str(part) for part in (path, member, column) if part is not None)


def read_images(files: Iterable[InputFile], max_bytes: int = Limits.max_bytes) -> Iterator[NamedImage]:
    """Stream the images of files and shards, in order and in bounded memory.

    Args:
        files: What `list_files` returns.
        max_bytes: A larger member or remote file gets an error without being read.

    Returns:
        Each image. A corrupt shard yields its readable members, and then an entry with an `error` and no `member`.
    """
    candidates = (file for file in files if file.has_rows)
    for is_remote_image, group in groupby(
        candidates, lambda file: file.kind in (Kind.IMAGE, Kind.OTHER) and is_url(file.path)
    ):
        if is_remote_image:
            with ThreadPoolExecutor(REQUEST_THREADS) as pool:
                while batch := list(islice(group, REQUEST_THREADS)):
                    yield from pool.map(partial(_download_image, max_bytes=max_bytes), batch)
            continue
        for file in group:
            if file.kind in SHARD_KINDS:
                yield from _read_shard_images(file, max_bytes)
            elif error := file.error or UNSCORED_REASONS.get(file.kind):
                yield NamedImage(file.path, error=error)
            elif file.path == STDIN_PATH:
                yield NamedImage(file.path, read_stream(sys.stdin.buffer, max_bytes) if sys.stdin else b"")
            else:
                yield NamedImage(file.path, file.path)


def import_shard_format(kind: Kind) -> Any:
    """Return the module with `read_members` and `write_shard` for `kind`. Parquet's needs an extra."""
    return import_module(f"a4d.datasets.{kind}")


def name_member(path: str, member: Member) -> NamedImage:
    checksum = None if member.content is None else f"crc32:{zlib.crc32(member.content):08x}"
    return NamedImage(path, member.content or b"", member.error, member.name, member.column, checksum)


def _read_shard_images(file: InputFile, max_bytes: int) -> Generator[NamedImage, None, None]:
    is_empty = True
    try:
        for member in import_shard_format(file.kind).read_members(file.path, max_bytes):
            if member.has_row:
                is_empty = False
                yield name_member(file.path, member)
    except Exception as error:  # each decompressor and file system raises its own types
        yield NamedImage(file.path, error=describe_read_error(error))
    else:
        if is_empty and file.is_named:
            yield NamedImage(file.path, error="it holds no images")


def _download_image(file: InputFile, max_bytes: int) -> NamedImage:
    if file.error:
        return NamedImage(file.path, error=file.error)
    if (size := file.version.partition(":")[0]).isdecimal() and int(size) > max_bytes:
        return NamedImage(file.path, error=format_size_error(int(size), max_bytes))
    try:
        with open_stream(file.path) as stream:
            return NamedImage(file.path, read_stream(stream, max_bytes))
    except Exception as error:  # each file system raises its own types
        return NamedImage(file.path, error=describe_read_error(error))
