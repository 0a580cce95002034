"""The frames and files that a benchmark scores."""

import io
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image

from a4d.errors import A4dError, ImageError
from a4d.image.arrays import Pixels
from a4d.image.decode import read_native_frame
from a4d.image.limits import Size

MAX_FILES, SYNTHETIC_FILE_COUNT, SYNTHETIC_SIZE = 128, 32, (500, 375)
JPEG_QUALITY = 90


def select_files(files: Sequence[str], directory: Path) -> list[str]:
    """Return the readable `files` or, if none are given, synthetic JPEGs written to `directory`."""
    readable = []
    for file in files[:MAX_FILES]:
        with suppress(ImageError):
            read_native_frame(file)
            readable.append(str(Path(file).absolute()))
    if files and not readable:
        raise A4dError("none of the files to time could be read")
    for seed in range(0 if files else SYNTHETIC_FILE_COUNT):
        (path := directory / f"synthetic-{seed}.jpg").write_bytes(encode_jpeg(_make_synthetic_photo(seed)))
        readable.append(str(path))
    return readable


def make_frame(file: str, size: Size) -> Pixels:
    """Mirror an image to `size`. Enlarging it would remove the detail that a decoder spends its time on."""
    pixels = read_native_frame(file)[: size[1], : size[0]]
    padding = [(0, size[1] - pixels.shape[0]), (0, size[0] - pixels.shape[1]), (0, 0)]
    return np.ascontiguousarray(np.pad(pixels, padding, "symmetric"))


def encode_jpeg(pixels: Pixels) -> bytes:
    Image.fromarray(pixels).save(buffer := io.BytesIO(), "JPEG", quality=JPEG_QUALITY)
    return buffer.getvalue()


def _make_synthetic_photo(seed: int) -> Pixels:
    """Noise with a photo's spectrum, which compresses about as a photo does."""
    rng, (width, height) = np.random.default_rng(seed), SYNTHETIC_SIZE
    frequencies = np.hypot(np.fft.fftfreq(height)[:, None], np.fft.rfftfreq(width)) + 0.004
    planes = np.fft.irfft2(np.fft.rfft2(rng.standard_normal((3, height, width))) / frequencies**1.3, (height, width))
    colours = np.moveaxis(planes[:1] + 0.3 * planes, 0, 2)
    return (128 + 50 * colours / colours.std()).clip(0, 255).astype(np.uint8)
