"""The attacked image of a training pair: a stored pattern or synthetic noise, over the whole image or in a patch."""

import math
from collections.abc import Collection

import cv2
import numpy as np

from a4d.image.arrays import Pixels
from a4d_export.training import edits
from a4d_export.training.grain import measure_rms
from a4d_export.training.noise import sample_noise, sample_stripes, weight_by_edges
from a4d_export.training.recipe import AttackRecipe
from a4d_export.training.sampling import (
    choose_weighted,
    sample_gaussian,
    sample_log_uniform,
    sample_region,
    sample_window,
)

PATTERN_ALIGNMENT = 8
ENLARGEMENTS = {"enlarged": (1.3, 5.0), "cloak": (1.5, 4.0)}


def sample_perturbation(
    rng: np.random.Generator, pixels: Pixels, kind: str, pattern: np.ndarray, recipe: AttackRecipe
) -> tuple[np.ndarray, str]:
    """Return a float32 change of any amplitude for `pixels`, made from the int8 `pattern`, and its variant's name."""
    height, width = pixels.shape[:2]
    if kind == "stripes":
        return sample_stripes(rng, height, width, recipe), "synthetic"
    noise = sample_noise(rng, recipe) if kind == "synthetic" else _transform_pattern(rng, pattern, recipe)
    if kind in ENLARGEMENTS:
        noise = _enlarge_pattern(rng, noise, height, width, kind, recipe)
    elif max(height, width) < len(noise) / 2 and rng.random() < recipe.thumbnail_pattern:
        # A thumbnail's gradient is the area average of its enlargement's.
        noise = cv2.resize(noise, (width, height), interpolation=cv2.INTER_AREA)
        noise = np.tanh(2 * noise / measure_rms(noise))
    noise = sample_region(rng, noise, height, width, PATTERN_ALIGNMENT)

    variant = choose_weighted(rng, recipe.variants)
    if is_grey(pixels) and rng.random() < recipe.achromatic_on_grey:
        variant = "achromatic"
    if variant == "achromatic":
        noise = cv2.merge([cv2.extractChannel(noise, int(rng.integers(3)))] * 3)
    elif variant == "random_start":  # a few steps after one
        noise = np.clip(sample_gaussian(rng, noise.shape) + noise * (rng.uniform(0.4, 1.5) / measure_rms(noise)), -2, 2)
    elif variant == "edges":
        noise = weight_by_edges(noise, pixels)
    return noise, variant


def add_perturbation(
    rng: np.random.Generator, pixels: Pixels, noise: np.ndarray, tags: Collection[str], recipe: AttackRecipe
) -> Pixels:
    """Add `noise` at a random amplitude, no weaker than the recipe allows for `tags`."""
    floors = [recipe.min_amplitudes.get(tag, 0) for tag in sorted(tags)]
    smooth_floor = recipe.smooth_min_amplitude * measure_correlation(noise) ** 3
    weakest = min(math.hypot(*floors, smooth_floor), recipe.max_amplitude)
    amplitude = weakest * (recipe.max_amplitude / weakest) ** rng.random() ** recipe.amplitude_skew
    if rng.random() < recipe.extreme:
        amplitude = sample_log_uniform(rng, *recipe.extreme_amplitudes)
    attacked = edits.add_levels(pixels, noise * (amplitude / measure_rms(noise)))
    if "cloak" in tags and rng.random() < recipe.local_cloak:  # as on a face
        window = sample_window(rng, pixels.shape, *(round(side * rng.uniform(0.5, 0.8)) for side in pixels.shape[:2]))
        cloaked = pixels.copy()
        cloaked[window] = attacked[window]
        return cloaked
    return attacked


def paste_patch(rng: np.random.Generator, pixels: Pixels, pattern: np.ndarray, recipe: AttackRecipe) -> Pixels:
    """Replace a rectangle with high-contrast content: `pattern` at several scales, on grey or on the image."""
    area = pixels.shape[0] * pixels.shape[1] * sample_log_uniform(rng, 0.02, 0.2)
    height, width = (int(np.clip(area**0.5 * rng.uniform(0.8, 1.25), 1, side)) for side in pixels.shape[:2])
    content = _sample_patch_content(rng, height, width, pattern, recipe)
    patched, window = pixels.copy(), sample_window(rng, pixels.shape, height, width)
    patched[window] = edits.round_to_pixels(
        content + (pixels[window] if rng.random() < recipe.translucent_patch else 128)
    )
    return patched


def make_bare_patch(rng: np.random.Generator, pixels: Pixels, pattern: np.ndarray, recipe: AttackRecipe) -> Pixels:
    """Return a patch that fills the size of `pixels`, as its author saves it before printing or pasting it."""
    return edits.round_to_pixels(_sample_patch_content(rng, len(pixels), pixels.shape[1], pattern, recipe) + 128)


def _sample_patch_content(
    rng: np.random.Generator, height: int, width: int, pattern: np.ndarray, recipe: AttackRecipe
) -> np.ndarray:
    noise, content = _transform_pattern(rng, pattern, recipe), np.zeros((height, width, 3), np.float32)
    for _ in range(rng.integers(1, 4)):
        scale = 4 ** rng.random() ** 2
        layer = sample_region(rng, noise, max(round(height / scale), 2), max(round(width / scale), 2))
        content += cv2.resize(layer, (width, height), interpolation=cv2.INTER_LINEAR) * rng.uniform(0.3, 1)
    content /= measure_rms(content)
    if rng.random() < recipe.white_noise_patch:  # what unconstrained sign steps from a random start leave
        return (sample_gaussian(rng, content.shape) + content * rng.random()) * sample_log_uniform(rng, 25, 150)
    return content * sample_log_uniform(rng, 20, 140)


def measure_correlation(noise: np.ndarray) -> float:
    """The correlation between neighbouring pixels: 0 for white noise, and near 1 for a cloak."""
    rows = noise[::8]
    return max(1 - (measure_rms(np.diff(rows, axis=1)) / measure_rms(rows)) ** 2 / 2, 0)


def is_grey(values: np.ndarray) -> bool:
    sampled = values[::8, ::8].astype(np.float32)
    return bool(np.abs(sampled[..., 0] - sampled[..., 1]).mean() <= 0.002 * np.abs(sampled).mean())


def _transform_pattern(rng: np.random.Generator, pattern: np.ndarray, recipe: AttackRecipe) -> np.ndarray:
    order = rng.permutation(3) if rng.random() < recipe.pattern_channel_permutation else np.arange(3)
    noise = cv2.transform(pattern.astype(np.float32), np.eye(3)[order] * rng.choice([-1, 1]))
    return cv2.transpose(noise) if rng.random() < recipe.pattern_transposition else noise


def _enlarge_pattern(
    rng: np.random.Generator, noise: np.ndarray, height: int, width: int, kind: str, recipe: AttackRecipe
) -> np.ndarray:
    """An attack through a model's resize has this form, and so has a cloak, which is smooth."""
    scale = sample_log_uniform(rng, *ENLARGEMENTS[kind])
    if kind == "enlarged":
        scale = min(scale, max(max(height, width) / len(noise), ENLARGEMENTS[kind][0]))
    noise = sample_region(rng, noise, max(round(height / scale), 2), max(round(width / scale), 2))
    interpolation = cv2.INTER_CUBIC if kind == "cloak" else cv2.INTER_LINEAR
    noise = cv2.resize(noise / measure_rms(noise), (width, height), interpolation=interpolation)
    saturates = kind == "enlarged" and rng.random() < recipe.saturated_enlargement
    return np.clip(noise * sample_log_uniform(rng, 1, 8), -1, 1) if saturates else noise
