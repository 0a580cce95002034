"""Resizes a frame of any size to the 224×224 pixels that CLIP takes."""

from contextlib import closing
from typing import Literal

import numpy as np
from PIL import Image

from a4d.image.arrays import Pixels, to_pil_image
from a4d.image.box import MapStrips, reduce_boxes
from a4d.image.decode import Source, decode_frames
from a4d.image.fixed_point import resample_columns

SIZE = 224
RESIZE_MODES = ("squash", "crop")
Resizer = Literal["pillow", "fixed_point", "box"]


def resize_frame(frame: Pixels, mode: str, resizer: Resizer, map_strips: MapStrips = map) -> Pixels:
    """Return 224×224×3 pixels, which may be `frame` itself."""
    if frame.shape[:2] == (SIZE, SIZE):
        return frame
    if resizer == "box":
        return resize_with_boxes(frame, mode, map_strips)
    return resize_with_pillow(frame, mode) if resizer == "pillow" else resize_in_fixed_point(frame, mode)


def plan_resize(width: int, height: int, mode: str, size: int = SIZE) -> tuple[int, int, int, int]:
    """Return the width and height to scale a frame to, and the left and top of the size×size square to keep."""
    if mode == "squash":
        return size, size, 0, 0
    width, height = (int(size * side / min(width, height)) for side in (width, height))
    return width, height, round((width - size) / 2), round((height - size) / 2)


def resize_with_pillow(frame: Pixels, mode: str, size: int = SIZE) -> Pixels:
    """Apply Pillow's plain bicubic filter, as CLIP's own preprocessing does."""
    width, height, left, top = plan_resize(frame.shape[1], frame.shape[0], mode, size)
    scaled = to_pil_image(frame).resize((width, height), Image.Resampling.BICUBIC)
    return np.asarray(scaled.crop((left, top, left + size, top + size)))


def compute_resize_matrix(length: int, scaled_length: int, resampling: Image.Resampling) -> np.ndarray:
    """Return the scaled_length×length weights of a Pillow filter, by resizing an identity matrix."""
    return np.asarray(Image.fromarray(np.eye(length, dtype=np.float32)).resize((length, scaled_length), resampling))


def resize_in_fixed_point(frame: Pixels, mode: str) -> Pixels:
    """Apply the same filter with 16-bit weights, always to the columns first, as format 2 does."""
    width, height, left, top = plan_resize(frame.shape[1], frame.shape[0], mode)
    shortened = resample_columns(frame, height, top, SIZE)
    return resample_columns(shortened.swapaxes(0, 1), width, left, SIZE).swapaxes(0, 1)


def plan_boxes(width: int, height: int, mode: str) -> list[tuple[int, int, int]]:
    """Return the start, length and count of the boxes, vertically and then horizontally. They are centred."""
    axes = []
    for side in (height, width):
        extent = side if mode == "squash" else min(width, height)
        box_length = max(extent // SIZE, 1)
        axes.append(((side - extent + extent % box_length) // 2, box_length, extent // box_length))
    return axes


def resize_with_boxes(frame: Pixels, mode: str, map_strips: MapStrips = map) -> Pixels:
    """Average boxes of pixels until each side is under 448, and then apply Pillow's bicubic filter."""
    height, width = frame.shape[:2]
    (top, box_height, row_count), (left, box_width, column_count) = plan_boxes(width, height, mode)
    covered = frame[top : top + box_height * row_count, left : left + box_width * column_count]
    reduced = reduce_boxes(covered, box_width, box_height, map_strips)
    return np.asarray(reduced.resize((SIZE, SIZE), Image.Resampling.BICUBIC))


def read_first_frame(source: Source, mode: str = "squash", size: int = SIZE) -> Pixels:
    """Return the first frame's RGB channels, resized to size×size by Pillow."""
    with closing(decode_frames(source)) as frames:
        return resize_with_pillow(next(frames), mode, size)


def compute_pixel_digest(pixels: Pixels) -> str:
    """Return a 48-bit hash of a resized frame, which identifies a calibration image."""
    import hashlib  # slow to import, and scoring does not need it

    return hashlib.sha256(pixels.tobytes()).hexdigest()[:12]
