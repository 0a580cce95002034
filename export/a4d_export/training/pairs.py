"""Training pairs: a whole clean image and the same image attacked, both then handled in the same way."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import cv2
import numpy as np
import torch
from torch import Tensor

from a4d.image.arrays import Pixels
from a4d.image.views import Preprocessing, read_first_view
from a4d_export.network.tiles import compute_layout, split_tiles
from a4d_export.training.attacks import (
    add_perturbation,
    is_grey,
    make_bare_patch,
    measure_correlation,
    paste_patch,
    sample_perturbation,
)
from a4d_export.training.corpus import Corpus
from a4d_export.training.handling import sample_chain
from a4d_export.training.originals import Original, sample_original
from a4d_export.training.pattern_bank import Pattern
from a4d_export.training.recipe import PairRecipe
from a4d_export.training.sampling import choose_weighted
from a4d_export.training.scaling import hide_payload

FAST_PREPROCESSING = Preprocessing("squash", crops=True, composites=False)
CLIP_PREPROCESSING = replace(FAST_PREPROCESSING, resizer="pillow")
MIN_SCALING_SIDE = 160
SMOOTH_CORRELATION = 0.7


@dataclass(frozen=True)
class Pair:
    tiles: np.ndarray  # uint8 2×T×49×192: clean, then attacked
    groups: np.ndarray  # 2×2×T, and
    context: np.ndarray  # 2×T×3, as in `TileLayout`
    amplitudes: np.ndarray  # T: the RMS difference between the two, in levels
    tags: frozenset[str]


def generate_pairs(
    rng: np.random.Generator, corpus: Corpus, patterns: Sequence[Pattern], recipe: PairRecipe, count: int
) -> list[Pair]:
    pairs: list[Pair] = []
    while len(pairs) < count:
        if (
            pair := _generate_pair(rng, corpus, patterns[int(rng.integers(len(patterns)))], recipe)
        ).amplitudes.max() > 0.5:
            pairs.append(pair)
    return pairs


def build_tiles(pixels: Pixels, preprocessing: Preprocessing = FAST_PREPROCESSING) -> Tensor:
    """Return the 1×T×49×192 tiles that the runtime would score."""
    return split_tiles(torch.from_numpy(read_first_view(pixels, preprocessing).pixels)[None])


def _generate_pair(rng: np.random.Generator, corpus: Corpus, pattern: Pattern, recipe: PairRecipe) -> Pair:
    kind = choose_weighted(rng, recipe.attacks.kinds)
    original = Original(pattern.image, ("input",)) if kind == "matched" else _sample_host(rng, corpus, kind, recipe)
    clean, chain = original.pixels, sample_chain(rng, original.pixels.shape, corpus, recipe.handling)
    if kind == "scaling":  # its author cannot let the lattice be resampled or blurred
        chain = [step for step in chain if step.tags == ("cropped",) and len(chain) == 1]
    tags = {kind, *original.tags, *(tag for step in chain for tag in step.tags)}
    if not tags & {"input", "thumbnail"}:
        tags.add("native")
    if kind == "scaling":
        attacked = hide_payload(rng, clean, corpus.sample_image(rng)[1], recipe.attacks)
    elif kind == "patch":
        attacked = paste_patch(rng, clean, pattern.perturbation, recipe.attacks)
    elif kind == "bare_patch":
        attacked = make_bare_patch(rng, clean, pattern.perturbation, recipe.attacks)
    else:
        noise, variant = pattern.perturbation.astype(np.float32), "none"
        if kind != "matched":
            noise, variant = sample_perturbation(rng, clean, kind, pattern.perturbation, recipe.attacks)
        tags |= {variant, "achromatic" if is_grey(noise) else "none"} - {"none"}
        if measure_correlation(noise) > SMOOTH_CORRELATION:
            tags.add("smooth")
        attacked = add_perturbation(rng, clean, noise, tags, recipe.attacks)
    for step in chain:
        clean, attacked = step.apply(clean), step.apply(attacked)
    preprocessing = CLIP_PREPROCESSING if rng.random() < recipe.handling.clip_resize else FAST_PREPROCESSING
    tiles = torch.cat([build_tiles(pixels, preprocessing) for pixels in (clean, attacked)])
    distances = np.array([cv2.norm(*versions) for versions in zip(*tiles.numpy())], np.float32)
    groups, context = (values.numpy() for values in compute_layout(tiles))
    return Pair(tiles.numpy(), groups, context, distances / tiles[0, 0].numel() ** 0.5, frozenset(tags))


def _sample_host(rng: np.random.Generator, corpus: Corpus, kind: str, recipe: PairRecipe) -> Original:
    """Return an original that is large enough for an attack of `kind`."""
    min_side = MIN_SCALING_SIDE if kind in ("scaling", "enlarged", "cloak") else 1
    originals = recipe.originals_by_kind.get(kind, recipe.originals)
    while min((original := sample_original(rng, corpus, originals)).pixels.shape[:2]) < min_side:
        pass
    return original
