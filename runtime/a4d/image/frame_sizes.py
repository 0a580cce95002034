"""The size of each frame of an image, found without decoding any."""

from contextlib import suppress
from itertools import islice
from typing import IO

from PIL import Image, ImageSequence

from a4d.errors import ImageError
from a4d.image.limits import Size
from a4d.image.metadata import TRUNCATED

SUBFILE_TYPE_TAG, SUB_IMAGES_TAG, DNG_TAG = 254, 330, 50706


def read_frame_sizes(image: Image.Image, max_frames: int) -> list[Size]:
    """Return each frame's size. Counting stops one frame above `max_frames`."""
    if image.format == "MPO":  # the other images are previews, depth maps and gain maps
        return [image.size]
    if image.format == "TIFF":
        return _read_tiff_page_sizes(image, max_frames)
    if image.format == "HEIF":  # its images may differ in size
        return [frame.size for frame in islice(ImageSequence.Iterator(image), max_frames + 1)]
    if image.format == "GIF" and (file := getattr(image, "_fp", None)):
        return _read_gif_frame_sizes(file, image.size, max_frames)
    return [image.size] * min(getattr(image, "n_frames", 1), max_frames + 1)


def _read_tiff_page_sizes(image: Image.Image, max_frames: int) -> list[Size]:
    sizes = []
    with suppress(EOFError):
        for page in range(max_frames + 1):
            image.seek(page)
            tags = getattr(image, "tag_v2", {})
            if DNG_TAG in tags or (SUB_IMAGES_TAG in tags and tags.get(SUBFILE_TYPE_TAG, 0) & 1):
                raise ImageError("it is a camera RAW file, of which only a preview can be read; develop it first")
            sizes.append(image.size)
    return sizes


def _read_gif_frame_sizes(file: IO[bytes], canvas: Size, max_frames: int) -> list[Size]:
    """Pillow counts a GIF's frames without bound, misses a truncation between two, and lets any enlarge the canvas."""

    def read_exactly(count: int) -> bytes:
        if len(data := file.read(count)) < count:
            raise ImageError(TRUNCATED)
        return data

    def skip_palette(flags: int) -> None:
        read_exactly(3 << ((flags & 7) + 1) if flags & 0x80 else 0)

    sizes: list[Size] = []
    file.seek(0)
    skip_palette(read_exactly(13)[10])
    while len(sizes) <= max_frames and (block := read_exactly(1)) != b";":
        if block == b",":
            left, top, width, height = (int.from_bytes(read_exactly(2), "little") for _ in range(4))
            canvas = max(canvas[0], left + width), max(canvas[1], top + height)
            sizes.append(canvas)
            skip_palette(read_exactly(1)[0])
        elif block != b"!":
            continue
        read_exactly(1)
        while length := read_exactly(1)[0]:
            read_exactly(length)
    return sizes
