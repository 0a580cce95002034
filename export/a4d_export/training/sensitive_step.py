"""One training step of the sensitive branch."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import softplus

from a4d_export.network.sensitive import SELECTED_TILE_COUNT, SensitiveBranch
from a4d_export.training.batches import Batch, build_batches, sample_bag
from a4d_export.training.pairs import Pair
from a4d_export.training.recipe import SensitiveRecipe, Stage

MAX_PRIORITY = 1.0


def accumulate_sensitive_gradients(
    rng: np.random.Generator,
    branch: SensitiveBranch,
    pairs: Sequence[Pair],
    losses: np.ndarray,
    recipe: SensitiveRecipe,
    stage: Stage,
) -> None:
    """Draw from `pairs`, favouring those whose `losses` are high, and update those losses in place."""
    priorities = np.minimum(losses, MAX_PRIORITY) + recipe.min_priority
    drawn = rng.choice(len(pairs), stage.pairs_per_step, p=priorities / priorities.sum())
    # Full importance weights would undo the emphasis on hard pairs. These undo half of it.
    weights = (priorities.mean() / priorities[drawn]) ** 0.5 / len(drawn)
    samples = [sample_bag(rng, pairs[index], stage.tile_count, stage.block_count) for index in drawn]
    for indices, batch in build_batches(samples):
        view_losses, tile_losses = _compute_losses(branch, batch, recipe)
        ((view_losses + tile_losses) @ view_losses.new_tensor(weights[indices])).backward()
        losses[drawn[indices]] = view_losses.detach().cpu().numpy()


def _compute_losses(branch: SensitiveBranch, batch: Batch, recipe: SensitiveRecipe) -> tuple[Tensor, Tensor]:
    """Return each pair's loss on its views' logits, and on its tiles' logits."""
    outputs, cost = (
        branch(batch.tiles, batch.layout, min(batch.tiles.shape[1], SELECTED_TILE_COUNT)),
        recipe.false_positive_cost,
    )
    signs = outputs.logit.new_tensor([1, -1]).repeat(len(batch.is_attacked))
    costs = torch.where(signs > 0, cost, 1.0)

    def compute_tile_loss(logits: Tensor, mask: Tensor) -> Tensor:
        return (softplus(logits * signs[:, None]) * mask).sum(1) / mask.sum(1).clamp(min=1)

    # The tiles of an attacked view that hold little of the perturbation have no label.
    mask = torch.stack([batch.layout.groups[::2].sum(1), batch.is_attacked], 1).flatten(0, 1)
    selected_loss = compute_tile_loss(outputs.selected_logits, mask.gather(1, outputs.selected_indices))
    screen_loss = compute_tile_loss(outputs.screen_logits, mask)
    tile_losses = recipe.tile_loss_weight * selected_loss + recipe.screen_loss_weight * screen_loss
    return (costs * softplus(outputs.logit * signs)).view(-1, 2).sum(1), (costs * tile_losses).view(-1, 2).sum(1)
