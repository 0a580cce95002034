"""Reduces a frame by whole factors: each output is the mean of a box of pixels, with halves rounded up."""

from collections.abc import Callable, Iterable
from functools import partial

import numpy as np
from PIL import Image

from a4d.image.arrays import Pixels, copy_pixels, to_pil_image

MapStrips = Callable[[Callable[[Pixels], Pixels], list[Pixels]], Iterable[Pixels]]  # `map`, or a thread pool's
STRIP_BYTES = 1 << 20  # a strip's sums stay in cache
MAX_UINT16_AREA = 256  # the sum of a box of this many pixels, with its rounding term, fits in 16 bits
FLIPS = (Image.Transpose.FLIP_TOP_BOTTOM, Image.Transpose.FLIP_LEFT_RIGHT)


def reduce_boxes(frame: Pixels, box_width: int, box_height: int, map_strips: MapStrips = map) -> Image.Image:
    """The sides of `frame` are multiples of the box's. A flipped, transposed or BGR view is read in memory order."""
    if box_width == box_height == 1:
        return to_pil_image(frame)
    for axis, flip in enumerate(FLIPS):
        if frame.strides[axis] < 0:
            return reduce_boxes(np.flip(frame, axis), box_width, box_height, map_strips).transpose(flip)
    if frame.strides[0] < frame.strides[1]:
        transposed = reduce_boxes(frame.swapaxes(0, 1), box_height, box_width, map_strips)
        return transposed.transpose(Image.Transpose.TRANSPOSE)
    frame, raw_mode = (frame[..., ::-1], "BGRX") if frame.strides[2] < 0 else (frame, "RGBX")
    reduce_strip = partial(_reduce_strip, box_width=box_width, box_height=box_height)
    strip_height = box_height * max(STRIP_BYTES // frame[:box_height].size, 1)
    if len(frame) < 2 * strip_height:
        reduced = reduce_strip(frame)
    else:
        strips = np.split(frame, range(strip_height, len(frame), strip_height))
        reduced = np.concatenate(list(map_strips(reduce_strip, strips)))
    return Image.frombytes("RGB", reduced.shape[1::-1], reduced.data, "raw", raw_mode)


def _reduce_strip(strip: Pixels, box_width: int, box_height: int) -> Pixels:
    """Return four channels, as Pillow stores them. The fourth has no meaning."""
    if strip.strides[1:] != (3, 1):
        copy_pixels(strip, strip := np.empty(strip.shape, np.uint8))
    height, width, area = len(strip) // box_height, strip.shape[1] // box_width, box_width * box_height
    rows = strip.reshape(height, box_height, -1)
    if area > MAX_UINT16_AREA:
        sums = np.zeros((height, width, 4), np.uint32)
        sums[..., :3] = rows.sum(1, np.uint32).reshape(height, width, box_width, 3).sum(2)
    else:
        values = np.empty(height * rows.shape[2] + 1, "<u2")
        column_sums = values[:-1].reshape(height, -1)
        column_sums[...] = rows[:, 0]
        for index in range(1, box_height):
            column_sums += rows[:, index]
        # numpy is slow on an inner axis of length 3, so a pixel's three sums and the next are added as one uint64.
        columns = np.ndarray((box_width, height * width), "<u8", values, strides=(6, 6 * box_width))
        totals = columns[0].copy()
        for column in columns[1:]:
            totals += column
        sums = totals.view("<u2").reshape(height, width, 4)
    sums += area // 2
    sums //= area
    return sums.astype(np.uint8)
