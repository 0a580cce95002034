"""Draws the three images of a gallery entry."""

from contextlib import closing
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

from a4d.detector import Detector
from a4d.explain import compute_heat_map
from a4d.image.arrays import Pixels
from a4d.image.decode import Source, decode_frames
from a4d.image.views import remove_alpha

PREVIEW_SIZE = 192
RESIDUAL_BLUR_RADIUS, RESIDUAL_GAIN = 2, 6  # fixed, so that the residuals of two images are comparable
OUTLINE_COLOUR = (255, 210, 0)


@dataclass(frozen=True)
class Previews:
    thumbnail: Image.Image  # with the region outlined
    region: Image.Image  # the most suspicious pixels, not resampled
    residual: Image.Image  # the region minus its blur, amplified around mid-grey
    frame_size: tuple[int, int]


def draw_previews(detector: Detector, source: Source) -> Previews:
    pixels = _select_frame(detector, source)
    frame = Image.fromarray(pixels)
    box = _locate_region(compute_heat_map(detector, pixels), frame.size)
    region = frame.crop(box)
    difference = np.asarray(region, np.int16) - np.asarray(
        region.filter(ImageFilter.GaussianBlur(RESIDUAL_BLUR_RADIUS))
    )
    residual = Image.fromarray((128 + RESIDUAL_GAIN * difference).clip(0, 255).astype(np.uint8))
    frame_size = frame.size
    frame.thumbnail((PREVIEW_SIZE, PREVIEW_SIZE))
    left, top, right, bottom = (edge * frame.width / frame_size[0] for edge in box)
    ImageDraw.Draw(frame).rectangle((left, top, max(right - 1, left), max(bottom - 1, top)), outline=OUTLINE_COLOUR)
    return Previews(frame, region, residual, frame_size)


def _select_frame(detector: Detector, source: Source) -> Pixels:
    """Return the highest-scoring frame, page or alpha composite. A single one is not scored."""
    with closing(decode_frames(source, keep_alpha=True)) as frames:
        candidates = (np.array(opaque) for frame in frames for opaque in remove_alpha(frame))
        best, best_score = next(candidates), None
        for candidate in candidates:
            best_score = detector.score(best).score if best_score is None else best_score
            if (score := detector.score(candidate).score) > best_score:
                best, best_score = candidate, score
        return best


def _locate_region(heat_map: np.ndarray | None, frame_size: tuple[int, int]) -> tuple[int, int, int, int]:
    """Centre the region on the map's peak or, for a method without a map, on the frame."""
    centre = (0.5, 0.5)
    if heat_map is not None:
        peaks = np.argwhere(heat_map == heat_map.max())  # a crop's score is constant over an area around the crop
        row, column = peaks[np.square(peaks - peaks.mean(0)).sum(1).argmin()]
        centre = (float(column + 0.5) / heat_map.shape[1], float(row + 0.5) / heat_map.shape[0])
    width, height = (min(PREVIEW_SIZE, side) for side in frame_size)
    left, top = (
        min(max(round(fraction * side - extent / 2), 0), side - extent)
        for fraction, side, extent in zip(centre, frame_size, (width, height))
    )
    return left, top, left + width, top + height
