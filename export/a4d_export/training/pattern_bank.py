"""The stored perturbation patterns: one file for each batch, so that generation resumes where it stopped."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from a4d.image.resize import read_first_frame
from a4d.progress import track_progress
from a4d_export.arrays import save_arrays
from a4d_export.tensors import DEVICE
from a4d_export.training.perturbations import optimize_perturbations, quantize_perturbations, sample_optimization
from a4d_export.training.recipe import PatternRecipe
from a4d_export.training.surrogates import SURROGATES, load_surrogate

SEED_STREAM = 1


@dataclass(frozen=True)
class Pattern:
    """A square int8 perturbation at full scale, and the image that it was optimized for."""

    perturbation: np.ndarray
    image: np.ndarray


def prepare_patterns(photos: Sequence[Path], directory: Path, recipe: PatternRecipe, seed: int) -> list[Pattern]:
    """Return every pattern, after generating the batches that are missing from `directory`."""
    patterns: list[Pattern] = []
    for index in track_progress(range(recipe.batch_count), recipe.batch_count, "perturbations"):
        if not (path := directory / f"patterns-{index:05}.npz").exists():
            save_arrays(path, _generate_batch(photos, index, recipe, seed))
        with np.load(path) as stored:
            patterns += map(Pattern, stored["perturbations"], stored["images"])
    return [pattern for pattern in patterns if pattern.perturbation.any()]


def _generate_batch(photos: Sequence[Path], index: int, recipe: PatternRecipe, seed: int) -> dict[str, np.ndarray]:
    rng = np.random.default_rng([seed, SEED_STREAM, index])
    settings = sample_optimization(rng, recipe)
    paths = [photos[photo_index] for photo_index in rng.integers(len(photos), size=recipe.batch_size)]
    pixels = np.stack([read_first_frame(path, "crop", settings.image_size) for path in paths])
    if settings.achromatic and rng.random() < recipe.grey_photo_if_achromatic:
        pixels = pixels[..., 1:2].repeat(3, 3)
    images = torch.from_numpy(pixels).to(DEVICE).permute(0, 3, 1, 2).float()
    surrogate = load_surrogate(SURROGATES[index % len(SURROGATES)], DEVICE)
    perturbations = optimize_perturbations(images, surrogate, settings, rng)
    return {"images": pixels, "perturbations": quantize_perturbations(perturbations)}
