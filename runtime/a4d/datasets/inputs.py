"""Expands files, directories and URLs to the list of files that a scan reads."""

import os
import stat
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from a4d.datasets.kinds import HEADER_BYTES, SHARD_KINDS, Kind, classify_content, classify_name
from a4d.datasets.locations import describe_read_error, format_local_version, get_file_path, list_url, read_prefix
from a4d.scan import is_url, walk_files
from a4d.storage import StrPath

STDIN_PATH = "-"
REQUEST_THREADS = 16


@dataclass(frozen=True, slots=True)
class InputFile:
    """One file of a scan.

    Attributes:
        path: A local path, a URL, or `-` for standard input.
        kind: What the file holds.
        is_named: Whether the caller named the file itself, and not a directory that contains it.
        version: Its size, and its modification time or ETag. It is empty for anything but a regular file.
        error: Why the file could not be examined, or None.
    """

    path: str
    kind: Kind
    is_named: bool = False
    version: str = ""
    error: str | None = None

    @property
    def has_rows(self) -> bool:
        """A named file gets a row even if it is not an image."""
        return self.kind is not Kind.OTHER or self.is_named

    @property
    def is_scored_as_video(self) -> bool:
        return self.kind is Kind.VIDEO and self.is_named and not is_url(self.path)


def list_files(paths: Iterable[StrPath]) -> list[InputFile]:
    """List and classify the files of a data set. A file that cannot be examined is listed with its error.

    Args:
        paths: Files, directories and URLs. Directories and URL prefixes are searched recursively, in sorted order.

    Returns:
        Every file, including those that hold no images.
    """
    files: list[InputFile] = []
    for path in [os.fspath(path) for path in paths]:
        if path == STDIN_PATH:
            files.append(InputFile(path, Kind.IMAGE, is_named=True))
        else:
            files += _list_remote_files(path) if is_url(path) else _list_local_files(path)
    return files


def count_images(files: Sequence[InputFile]) -> int | None:
    """Return the number of rows that `files` yield, or None if a shard or a video makes it unknown."""
    if any(file.kind in SHARD_KINDS or file.is_scored_as_video for file in files):
        return None
    return sum(file.has_rows for file in files)


def _list_local_files(root: str) -> Iterator[InputFile]:
    for path, status in walk_files(root):
        if status and stat.S_ISREG(status.st_mode):
            yield _classify_file(path, path == root, format_local_version(status))
        else:  # reading it as an image reports the cause
            is_reported = status is None or path == root or classify_name(path) is not Kind.OTHER
            yield InputFile(path, Kind.IMAGE if is_reported else Kind.OTHER, path == root)


def _list_remote_files(url: str) -> list[InputFile]:
    try:
        objects = list_url(url)
    except Exception as error:  # each file system raises its own types
        return [InputFile(url, Kind.IMAGE, is_named=True, error=describe_read_error(error))]
    if not objects:
        return [InputFile(url, Kind.IMAGE, is_named=True, error="no file matches it")]
    with ThreadPoolExecutor(REQUEST_THREADS) as pool:
        return list(pool.map(lambda entry: _classify_file(entry[0], entry[0] == url, entry[1]), objects))


def _classify_file(path: str, is_named: bool, version: str) -> InputFile:
    name = get_file_path(path)
    kind = classify_name(name)
    if kind is not Kind.IMAGE or is_named:  # opening every image of a directory would delay the first row
        try:
            kind = classify_content(name, read_prefix(path, HEADER_BYTES))
        except Exception as error:  # each file system raises its own types
            return InputFile(path, Kind.IMAGE, is_named, version, describe_read_error(error))
    return InputFile(path, kind, is_named, version)
