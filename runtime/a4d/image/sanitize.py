"""Removes perturbations that are too faint to detect: bounded smoothing, recompression and a random warp."""

import math
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass

import numpy as np
import simplejpeg
from PIL import Image

from a4d.image.arrays import Pixels
from a4d.image.decode import Source, decode_frames
from a4d.image.limits import DEFAULT_ADMISSION, Admission

DEFAULT_STRENGTH, MAX_STRENGTH = 1.0, 3.0
SMOOTHING_LEVELS = 5  # the largest change of a pixel by smoothing, at strength 1
SMOOTHING_STEPS, SMOOTHING_RADIUS = (1, 1, 2, 2), 3  # sums of pairs at these distances give the kernel 1 2 3 4 3 2 1
# A displacement of MIN_DISPLACEMENT pixels moves the pixels of a scaling attack out of the resize filter's support.
MIN_DISPLACEMENT, DISPLACEMENT_RANGE = 1.25, 1.5
KNOT_SPACING = 24
WEIGHT_BITS = 8
BAND_VALUE_COUNT = 1 << 16  # the temporaries of one band fit in the L2 cache
MIN_BAND_HEIGHT = 8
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
            pixels = _smooth_within_bound(_flatten_alpha(frame), math.ceil(SMOOTHING_LEVELS * strength))
            if strength > DEFAULT_STRENGTH:  # up to there, JPEG costs more accuracy than it undoes attacks
                _recompress_in_place(pixels, quality=round(120 - 25 * strength))
            yield _warp(pixels, rows, columns)


def check_strength(strength: float) -> None:
    if not 0 < strength <= MAX_STRENGTH:
        raise ValueError(f"{strength=} must be above 0 and at most {MAX_STRENGTH:g}")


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


def _iterate_bands(height: int, width: int) -> Iterator[slice]:
    band_height = max(BAND_VALUE_COUNT // (3 * width), MIN_BAND_HEIGHT)
    return (slice(top, top + band_height) for top in range(0, height, band_height))


def _smooth_within_bound(frame: Pixels, max_change: int) -> Pixels:
    """Move each value toward a blurred copy by at most `max_change`, which removes faint noise and keeps edges."""
    height, width = frame.shape[:2]
    padded = np.pad(frame, [(SMOOTHING_RADIUS,) * 2, (SMOOTHING_RADIUS,) * 2, (0, 0)], "edge")
    padded, target = padded.reshape(len(padded), -1), np.empty((height, 3 * width), np.uint8)
    for band in _iterate_bands(height, width):
        values = blurred = padded[band.start : band.stop + 2 * SMOOTHING_RADIUS].astype(np.uint16)
        for step in SMOOTHING_STEPS:
            blurred = blurred[step:] + blurred[:-step]
        for step in SMOOTHING_STEPS:
            blurred = blurred[:, 3 * step :] + blurred[:, : -3 * step]
        blurred += 128
        blurred >>= 8
        original = values[SMOOTHING_RADIUS:-SMOOTHING_RADIUS, 3 * SMOOTHING_RADIUS : -3 * SMOOTHING_RADIUS]
        blurred -= original
        change = blurred.view(np.int16)  # the subtraction wraps around
        np.clip(change, np.int16(-max_change), np.int16(max_change), out=change)
        target[band] = np.add(blurred, original, out=blurred)
    return target.reshape(height, width, 3)


def _recompress_in_place(pixels: Pixels, quality: int) -> None:
    for top in range(0, pixels.shape[0], MAX_JPEG_SIDE):
        for left in range(0, pixels.shape[1], MAX_JPEG_SIDE):
            tile = pixels[top : top + MAX_JPEG_SIDE, left : left + MAX_JPEG_SIDE]
            encoded = simplejpeg.encode_jpeg(np.ascontiguousarray(tile), quality, colorsubsampling="420")
            tile[...] = simplejpeg.decode_jpeg(encoded)


def _warp(frame: Pixels, rows: Resampling, columns: Resampling) -> Pixels:
    height, width = frame.shape[:2]
    source, target = frame.reshape(height, -1), np.empty((height, 3 * width), np.uint8)
    taps, one = _list_taps(columns), 2**WEIGHT_BITS
    for band in _iterate_bands(height, width):
        blended, lower = (source[indices[band]].astype(np.uint16) for indices in (rows.indices, rows.next_indices))
        blended *= one - rows.next_weights[band, None]
        lower *= rows.next_weights[band, None]
        blended += lower
        blended += one // 2
        blended >>= WEIGHT_BITS
        total = np.full_like(blended, one // 2)
        for inputs, outputs, weights in taps:
            total[:, outputs] += blended[:, inputs] * weights
        total >>= WEIGHT_BITS
        target[band] = total
    return target.reshape(height, width, 3)


def _list_taps(columns: Resampling) -> list[tuple[slice, slice, np.ndarray]]:
    """Return the inputs, outputs and weights of each offset in an RGB row. Slices are much faster than a gather."""
    width = len(columns.indices)
    offsets, next_offsets = columns.indices - np.arange(width), columns.next_indices - np.arange(width)
    taps = []
    for offset in range(offsets.min(), next_offsets.max() + 1):
        weights = (offsets == offset) * (2**WEIGHT_BITS - columns.next_weights)
        weights += (next_offsets == offset) * columns.next_weights
        start, stop = 3 * max(-offset, 0), 3 * (width - max(offset, 0))
        taps.append((slice(start + 3 * offset, stop + 3 * offset), slice(start, stop), weights.repeat(3)[start:stop]))
    return taps
