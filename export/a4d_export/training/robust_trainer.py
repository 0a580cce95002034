"""The training steps of the robust branch, against a bounded change that lowers its logit."""

from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import softplus
from torch.nn.utils import parametrize

from a4d.model.false_alarm import DEFAULT_FALSE_ALARM
from a4d_export.network.robust import RobustBranch, pool_logits
from a4d_export.tensors import DEVICE
from a4d_export.training.batches import build_batches, find_strong_tiles, sample_blocks
from a4d_export.training.initialization import build_trainable_robust_branch
from a4d_export.training.pairs import Pair
from a4d_export.training.recipe import RobustRecipe
from a4d_export.training.trainer import Trainer

# With one of these tags, a perturbation is too like texture or grain to be told from it with a margin.
EXCLUDED_TAGS = frozenset({"achromatic", "palette", "thumbnail", "noisy", "smooth"})
VALIDATION_BOUNDS, VALIDATION_STEPS, VALIDATION_BAG_COUNT = (0.1, 0.2, 0.35), 20, 150


class Bags(NamedTuple):
    tiles: Tensor  # N×T×blocks×192
    context: Tensor
    amplitudes: Tensor  # N×T


class RobustTrainer(Trainer):
    branch: RobustBranch
    settings: RobustRecipe

    def build_branch(self) -> RobustBranch:
        return build_trainable_robust_branch()

    def count_steps(self, round_index: int) -> int:
        return self.settings.step_count

    def accumulate_gradients(self, rng: np.random.Generator, pairs: Sequence[Pair], round_index: int) -> None:
        settings = self.settings
        drawn, weights = self.draw_pairs(rng, settings.clean_bag_count)
        clean = self._stack_bags(rng, [(pairs[index], _sample_group(rng, pairs[index])) for index in drawn], 0)
        losses = settings.false_positive_cost * _compute_loss(self._compute_logits(clean))
        (losses @ losses.new_tensor(weights)).backward()
        self.losses[drawn] = losses.detach().cpu().numpy()

        attacked = self._sample_attacked_bags(rng, pairs, settings.attacked_bag_count)
        fractions = attacked.amplitudes.new_tensor(rng.uniform(*settings.relative_bounds, (len(attacked.tiles), 1)))
        bounds = (attacked.amplitudes * fractions).clamp(max=settings.max_bound)
        evading = self._evade_branch(rng, attacked, bounds, settings.attack_steps, rng.random() < settings.random_start)
        _compute_loss(-self._compute_logits(evading)).mean().backward()

    def measure_validation(self, pairs: Sequence[Pair]) -> dict[str, object]:
        """Return the percent still flagged after each change, as a fraction of the perturbation's amplitude."""
        with torch.no_grad():
            clean = torch.cat([self.branch(batch.tiles, batch.layout)[0][::2] for _, batch in build_batches(pairs)])
        threshold, rates = float(clean.quantile(1 - DEFAULT_FALSE_ALARM)), {}
        bags = self._sample_attacked_bags(rng := np.random.default_rng(0), pairs, VALIDATION_BAG_COUNT)
        for fraction in VALIDATION_BOUNDS:
            evading = self._evade_branch(rng, bags, bags.amplitudes * fraction, VALIDATION_STEPS, False)
            rates[str(fraction)] = round(100 * float((self._compute_logits(evading) > threshold).float().mean()), 1)
        return {"threshold": round(threshold, 2), "attacked": rates}

    def _compute_logits(self, bags: Bags) -> Tensor:
        return pool_logits(self.branch.encoder(bags.tiles, bags.context)[1], 1 / bags.tiles.shape[1])

    def _evade_branch(
        self, rng: np.random.Generator, bags: Bags, bounds: Tensor, step_count: int, random_start: bool
    ) -> Bags:
        """Lower each tile's logit by signed gradient steps of decreasing size, within the tile's bound."""
        bounds, tiles = bounds[..., None, None], bags.tiles.clone()
        lower, upper = (tiles - bounds).clamp_(min=0), (tiles + bounds).clamp_(max=255)
        if random_start:
            start = torch.from_numpy(rng.random(tiles.shape[1:], np.float32) - 0.5).to(DEVICE)
            tiles.addcmul_(start, bounds).clamp_(lower, upper)
        self.branch.requires_grad_(False)
        with parametrize.cached():
            for step in range(step_count):
                logits = self.branch.encoder(tiles.requires_grad_(), bags.context)[1]
                size = 0.04 + 0.7 * (1 - step / step_count) ** 2
                direction = torch.autograd.grad(logits.sum(), tiles)[0].sign_()
                tiles = tiles.detach().addcmul_(direction, bounds, value=-size).clamp_(lower, upper)
        self.branch.requires_grad_(True)
        return bags._replace(tiles=tiles)

    def _sample_attacked_bags(self, rng: np.random.Generator, pairs: Sequence[Pair], count: int) -> Bags:
        candidates = (pairs[index] for index in rng.permutation(len(pairs)))
        examples = islice((pair for pair in candidates if not pair.tags & EXCLUDED_TAGS), count)
        return self._stack_bags(rng, [(pair, find_strong_tiles(pair)) for pair in examples], 1)

    def _stack_bags(self, rng: np.random.Generator, masks: Sequence[tuple[Pair, np.ndarray]], version: int) -> Bags:
        """Draw a bag from each pair's mask of tiles. `version` is 0 for the clean image, and 1 for the attacked."""
        bags = []
        for pair, mask in masks:
            indices = np.resize(rng.permutation(np.flatnonzero(mask)), self.settings.tile_count)
            tiles = sample_blocks(rng, pair.tiles[version], indices, self.settings.block_count)
            bags.append((tiles, pair.context[version, indices], pair.amplitudes[indices]))
        return Bags(*(torch.from_numpy(np.stack(values)).to(DEVICE).float() for values in zip(*bags)))


def _compute_loss(errors: Tensor) -> Tensor:
    """It grows only logarithmically, since some noisy clean images cannot be told from an attack with a margin."""
    return softplus(errors).log1p()


def _sample_group(rng: np.random.Generator, pair: Pair) -> np.ndarray:
    resized, crops = pair.groups[0] > 0
    return crops if crops.any() and rng.integers(3) else resized
