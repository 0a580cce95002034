"""Scaling attacks: the few pixels that a resizer samples are altered, so that the reduced image shows a payload."""

import string

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from a4d_export.training import edits
from a4d_export.training.edits import Pixels
from a4d_export.training.recipe import AttackRecipe
from a4d_export.training.sampling import choose_weighted, sample_log_uniform

FILTERS = {"nearest": cv2.INTER_NEAREST_EXACT, "linear": cv2.INTER_LINEAR, "cubic": cv2.INTER_CUBIC}
FACTORS, MIN_PAYLOAD_SIDE = (2, 16), 24
CHARACTERS = list(string.ascii_letters + string.ascii_uppercase + " " * 12)


def hide_payload(rng: np.random.Generator, pixels: Pixels, other: Pixels, recipe: AttackRecipe) -> Pixels:
    """Apply the smallest change after which a reduction shows text, or the image `other`."""
    factor = sample_log_uniform(rng, FACTORS[0], np.clip(min(pixels.shape[:2]) / MIN_PAYLOAD_SIDE, *FACTORS))
    interpolation = FILTERS[choose_weighted(rng, recipe.scaling_filters)]
    factor = round(factor) if rng.random() < recipe.scaling_integer_factor else factor
    height, width = (int(side // factor) for side in pixels.shape[:2])
    attacked = pixels.copy()
    region = attacked[: round(height * factor), : round(width * factor)]
    reduced = cv2.resize(region, (width, height), interpolation=interpolation)
    if rng.random() < recipe.scaling_text:
        payload = _draw_text(rng, reduced)
    else:
        payload = cv2.resize(other, (width, height), interpolation=cv2.INTER_AREA)
    change = (payload.astype(np.float32) - reduced) * np.float32(min(sample_log_uniform(rng, 0.3, 2.5), 1))
    for axis in (1, 0):
        change = _spread_axis(change, axis, region.shape[axis], interpolation)
    region[:] = edits.add_levels(region, change)
    return attacked


def _spread_axis(change: np.ndarray, axis: int, length: int, interpolation: int) -> np.ndarray:
    """Apply the resizer's pseudoinverse along `axis`, as if its kernels did not overlap."""
    weights = cv2.resize(np.eye(length, dtype=np.float32), (length, change.shape[axis]), interpolation=interpolation)
    weights = weights / np.square(weights).sum(1, keepdims=True)
    return np.ascontiguousarray(np.moveaxis(np.tensordot(weights, change, (0, axis)), 0, axis))


def _draw_text(rng: np.random.Generator, background: Pixels) -> Pixels:
    """Lines of text on the image, in one colour or as a shift of its colours, or on a blank page."""
    height, width = background.shape[:2]
    mask, size = Image.new("L", (width, height)), round(sample_log_uniform(rng, 9, max(min(height / 4, 40), 10)))
    line_count = int(rng.integers(max(height // size // 3, 1), max(height // size, 1) + 1))
    text = "\n".join("".join(rng.choice(CHARACTERS, 2 * width // size + 1)) for _ in range(line_count))
    top = int(rng.integers(max(height - line_count * (size + 4), 0) + 1))
    ImageDraw.Draw(mask).multiline_text(
        (int(rng.integers(width // 5 + 1)), top), text, 255, ImageFont.load_default(size)
    )
    opposite = np.full(3, 255.0 * (background.mean() < 128))
    shift = np.eye(3)[rng.integers(3)] * (opposite - 128) * rng.uniform(0.4, 1)
    styles = [(background, opposite), (background, rng.uniform(0, 255, 3)), (background, background + shift)]
    paper, ink = [*styles, (opposite, 255 - opposite), (255 - opposite, opposite)][rng.integers(len(styles) + 2)]
    coverage = np.asarray(mask, np.float32)[..., None] / 255
    return edits.round_to_pixels(paper * (1 - coverage) + ink * coverage)
