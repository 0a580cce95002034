"""Expands files and directories to a list of image files."""

import os
import re
from collections.abc import Iterable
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
    for path in paths:
        visited: set[str] = set()
        pending = [(os.fspath(path), True)]
        while pending:
            current, is_argument = pending.pop()
            if os.path.isdir(current):  # noqa: PTH112 - Path("") would be the working directory
                if (real := os.path.realpath(current)) not in visited:
                    visited.add(real)
                    try:
                        children = sorted((entry.path for entry in os.scandir(current)), reverse=True)
                    except OSError:
                        scan.paths.append(current)
                    else:
                        pending += [(child, False) for child in children]
            elif is_argument or _may_be_image(Path(current)):
                scan.paths.append(current)
            else:
                scan.skipped_count += 1
    return scan


def read_header(path: Path) -> bytes:
    """Return the first bytes of a regular file, or no bytes if `path` is anything else or is unreadable."""
    with suppress(OSError, ValueError):
        if path.is_file():
            with path.open("rb") as file:
                return file.read(HEADER_BYTES)
    return b""


def _may_be_image(path: Path) -> bool:
    if path.suffix[1:].lower() in IMAGE_SUFFIXES:
        return True
    try:
        if path.exists() and not path.is_file():
            return False
        with path.open("rb") as file:
            return IMAGE_SIGNATURES.match(file.read(HEADER_BYTES)) is not None
    except OSError:
        return True
