"""One training step of the robust branch, against a bounded change that lowers its logit."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import softplus

from a4d_export.network.encoders import TileEncoder
from a4d_export.network.robust import pool_logits
from a4d_export.tensors import DEVICE
from a4d_export.training.batches import sample_blocks
from a4d_export.training.pairs import Pair
from a4d_export.training.recipe import RobustRecipe

# After one of these, a perturbation is too like texture or grain to be told from it with a margin.
EXCLUDED_TAGS = frozenset(
    {"compressed", "rescaled", "achromatic", "cloak", "enlarged", "scaling", "palette", "patch", "edges"}
)


def is_robust_example(pair: Pair, recipe: RobustRecipe) -> bool:
    return not pair.tags & EXCLUDED_TAGS and bool(pair.amplitudes.max() > recipe.min_amplitude)


def accumulate_robust_gradients(
    rng: np.random.Generator,
    encoder: TileEncoder,
    pairs: Sequence[Pair],
    examples: Sequence[Pair],
    clean_losses: np.ndarray,
    recipe: RobustRecipe,
) -> None:
    """Train on attacked bags from `examples`, and clean bags from `pairs`. `clean_losses` is updated in place."""
    priorities = np.minimum(clean_losses, 1) + recipe.min_priority
    drawn = rng.choice(len(pairs), recipe.clean_bag_count, p=priorities / priorities.sum())
    clean = [(pairs[index], _sample_group(rng, pairs[index])) for index in drawn]
    logits = compute_bag_logits(encoder, *_stack_bags(rng, clean, 0, recipe)[:2])
    losses = recipe.false_positive_cost * softplus(logits)
    (losses @ losses.new_tensor((priorities.mean() / priorities[drawn]) ** 0.5 / len(drawn))).backward()
    clean_losses[drawn] = losses.detach().cpu().numpy()

    chosen = [examples[index] for index in rng.integers(len(examples), size=recipe.attacked_bag_count)]
    tiles, context, amplitudes = sample_attacked_bags(rng, chosen, recipe)
    fractions = amplitudes.new_tensor(rng.uniform(*recipe.relative_bounds, (len(tiles), 1)))
    bounds = (amplitudes * fractions).clamp(max=recipe.max_bound)
    evading = evade_encoder(rng, encoder, tiles, context, bounds, recipe.attack_steps, recipe.random_start)
    softplus(-compute_bag_logits(encoder, evading, context)).mean().backward()


def sample_attacked_bags(rng: np.random.Generator, examples: Sequence[Pair], recipe: RobustRecipe) -> list[Tensor]:
    """Return the pixels, context and amplitudes of a bag of strongly perturbed tiles from each of `examples`."""
    strong = [(pair, pair.amplitudes >= max(recipe.min_amplitude, 0.7 * pair.amplitudes.max())) for pair in examples]
    return _stack_bags(rng, strong, 1, recipe)


def evade_encoder(
    rng: np.random.Generator,
    encoder: TileEncoder,
    tiles: Tensor,
    context: Tensor,
    bounds: Tensor,
    step_count: int,
    random_start: float,
) -> Tensor:
    """Lower each tile's logit by signed gradient steps of decreasing size, changing no value by more than its bound."""
    bounds = bounds[..., None, None]
    lower, upper = (tiles - bounds).clamp_(min=0), (tiles + bounds).clamp_(max=255)
    evading = tiles.clone()
    if rng.random() < random_start:
        start = torch.from_numpy(rng.random(tiles.shape[1:], np.float32) - 0.5).to(DEVICE)
        evading.addcmul_(start, bounds).clamp_(lower, upper)
    for step in range(step_count):
        gradient = torch.autograd.grad(encoder(evading.requires_grad_(), context)[1].sum(), evading)[0]
        size = 0.04 + 0.7 * (1 - step / step_count) ** 2
        evading = evading.detach().addcmul_(gradient.sign_(), bounds, value=-size).clamp_(lower, upper)
    return evading


def _sample_group(rng: np.random.Generator, pair: Pair) -> np.ndarray:
    resized, crops = pair.groups[0] > 0
    return crops if crops.any() and rng.integers(3) else resized


def _stack_bags(
    rng: np.random.Generator, candidates: Sequence[tuple[Pair, np.ndarray]], version: int, recipe: RobustRecipe
) -> list[Tensor]:
    """Draw a bag of tiles from each pair's mask. Return their pixels in image `version`, context and amplitudes."""
    bags = []
    for pair, mask in candidates:
        indices = np.resize(rng.permutation(np.flatnonzero(mask)), recipe.tile_count)
        tiles = sample_blocks(rng, pair.tiles[version], indices, recipe.block_count)
        bags.append((tiles, pair.context[version, indices], pair.amplitudes[indices]))
    return [torch.from_numpy(np.stack(values)).to(DEVICE).float() for values in zip(*bags)]


def compute_bag_logits(encoder: TileEncoder, tiles: Tensor, context: Tensor) -> Tensor:
    return pool_logits(encoder(tiles, context)[1], 1 / tiles.shape[1])
