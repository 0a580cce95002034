"""Training pairs: a clean region and the same region perturbed, both then delivered in the same way."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from a4d.image.crops import CROP_SIZE
from a4d_export.graph.residual import OUTPUT_CHANNELS
from a4d_export.training import edits
from a4d_export.training.augmentation import (
    BLOCK_SIZE,
    cut_region,
    mirror_to_size,
    sample_clean_region,
    sample_codec,
)
from a4d_export.training.corpus import CleanImage, Corpus
from a4d_export.training.noise import sample_unit_noise
from a4d_export.training.pattern_bank import Pattern
from a4d_export.training.perturbations import INT8_MAX
from a4d_export.training.sampling import choose_weighted, sample_log_uniform

REGION_SIZE = 2 * CROP_SIZE
TILE_COUNT = 4
IGNORED, POSITIVE, STRONG = -1, 1, 2
# The RMS amplitude, in 8-bit levels, that must survive in a tile for it to be a positive or a strong example.
MIN_SPREAD_RMS, MIN_STRONG_RMS = 0.3, 4.0
MIN_PHOTO_RMS = 1.7  # for `photo_spread`: sensor noise hides a weaker perturbation
MAX_RMS = 16.0
THUMBNAIL_SIDES = (28, 32, 32, 32, 48, 64, 64, 64, 96)


@dataclass(frozen=True)
class Pairs:
    """`tiles` is N×2×4×56×56×3: clean, then perturbed.

    `labels` is N×2×4×6: 0, POSITIVE, STRONG or IGNORED for each tile and each of OUTPUT_CHANNELS.
    """

    tiles: np.ndarray
    labels: np.ndarray


def generate_pairs(rng: np.random.Generator, corpus: Corpus, patterns: Sequence[Pattern], count: int) -> Pairs:
    tiles, labels = zip(*(_generate_pair(rng, corpus, patterns) for _ in range(count)))
    return Pairs(np.stack(tiles), np.stack(labels))


def _generate_pair(
    rng: np.random.Generator, corpus: Corpus, patterns: Sequence[Pattern]
) -> tuple[np.ndarray, np.ndarray]:
    delivery = choose_weighted(rng, {"lossless": 0.55, "compressed": 0.25, "resized": 0.06, "thumbnail": 0.14})
    side, tile_side = REGION_SIZE, CROP_SIZE
    if delivery == "resized":
        side = BLOCK_SIZE * round(REGION_SIZE * sample_log_uniform(rng, 0.3, 2) / BLOCK_SIZE)
    elif delivery == "thumbnail":
        tile_side = min(side := int(rng.choice(THUMBNAIL_SIDES)), CROP_SIZE)
        side *= 2 if side <= 64 else 1  # four thumbnails, one for each tile
    origin = choose_weighted(rng, {"matched": 0.17, "transferred": 0.63, "synthetic": 0.1, "patch": 0.1})
    pattern = patterns[int(rng.integers(len(patterns)))]
    if delivery == "thumbnail" and rng.random() < 0.5:
        pattern = _reduce_pattern(pattern, side)
    if origin == "matched":
        both = cut_region(rng, np.concatenate([pattern.image, pattern.perturbation.view(np.uint8)], 2), side)
        clean, noise = CleanImage(both[..., :3].copy(), None), both[..., 3:].view(np.int8).astype(np.float32)
    else:
        clean = sample_clean_region(rng, corpus.sample_image(rng), side, delivery == "thumbnail")
        synthetic = origin == "synthetic" or (origin == "patch" and rng.random() < 0.25)
        noise = sample_unit_noise(rng, clean.pixels) if synthetic else _transfer_pattern(rng, pattern, clean.pixels)
    noise /= max(float(np.sqrt(np.square(noise).mean())), 1e-6)

    achromatic = float(np.abs(noise[::4, ::4, 0] - noise[::4, ::4, 1]).mean()) < 0.2
    if origin == "patch":
        perturbed = _paste_patch(rng, clean.pixels, noise)
    else:
        weakest = {"lossless": 0.8, "compressed": 4.4, "resized": 4.0, "thumbnail": 3.5}[delivery]
        # Synthetic noise below 2.2 would contradict the clean images with white noise.
        weakest = max(weakest, 2.2 * (origin == "synthetic") + 4.4 * achromatic)
        strongest = MAX_RMS * (4 if rng.random() < 0.03 else 1)
        amplitude = weakest * (strongest / weakest) ** rng.random() ** 1.4
        perturbed = edits.round_to_pixels(clean.pixels + noise * amplitude)

    regions = [clean.pixels, perturbed]
    compressed = [clean.compressed, False if clean.compressed is False else None]
    if delivery == "compressed":
        regions, compressed = list(map(sample_codec(rng, 60), regions)), [True, True]
    elif delivery == "resized":
        regions = [edits.RESIZERS["Pillow bicubic"](region, (REGION_SIZE,) * 2) for region in regions]
        compressed = [None, None]
    tiles = np.stack([_cut_tiles(region, tile_side) for region in regions])
    labels = _label_tiles(tiles, compressed, origin == "patch", achromatic or delivery in ("compressed", "resized"))
    ignored = {
        "input_spread": clean.noisy or delivery == "thumbnail",
        "thumbnail_spread": clean.noisy or delivery != "thumbnail",
        "photo_spread": delivery == "thumbnail",
    }
    labels[..., [OUTPUT_CHANNELS.index(channel) for channel, is_ignored in ignored.items() if is_ignored]] = IGNORED
    return tiles, labels


def _reduce_pattern(pattern: Pattern, side: int) -> Pattern:
    """Approximate sign steps on a thumbnail, whose gradient is the area average of its enlargement's."""
    size = (min(side, len(pattern.image)),) * 2
    average = edits.RESIZERS["OpenCV area"](pattern.perturbation.astype(np.float32), size)
    perturbation = (np.tanh(2 * average / max(float(average.std()), 1e-6)) * INT8_MAX).astype(np.int8)
    return Pattern(perturbation, edits.RESIZERS["Pillow bicubic"](pattern.image, size))


def _transfer_pattern(rng: np.random.Generator, pattern: Pattern, image: np.ndarray) -> np.ndarray:
    """A pattern that was optimized for another image, flipped, recoloured or modulated at random."""
    alignment = BLOCK_SIZE if rng.random() < 0.7 else 1
    noise = cut_region(rng, pattern.perturbation, len(image), alignment).astype(np.float32)
    if rng.random() < 0.5:
        noise = -noise
    if rng.random() < 0.3:
        noise = noise.swapaxes(0, 1)
    if rng.random() < 0.15:
        noise = noise[..., rng.permutation(3)]
    variant = rng.random()
    is_grey = bool((image[::4, ::4, 0] == image[::4, ::4, 1]).all())
    if variant < (0.6 if is_grey else 0.12):
        noise = noise[..., int(rng.integers(3)), None].repeat(3, 2)
        if not is_grey and rng.random() < 0.3:  # a change to alpha, composited over white or black
            noise *= np.abs(image - np.float32(rng.choice([0, 255])))
    elif variant < 0.26:  # a few steps from a random start
        start = rng.uniform(-1.7, 1.7, noise.shape).astype(np.float32)
        noise = start + noise * np.float32(rng.uniform(0.2, 1) / max(float(noise.std()), 1e-6))
    elif variant > 0.93:  # concentrated on edges, as perceptual constraints make it
        edges = np.abs(cv2.Laplacian(image[..., 1].astype(np.float32), -1))
        noise = noise * np.sqrt(cv2.blur(edges, (5, 5)) + 1)[..., None]
    return noise


def _paste_patch(rng: np.random.Generator, image: np.ndarray, noise: np.ndarray) -> np.ndarray:
    """Replace a rectangle with high-contrast content: `noise` at several scales, on grey or on the image."""
    side = len(image)
    content = np.zeros_like(noise)
    for _ in range(rng.integers(1, 4)):
        extent = max(round(side / 4 ** rng.random() ** 2), 2)
        layer = np.ascontiguousarray(cut_region(rng, noise, extent, 1))
        content += cv2.resize(layer, (side, side), interpolation=cv2.INTER_LINEAR) * rng.uniform(0.3, 1)
    content *= sample_log_uniform(rng, 15, 140) / max(float(content.std()), 1e-6)
    if rng.random() < 0.45:  # what unconstrained sign steps from a random start leave: close to white noise
        content = (rng.uniform(-1, 1, noise.shape) + noise * rng.uniform(0, 0.6)) * sample_log_uniform(rng, 40, 260)
    background = image if rng.random() < 0.3 else np.float32(128)
    height, width = (side, side) if rng.random() < 0.35 else (side * rng.uniform(0.3, 0.7, 2)).astype(int)
    top, left = int(rng.integers(side - height + 1)), int(rng.integers(side - width + 1))
    window = np.s_[top : top + height, left : left + width]
    patched = image.copy()
    patched[window] = edits.round_to_pixels(background + content)[window]
    return patched


def _cut_tiles(region: np.ndarray, side: int) -> np.ndarray:
    """Four side×side squares from the corners, each mirrored to the size of a tile. They overlap in a small region."""
    origins = (0, (len(region) - side) // BLOCK_SIZE * BLOCK_SIZE)
    squares = (region[top : top + side, left : left + side] for top in origins for left in origins)
    return np.stack([mirror_to_size(square, CROP_SIZE) for square in squares])


def _label_tiles(
    tiles: np.ndarray, compressed: Sequence[bool | None], patch: bool, resembles_texture: bool
) -> np.ndarray:
    sampled = tiles[:, :, ::3, ::3].astype(np.float32)
    change = sampled[1] - sampled[0]
    rms, coverage = np.sqrt(np.square(change).mean((1, 2, 3))), (np.abs(change).max(3) > 1).mean((1, 2))
    labels = {channel: np.zeros((2, TILE_COUNT), np.int8) for channel in OUTPUT_CHANNELS}
    # Only perturbations that no clean texture resembles teach the local output, whose threshold is the strictest.
    is_strong = (rms > MIN_STRONG_RMS * (4 if resembles_texture else 1)) & (coverage > 0.15)
    is_spread = coverage.min() > 0.9 if patch else rms.mean() > MIN_SPREAD_RMS
    spread = IGNORED if not is_spread else STRONG if is_strong.all() else POSITIVE
    labels["input_spread"][1] = labels["thumbnail_spread"][1] = spread
    labels["photo_spread"][1] = spread if rms.mean() > MIN_PHOTO_RMS else IGNORED
    labels["local"][1] = np.where(is_strong, POSITIVE, IGNORED)
    labels["compressed"][:] = [[IGNORED if value is None else value] for value in compressed]
    labels["grey"][:] = (np.abs(sampled[..., :2] - sampled[..., 1:]).max((1, 2, 3, 4)) <= 1)[:, None]
    return np.stack(list(labels.values()), 2)
