"""The stored perturbation patterns: one file for each batch, so that generation resumes where it stopped."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch.nn.functional import interpolate

from a4d_export.training.corpus import Corpus
from a4d_export.training.perturbations import optimize_perturbations, quantize_perturbations, sample_optimization
from a4d_export.training.surrogates import INPUT_SIZE, SURROGATES, load_surrogate

BATCH_SIZE = 4
SEED_STREAM = 1


@dataclass(frozen=True)
class Pattern:
    """An int8 H×W×3 perturbation at full scale, and the image that it was optimized for."""

    perturbation: np.ndarray
    image: np.ndarray


def generate_batch(corpus: Corpus, index: int, seed: int, device: torch.device) -> dict[str, np.ndarray]:
    """The batch depends on `index` and `seed` alone. Patterns are at most 224 pixels wide."""
    rng = np.random.default_rng([seed, SEED_STREAM, index])
    settings = sample_optimization(rng)
    photos = [corpus.sample_photo(rng, settings.image_size) for _ in range(BATCH_SIZE)]
    images = torch.from_numpy(np.stack(photos)).to(device).permute(0, 3, 1, 2).float()
    if rng.random() < (0.6 if settings.achromatic else 0.05):
        images = images.mean(1, keepdim=True).round().expand_as(images)
    surrogate = load_surrogate(SURROGATES[index % len(SURROGATES)], device)
    both = torch.cat([images, optimize_perturbations(images.contiguous(), surrogate, settings, rng)])
    if settings.image_size > INPUT_SIZE:  # what the detector reads of a large image: native pixels, and the resize
        start = 8 * int(rng.integers((settings.image_size - INPUT_SIZE) // 8 + 1))
        native = both[..., start : start + INPUT_SIZE, start : start + INPUT_SIZE]
        resized = interpolate(both, (INPUT_SIZE, INPUT_SIZE), mode="bicubic", antialias=True)
        both = torch.cat([native[:BATCH_SIZE], resized[:1], native[BATCH_SIZE:], resized[BATCH_SIZE:][:1]])
    images, perturbations = both.chunk(2)
    pixels = images.round().clamp(0, 255).byte().permute(0, 2, 3, 1).contiguous().cpu().numpy()
    return {"images": pixels, "perturbations": quantize_perturbations(perturbations)}


def get_batch_path(directory: Path, index: int) -> Path:
    return directory / f"patterns-{index:05}.npz"


def load_patterns(directory: Path, batch_count: int) -> list[Pattern]:
    patterns: list[Pattern] = []
    for index in range(batch_count):
        with np.load(get_batch_path(directory, index)) as stored:
            patterns += map(Pattern, stored["perturbations"], stored["images"])
    return [pattern for pattern in patterns if pattern.perturbation.any()]
