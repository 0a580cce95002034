"""Converts the frames of an open Pillow image to upright 8-bit arrays."""

from collections.abc import Generator, Iterator
from dataclasses import dataclass

import numpy as np
from PIL import Image

from a4d.errors import ImageError
from a4d.image.arrays import Pixels
from a4d.image.jpeg_bands import MapParts
from a4d.image.metadata import ORIENTATION_TAG, read_orientation
from a4d.image.truncation import load_untruncated

BITS_TAG, PHOTOMETRIC_TAG, SAMPLE_FORMAT_TAG = 258, 262, 339
SIGNED = 2
# For each EXIF orientation, the stored axes to reverse. From 5, rows and columns are then swapped.
FLIPPED_AXES = {2: (1,), 3: (0, 1), 4: (0,), 5: (), 6: (0,), 7: (0, 1), 8: (1,)}
BAND_PIXELS = 1 << 18


@dataclass(frozen=True)
class DecodeOptions:
    keep_alpha: bool = False
    include_clipped: bool = False
    map_parts: MapParts = map


def iterate_frames(
    image: Image.Image, frame_count: int, options: DecodeOptions, orientation: int | None = None
) -> Generator[Pixels, None, None]:
    """Yield each frame. Without `orientation`, the image's own metadata gives it."""
    for index in range(frame_count):
        if frame_count > 1:
            image.seek(index)
        load_untruncated(image)
        mode = "RGBA" if options.keep_alpha and image.has_transparency_data else "RGB"
        for converted in _convert_to_8bit(image, options.include_clipped):
            pixels = _copy_to_array(converted, mode)
            yield apply_orientation(pixels, _read_image_orientation(image) if orientation is None else orientation)


def apply_orientation(pixels: Pixels, orientation: int) -> Pixels:
    """Return an upright view of `pixels`, without a copy."""
    if orientation not in FLIPPED_AXES:
        return pixels
    flipped = np.flip(pixels, FLIPPED_AXES[orientation])
    return flipped.swapaxes(0, 1) if orientation >= 5 else flipped


def _read_image_orientation(image: Image.Image) -> int:
    try:
        orientation = image.getexif().get(ORIENTATION_TAG, 1)
    except Exception:  # Pillow's parser raises nearly every type on malformed tags
        return read_orientation(image.info)
    return orientation if isinstance(orientation, int) else 1


def _copy_to_array(image: Image.Image, mode: str) -> Pixels:
    """Convert one band of rows at a time: converting a whole frame would hold three more copies of it."""
    width, height = image.size
    pixels, band_height = np.empty((height, width, len(mode)), np.uint8), max(BAND_PIXELS // width, 1)
    for top in range(0, height, band_height):
        band = image if band_height >= height else image.crop((0, top, width, min(top + band_height, height)))
        pixels[top : top + band_height] = np.asarray(band if band.mode == mode else band.convert(mode))
    return pixels


def _convert_to_8bit(image: Image.Image, include_clipped: bool) -> Iterator[Image.Image]:
    """Pillow scales 16-bit colour images itself. Viewers scale 16-bit grey ones too, but `convert` clips them."""
    tiff_tags = getattr(image, "tag_v2", {})
    if image.mode in ("I", "F") or SIGNED in tiff_tags.get(SAMPLE_FORMAT_TAG, ()):
        raise ImageError("its 32-bit or signed pixels have no stated range; save it with 8 or 16 bits")
    if not image.mode.startswith("I;16"):
        yield image
        return
    max_value = 2 ** tiff_tags.get(BITS_TAG, (16,))[0] - 1
    levels = np.rint(np.arange(65536) * 255 / max_value).clip(0, 255).astype(np.uint8)
    if tiff_tags.get(PHOTOMETRIC_TAG) == 0:  # zero is white
        levels = 255 - levels
    samples, tables = np.asarray(image), [levels]
    if include_clipped and samples.min() < 255:  # otherwise the clipped frame is plain white
        tables.append(np.arange(65536).clip(0, 255).astype(np.uint8))
    for table in tables:
        if (transparent := image.info.get("transparency")) is None:
            yield Image.fromarray(table[samples])
        else:
            yield Image.fromarray(np.dstack([table[samples], np.uint8(255) * (samples != transparent)]))
