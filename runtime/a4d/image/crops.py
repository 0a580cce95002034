"""The grid of unresampled crops that is scored beside the resized view. docs/file-format.md specifies it."""

from collections.abc import Sequence

import numpy as np

from a4d.image.arrays import copy_pixels
from a4d.image.resize import SIZE

CROP_SIZE = 56
CROPS_PER_STRIP = SIZE // CROP_SIZE
ALIGNMENT = 8  # origins stay on JPEG's block grid
MAX_PITCH = SIZE - CROP_SIZE  # so that every 224-pixel square contains a whole crop
MIN_LONG_SIDE_CROPS, MIN_SHORT_SIDE_CROPS = 4, 2  # they fill two strips
MAX_CROPS_PER_VIEW = 512  # bounds the memory of one inference
MAX_VIEW_HEIGHT = SIZE + MAX_CROPS_PER_VIEW // CROPS_PER_STRIP * CROP_SIZE

Origin = tuple[int, int]  # left, top


def list_crop_origins(width: int, height: int) -> list[Origin]:
    """Return the grid in row-major order. A 224×224 frame has no crops, since its resized view is unresampled."""
    if (width, height) == (SIZE, SIZE):
        return []
    is_wide = width >= height
    lefts, tops = _list_axis_origins(width, is_wide), _list_axis_origins(height, not is_wide)
    return [(left, top) for top in tops for left in lefts]


def compute_view_height(crop_count: int) -> int:
    return SIZE + _divide_rounding_up(crop_count, CROPS_PER_STRIP) * CROP_SIZE


def copy_crops(frame: np.ndarray, origins: Sequence[Origin], strips: np.ndarray) -> None:
    """Fill `strips`, the rows of a view below its resized frame. Unused slots are zero, which the graph ignores."""
    if not origins:
        return
    if min(frame.shape[:2]) < CROP_SIZE:
        frame = np.pad(frame, [*((0, max(CROP_SIZE - side, 0)) for side in frame.shape[:2]), (0, 0)], "symmetric")
    # numpy copies pixels whose channels are reversed one byte at a time, so they are reversed once, at the end.
    channel_step = -1 if frame.strides[2] < 0 else 1
    frame, target = frame[..., ::channel_step], strips if channel_step == 1 else np.empty_like(strips)
    slots = target.reshape(-1, CROP_SIZE, CROPS_PER_STRIP, CROP_SIZE, frame.shape[2]).swapaxes(1, 2)
    slots[-1] = 0
    for index, (left, top) in enumerate(origins):
        copy_pixels(frame[top : top + CROP_SIZE, left : left + CROP_SIZE], slots[divmod(index, CROPS_PER_STRIP)])
    if target is not strips:
        copy_pixels(target[..., ::-1], strips)


def split_origins(origins: list[Origin]) -> list[list[Origin]]:
    """Interleave `origins` into groups of at most MAX_CROPS_PER_VIEW, so that each group spans the whole frame."""
    group_count = max(_divide_rounding_up(len(origins), MAX_CROPS_PER_VIEW), 1)
    return [origins[index::group_count] for index in range(group_count)]


def count_tiles(view_height: int) -> int:
    """Return the number of 56×56 tiles in a view: 16 for the resized image, and one for each crop slot."""
    return view_height // CROP_SIZE * CROPS_PER_STRIP


def _list_axis_origins(side: int, is_long_side: bool) -> list[int]:
    last_block = max(side - CROP_SIZE, 0) // ALIGNMENT
    # The outermost crops may be up to MAX_PITCH from the edges.
    count_for_pitch = _divide_rounding_up(side - SIZE + ALIGNMENT - 1, MAX_PITCH)
    min_count = MIN_LONG_SIDE_CROPS if is_long_side else MIN_SHORT_SIDE_CROPS
    count_for_coverage = min(min_count, _divide_rounding_up(side, CROP_SIZE))
    count = min(max(count_for_pitch, count_for_coverage), last_block + 1)
    extent = min(last_block, (count - 1) * MAX_PITCH // ALIGNMENT)
    margin = _divide_rounding_up(last_block - extent, 2)
    return [ALIGNMENT * (margin + index * extent // max(count - 1, 1)) for index in range(count)]


def _divide_rounding_up(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)
