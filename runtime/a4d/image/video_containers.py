"""Checks the structure of a video container. FFmpeg skips a damaged or missing part without raising an error."""

import io
import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import IO

FOURCC = re.compile(rb"[ -~]{4}")
SEGMENT_ID, CLUSTER_ID, BLOCK_GROUP_ID, BLOCK_IDS = 0x18538067, 0x1F43B675, 0xA0, (0xA1, 0xA3)
# The other children of a segment or a cluster that have an ID of under four bytes: Void, CRC-32, Timestamp and so on.
SHORT_IDS = {0xEC, 0xBF, 0xE7, 0xA7, 0xAB, 0xAF, 0x5854, BLOCK_GROUP_ID, *BLOCK_IDS}


@dataclass
class Structure:
    """What a walk over a container's headers found."""

    damage_offset: int | None = None  # of the first element that is malformed or incomplete
    block_offsets: defaultdict[int, list[int]] = field(default_factory=lambda: defaultdict(list))  # by Matroska track


@dataclass(frozen=True)
class Container:
    signature: re.Pattern[bytes]
    read_structure: Callable[[IO[bytes]], Structure]


class _Walk:
    """A position in nested elements, each of which must end within its parent."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self.file_size, self.offset = file, file.seek(0, io.SEEK_END), 0
        self._parents: list[tuple[object, int]] = []  # type and end offset

    @property
    def parent(self) -> object:
        return self._parents[-1][0] if self._parents else None

    def read_header(self, length: int) -> bytes:
        self._file.seek(self.offset)
        return self._file.read(length)

    def advance(self, kind: object, header_length: int, end: int, is_parent: bool) -> bool:
        """Enter or skip the element at `offset`. Return False if it does not fit.

        A parent may extend past the end of the file, so that its complete children are still found.
        """
        if end < self.offset + header_length or (self._parents and end > self._parents[-1][1]):
            return False
        if (next_offset := self.offset + header_length if is_parent else end) > self.file_size:
            return False
        self._parents += [(kind, end)] * is_parent
        self.offset = next_offset
        while self._parents and self._parents[-1][1] == self.offset:
            self._parents.pop()
        return True


def _read_matroska_structure(file: IO[bytes]) -> Structure:
    walk, structure, is_unbounded = _Walk(file), Structure(), False
    while walk.offset < walk.file_size or walk.parent:
        header, start = walk.read_header(20), walk.offset
        element_id, id_length = _parse_ebml_integer(header)
        size, size_length = _parse_ebml_integer(header[id_length:])
        element_id |= 1 << 7 * id_length
        is_known = id_length == 4 or element_id in SHORT_IDS or walk.parent == BLOCK_GROUP_ID
        if structure.block_offsets and not (walk.parent or is_unbounded or id_length == 4):
            break  # padding after the segment
        header_length, is_parent = id_length + size_length, element_id in (SEGMENT_ID, CLUSTER_ID, BLOCK_GROUP_ID)
        if is_parent and size == (1 << 7 * size_length) - 1:  # a live recording states no size
            size, is_parent, is_unbounded = 0, False, True
        track, track_length = _parse_ebml_integer(header[header_length:]) if element_id in BLOCK_IDS else (0, 1)
        is_valid = is_known and id_length and size_length and track_length
        if not (is_valid and walk.advance(element_id, header_length, start + header_length + size, is_parent)):
            structure.damage_offset = start
            break
        if element_id in BLOCK_IDS:
            structure.block_offsets[track].append(start + header_length)
    return structure


def _parse_ebml_integer(data: bytes) -> tuple[int, int]:
    """Return the value and the length of a variable-length integer, or zeros if it is malformed or incomplete."""
    if not data or not data[0] or (length := 9 - data[0].bit_length()) > len(data):
        return 0, 0
    return int.from_bytes(data[:length]) - (1 << 7 * length), length


def _read_avi_structure(file: IO[bytes]) -> Structure:
    walk, is_unbounded = _Walk(file), False
    while walk.offset < walk.file_size or walk.parent:
        header, start = walk.read_header(12), walk.offset
        kind, size = header[:4], int.from_bytes(header[4:8], "little")
        if not (walk.parent or is_unbounded or kind == b"RIFF"):
            break  # padding after the last RIFF chunk
        is_parent = kind == b"RIFF" or (kind == b"LIST" and header[8:] in (b"movi", b"rec "))
        if is_parent and size in (0, 0xFFFFFFFF):  # written to a pipe
            size, is_parent, is_unbounded = 4, False, True
        end = start + 8 + size + size % 2
        if not (FOURCC.match(kind) and walk.advance(kind, 12 if is_parent else 8, end, is_parent)):
            return Structure(None if end == walk.file_size + 1 and size % 2 else start)  # the last pad byte is optional
    return Structure()


def _read_mp4_structure(file: IO[bytes]) -> Structure:
    """Only a fragmented file is judged. Any other lists its frames in an index, and may end in arbitrary data."""
    walk, is_fragmented, has_fragment, has_run = _Walk(file), False, False, False
    while walk.offset < walk.file_size or walk.parent:
        header, start = walk.read_header(16), walk.offset
        size, kind, header_length = int.from_bytes(header[:4]), header[4:8], 8
        if size == 1:
            size, header_length = int.from_bytes(header[8:]), 16
        elif size == 0 and kind == b"mdat":
            size = walk.file_size - start
        is_fragmented |= kind in (b"mvex", b"moof")
        is_orphan = kind == b"mdat" and has_fragment and not has_run and size > header_length  # no sample refers to it
        is_parent = kind in (b"moov", b"moof", b"traf")
        if is_orphan or not (FOURCC.match(kind) and walk.advance(kind, header_length, start + size, is_parent)):
            return Structure(start if is_fragmented else None)
        has_fragment |= kind == b"moof"
        has_run = kind == b"trun" or (has_run and kind not in (b"moof", b"mdat"))
    return Structure(walk.file_size if has_run else None)


# By the name of FFmpeg's demuxer. FFmpeg never probes the file, so it cannot select a playlist demuxer.
CONTAINERS = {
    "mov": Container(re.compile(rb"....(ftyp|moov|mdat|wide)|\0...(skip|free|pnot)", re.DOTALL), _read_mp4_structure),
    "matroska": Container(re.compile(rb"\x1a\x45\xdf\xa3"), _read_matroska_structure),
    "avi": Container(re.compile(rb"RIFF....AVI ", re.DOTALL), _read_avi_structure),
}
