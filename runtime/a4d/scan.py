"""Expands files and directories to a list of image files."""

import os
import re
import stat
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from a4d.storage import StrPath

# Wider than what a4d decodes: an image that it cannot read must get an error row, not be skipped.
# The first line lists suffixes and the rest are patterns for first bytes. The C++ scanner reads it too.
_suffixes, *_signatures = Path(__file__).with_name("image_types.txt").read_text("ascii").splitlines()
HEADER_BYTES = 132
IMAGE_SUFFIXES = frozenset(_suffixes.split())
IMAGE_SIGNATURES = re.compile("|".join(_signatures).encode())
URL_PREFIX = re.compile(r"[A-Za-z][A-Za-z0-9+]+://")


@dataclass
class Scan:
    """The image files found, and the number of other files skipped."""

    paths: list[str] = field(default_factory=list)
    skipped_count: int = 0


def find_images(paths: Iterable[StrPath]) -> Scan:
    """List image files. A path that cannot be examined is kept, so that reading it reports the error.

    Args:
        paths: Files, which are always listed, and directories, which are searched recursively in sorted order.

    Returns:
        The paths, and the number of skipped files.
    """
    scan = Scan()
    for argument in [os.fspath(path) for path in paths]:
        for path, status in walk_files(argument):
            if path == argument or status is None or _may_be_image(path, status):
                scan.paths.append(path)
            else:
                scan.skipped_count += 1
    return scan


def walk_files(root: str) -> Iterator[tuple[str, os.stat_result | None]]:
    """Yield `root` or, if it is a directory, the files below it in sorted order. Each directory is visited once.

    The status is None for a path that cannot be examined, or a directory that cannot be listed.
    """
    visited: set[str] = set()
    pending = [root]
    while pending:
        path = pending.pop()
        try:
            status = os.stat(path)  # noqa: PTH116 - Path("") would be the working directory
            if not stat.S_ISDIR(status.st_mode):
                yield path, status
            elif (real_path := os.path.realpath(path)) not in visited:
                visited.add(real_path)
                pending += sorted((entry.path for entry in os.scandir(path)), reverse=True)
        except (OSError, ValueError):
            yield path, None


def is_url(path: StrPath) -> bool:
    return isinstance(path, str) and URL_PREFIX.match(path) is not None


def read_header(path: Path) -> bytes:
    """Return the first bytes of a regular file, or no bytes if `path` is anything else or is unreadable."""
    with suppress(OSError, ValueError):
        if path.is_file():
            with path.open("rb") as file:
                return file.read(HEADER_BYTES)
    return b""


def _may_be_image(path: str, status: os.stat_result) -> bool:
    if Path(path).suffix[1:].lower() in IMAGE_SUFFIXES:
        return True
    if not stat.S_ISREG(status.st_mode):
        return False
    try:
        with Path(path).open("rb") as file:
            return IMAGE_SIGNATURES.match(file.read(HEADER_BYTES)) is not None
    except OSError:
        return True
