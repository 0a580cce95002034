"""Decodes a large JPEG on several threads, to the same pixels as on one.

That needs restart markers, at which decoding can begin. Many cameras write them.
"""

import math
import struct
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import simplejpeg

from a4d.image.arrays import Pixels
from a4d.image.metadata import START_OF_SCAN

MapParts = Callable[[Callable[[Any], Any], list[Any]], Iterable[Any]]  # `map`, or one that uses several threads
BASELINE_FRAME, RESTART_INTERVAL, FIRST_RESTART, END_OF_IMAGE = 0xC0, 0xDD, 0xD0, 0xD9
MIN_PIXELS, BAND_COUNT = 1_000_000, 4
MIN_UNIT_COUNT = 4 * BAND_COUNT


@dataclass(frozen=True)
class _Layout:
    """A *unit* is the smallest group of rows that begins and ends at a restart marker."""

    header: bytes
    height_offset: int  # in `header`
    width: int
    height: int
    unit_height: int
    intervals_per_unit: int
    scan: np.ndarray
    boundaries: np.ndarray  # the offset in `scan` of the marker before each interval, and of the final marker

    def decode_units(self, start: int, stop: int, target: Pixels | None = None) -> Pixels:
        """Decode the units as a JPEG of their own."""
        boundaries = self.boundaries[start * self.intervals_per_unit : stop * self.intervals_per_unit + 1]
        data_offset = boundaries[0] + 2
        content = bytearray().join([self.header, self.scan[data_offset : boundaries[-1]].data, b"\xff\xd9"])
        height = min(stop * self.unit_height, self.height) - start * self.unit_height
        struct.pack_into(">H", content, self.height_offset, height)
        marker_offsets = boundaries[1:-1] - data_offset + len(self.header) + 1
        np.frombuffer(content, np.uint8)[marker_offsets] = _list_restart_markers(len(marker_offsets))
        return simplejpeg.decode_jpeg(content, buffer=target)


def decode_jpeg_in_bands(content: bytes, map_parts: MapParts) -> Pixels:
    """`content` is from `split_jpeg_metadata`. Like simplejpeg, raise ValueError for any irregularity."""
    if map_parts is map or (layout := _read_layout(content)) is None:
        return simplejpeg.decode_jpeg(content)
    pixels, unit_height = np.empty((layout.height, layout.width, 3), np.uint8), layout.unit_height
    cuts = [math.ceil(layout.height / unit_height) * index // BAND_COUNT for index in range(BAND_COUNT + 1)]
    bands = [(start, stop, pixels[start * unit_height : stop * unit_height]) for start, stop in pairwise(cuts)]
    seams = [(cut - 1, cut + 1, None) for cut in cuts[1:-1]]
    decoded = list(map_parts(lambda part: layout.decode_units(*part), [*seams, *bands]))
    # Chroma is interpolated between rows, so the row on each side of a cut needs both sides.
    for cut, seam in zip(cuts[1:-1], decoded):
        pixels[cut * unit_height - 1 : cut * unit_height + 1] = seam[unit_height - 1 : unit_height + 1]
    return pixels


def _read_layout(content: bytes) -> _Layout | None:
    """Return None unless the file is one baseline scan with every restart marker in its place."""
    offsets, offset = {}, 2
    while START_OF_SCAN not in offsets:
        offsets[content[offset + 1]] = offset + 4
        offset += 2 + int.from_bytes(content[offset + 2 : offset + 4])
        if offset + 4 > len(content):
            return None
    if BASELINE_FRAME not in offsets or RESTART_INTERVAL not in offsets:
        return None
    frame_offset = offsets[BASELINE_FRAME]
    _, height, width, component_count = struct.unpack_from(">BHHB", content, frame_offset)
    (interval,) = struct.unpack_from(">H", content, offsets[RESTART_INTERVAL])
    if not interval or width * height < MIN_PIXELS or not component_count == content[offsets[START_OF_SCAN]] == 3:
        return None
    samplings = content[frame_offset + 7 : frame_offset + 15 : 3]
    block_width, block_height = 8 * max(s >> 4 for s in samplings), 8 * max(s & 15 for s in samplings)
    column_count, row_count = math.ceil(width / block_width), math.ceil(height / block_height)
    blocks_per_unit = math.lcm(interval, column_count)
    if column_count * row_count < MIN_UNIT_COUNT * blocks_per_unit:
        return None

    scan, restart_count = np.frombuffer(content, np.uint8, offset=offset), (column_count * row_count - 1) // interval
    markers = np.flatnonzero(scan[:-1] == 0xFF)
    markers = markers[scan[markers + 1] != 0][: restart_count + 1]  # a zero follows each 0xFF of the data
    if not np.array_equal(scan[markers + 1], [*_list_restart_markers(restart_count), END_OF_IMAGE]):
        return None
    unit_height, intervals_per_unit = blocks_per_unit // column_count * block_height, blocks_per_unit // interval
    header, boundaries = content[:offset], np.r_[-2, markers]
    return _Layout(header, frame_offset + 1, width, height, unit_height, intervals_per_unit, scan, boundaries)


def _list_restart_markers(count: int) -> np.ndarray:
    return FIRST_RESTART + np.arange(count) % 8
