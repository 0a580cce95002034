"""Resizes a frame of any size to the 224×224 pixels that CLIP takes."""

from collections.abc import Callable, Iterable
from contextlib import closing
from functools import partial

import numpy as np
from cykooz_resizer import FilterType, ImageData, PixelType, ResizeAlg, ResizeOptions, Resizer
from PIL import Image

from a4d.image.arrays import Pixels, copy_pixels, to_pil_image
from a4d.image.decode import Source, decode_frames

SIZE = 224
RESIZE_MODES = ("squash", "crop")
BICUBIC = ResizeOptions(ResizeAlg.convolution(FilterType.catmull_rom), use_alpha=False)
STRIP_BYTES = 1 << 20  # the resizer copies its input, which is cheap while a strip fits in cache
STRIP_ALIGNMENT = 32  # in pixels: the resizer is slower on the remainder of a row
MapStrips = Callable[[Callable[[Pixels], Pixels], list[Pixels]], Iterable[Pixels]]  # `map`, or a thread pool's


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


def resize_with_simd(frame: Pixels, mode: str, map_strips: MapStrips = map) -> Pixels:
    """Apply the same filter with 16-bit weights, always to the columns first. It is about four times as fast."""
    width, height, left, top = plan_resize(frame.shape[1], frame.shape[0], mode)
    shortened = _resample_axis(frame, 0, height, map_strips)[top : top + SIZE]
    return _resample_axis(shortened, 1, width, map_strips)[:, left : left + SIZE]


def read_first_frame(source: Source, mode: str = "squash", size: int = SIZE) -> Pixels:
    """Return the first frame's RGB channels, resized to size×size by Pillow."""
    with closing(decode_frames(source)) as frames:
        return resize_with_pillow(next(frames), mode, size)


def compute_pixel_digest(pixels: Pixels) -> str:
    """Return a 48-bit hash of a resized frame, which identifies a calibration image."""
    import hashlib  # slow to import, and scoring does not need it

    return hashlib.sha256(pixels.tobytes()).hexdigest()[:12]


def _resample_axis(pixels: Pixels, axis: int, length: int, map_strips: MapStrips) -> Pixels:
    """A flipped, transposed or BGR view is resampled in its memory order, which gives the same values."""
    if pixels.shape[axis] == length:
        return pixels
    if flipped := tuple(index for index, stride in enumerate(pixels.strides) if stride < 0):
        return np.flip(_resample_axis(np.flip(pixels, flipped), axis, length, map_strips), flipped)
    if pixels.strides[0] < pixels.strides[1]:
        return _resample_axis(pixels.swapaxes(0, 1), 1 - axis, length, map_strips).swapaxes(0, 1)
    if pixels.size < 2 * STRIP_BYTES:
        return _resample_strip(pixels, axis, length)
    strip_width = STRIP_ALIGNMENT * max(STRIP_BYTES // (3 * STRIP_ALIGNMENT * pixels.shape[axis]), 1)
    strips = np.split(pixels, range(strip_width, pixels.shape[1 - axis], strip_width), 1 - axis)
    return np.concatenate(list(map_strips(partial(_resample_strip, axis=axis, length=length), strips)), 1 - axis)


def _resample_strip(strip: Pixels, axis: int, length: int) -> Pixels:
    height, width = strip.shape[:2]
    if strip.strides[1:] != (3, 1):
        copy_pixels(strip, strip := np.empty(strip.shape, np.uint8))
    rows = strip.reshape(height, -1).view(f"V{3 * width}")  # so that tobytes copies a row at a time, not a byte
    source = ImageData(width, height, PixelType.U8x3, rows.tobytes())
    height, width = (length, width) if axis == 0 else (height, length)
    Resizer().resize(source, target := ImageData(width, height, PixelType.U8x3), BICUBIC)
    return np.frombuffer(target.get_buffer(), np.uint8, height * width * 3).reshape(height, width, 3)
