"""A randomized resample and recompression that removes perturbations too faint to detect."""

from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass

import numpy as np
import simplejpeg
from PIL import Image

from a4d.image.arrays import Pixels
from a4d.image.decode import Source, decode_frames
from a4d.image.limits import DEFAULT_ADMISSION, Admission

DEFAULT_STRENGTH, MAX_STRENGTH = 1.0, 3.0
# A displacement of MIN_DISPLACEMENT pixels moves the pixels of a scaling attack out of the resize filter's support.
MIN_DISPLACEMENT, DISPLACEMENT_RANGE = 1.25, 1.5
KNOT_SPACING = 24
WEIGHT_BITS = 8
BAND_BYTES = 1 << 17  # the temporaries of one band fit in the L2 cache
MAX_JPEG_SIDE = 65_488  # the largest multiple of 16 that libjpeg encodes


@dataclass(frozen=True)
class Resampling:
    """Linear interpolation on one axis: output `i` blends the inputs `indices[i]` and `next_indices[i]`."""

    indices: np.ndarray
    next_indices: np.ndarray
    next_weights: np.ndarray  # uint16, in units of 2**-WEIGHT_BITS


def sanitize(image: Source, strength: float = DEFAULT_STRENGTH, *, seed: int | None = None) -> Pixels:
    """Remove faint perturbations and scaling attacks from an image that passed, or was only just flagged.

    It does not remove a strong attack, and it can make one pass a second scoring. Score first, then sanitize.

    Args:
        image: Anything that `Detector.score` takes. Of a file with several frames, only the first is returned.
        strength: Above 0 and at most 3. A higher value removes more attacks, and costs more accuracy.
        seed: Makes the result repeatable. Leave it unset in production: an attacker can optimize against a known seed.

    Returns:
        A new uint8 H×W×3 RGB array of the upright image's size, with any transparency flattened onto white.

    Raises:
        ImageError: The image cannot be read, or exceeds the default `Limits`.
        ValueError: `strength` is out of range.
    """
    with closing(sanitize_frames(image, strength, seed=seed)) as frames:
        return next(frames)


def sanitize_frames(
    image: Source,
    strength: float = DEFAULT_STRENGTH,
    *,
    seed: int | None = None,
    admission: Admission = DEFAULT_ADMISSION,
) -> Generator[Pixels, None, None]:
    """Yield what `sanitize` returns, for every frame or page of `image`."""
    check_strength(strength)
    rng = np.random.default_rng(seed)
    with closing(decode_frames(image, True, admission)) as frames:
        for frame in frames:
            rows, columns = sample_warp(frame.shape[0], frame.shape[1], strength, rng)
            yield _recompress(_warp(_flatten_alpha(frame), rows, columns), compute_jpeg_quality(strength))


def check_strength(strength: float) -> None:
    if not 0 < strength <= MAX_STRENGTH:
        raise ValueError(f"{strength=} must be above 0 and at most {MAX_STRENGTH:g}")


def compute_jpeg_quality(strength: float) -> int:
    return round(95 - 20 * strength)


def sample_warp(height: int, width: int, strength: float, rng: np.random.Generator) -> tuple[Resampling, Resampling]:
    return _sample_resampling(height, strength, rng), _sample_resampling(width, strength, rng)


def _sample_resampling(length: int, strength: float, rng: np.random.Generator) -> Resampling:
    """Draw a piecewise-linear displacement of one axis. It is zero at both ends, so that no content is cropped."""
    knots = np.linspace(0, length - 1, max(length // KNOT_SPACING, 2) + 1)
    displacements = rng.choice([-1, 1]) * (MIN_DISPLACEMENT + DISPLACEMENT_RANGE * strength * rng.random(len(knots)))
    displacements[[0, -1]] = 0
    outputs = np.arange(length)
    positions = (outputs + np.interp(outputs, knots, displacements)).clip(0, length - 1)
    indices = positions.astype(np.intp)
    weights = np.rint((positions - indices) * 2**WEIGHT_BITS).astype(np.uint16)
    return Resampling(indices, np.minimum(indices + 1, length - 1), weights)


def _flatten_alpha(frame: Pixels) -> Pixels:
    if frame.shape[2] == 3:
        return frame
    foreground = Image.fromarray(frame)
    (composite := Image.new("RGB", foreground.size, "white")).paste(foreground, mask=foreground)
    return np.asarray(composite)


def _warp(frame: Pixels, rows: Resampling, columns: Resampling) -> Pixels:
    height, width = frame.shape[:2]
    source, target = np.ascontiguousarray(frame).reshape(height, -1), np.empty((height, 3 * width), np.uint8)
    left, right = ((3 * indices[:, None] + np.arange(3)).ravel() for indices in (columns.indices, columns.next_indices))
    right_weights = columns.next_weights.repeat(3)
    band_height = max(BAND_BYTES // (3 * width), 1)
    for top in range(0, height, band_height):
        band = slice(top, top + band_height)
        blended = _blend(source[rows.indices[band]], source[rows.next_indices[band]], rows.next_weights[band, None])
        target[band] = _blend(blended.take(left, 1, mode="wrap"), blended.take(right, 1, mode="wrap"), right_weights)
    return target.reshape(height, width, 3)


def _blend(first: np.ndarray, second: np.ndarray, second_weights: np.ndarray) -> np.ndarray:
    total = first * (2**WEIGHT_BITS - second_weights)
    total += second * second_weights
    total += 2 ** (WEIGHT_BITS - 1)
    total >>= WEIGHT_BITS
    return total


def _recompress(pixels: Pixels, quality: int) -> Pixels:
    """Replace `pixels` by their JPEG round trip, in place."""
    for top in range(0, pixels.shape[0], MAX_JPEG_SIDE):
        for left in range(0, pixels.shape[1], MAX_JPEG_SIDE):
            tile = pixels[top : top + MAX_JPEG_SIDE, left : left + MAX_JPEG_SIDE]
            encoded = simplejpeg.encode_jpeg(np.ascontiguousarray(tile), quality, colorsubsampling="420")
            tile[...] = simplejpeg.decode_jpeg(encoded)
    return pixels
