"""The training steps of the sensitive branch, and its validation figures."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import softplus

from a4d.model.false_alarm import DEFAULT_FALSE_ALARM
from a4d_export.network.sensitive import SELECTED_TILE_COUNT, SensitiveBranch
from a4d_export.training.batches import Batch, build_batches, sample_bag
from a4d_export.training.initialization import build_trainable_sensitive_branch
from a4d_export.training.pairs import Pair
from a4d_export.training.recipe import SensitiveRecipe, Stage
from a4d_export.training.trainer import Trainer

MIN_ROW_COUNT = 20


class SensitiveTrainer(Trainer):
    branch: SensitiveBranch
    settings: SensitiveRecipe

    def build_branch(self) -> SensitiveBranch:
        return build_trainable_sensitive_branch()

    def count_steps(self, round_index: int) -> int:
        return self._get_stage(round_index).step_count

    def accumulate_gradients(self, rng: np.random.Generator, pairs: Sequence[Pair], round_index: int) -> None:
        stage = self._get_stage(round_index)
        drawn, weights = self.draw_pairs(rng, stage.pairs_per_step)
        samples = [sample_bag(rng, pairs[index], stage.tile_count, stage.block_count) for index in drawn]
        for indices, batch in build_batches(samples):
            view_losses, tile_losses = compute_losses(self.branch, batch, self.settings)
            ((view_losses + tile_losses) @ view_losses.new_tensor(weights[indices])).backward()
            self.losses[drawn[indices]] = view_losses.detach().cpu().numpy()

    @torch.no_grad()
    def measure_validation(self, pairs: Sequence[Pair]) -> dict[str, object]:
        """Return the percent flagged, by tag, at the threshold that flags 1% of all the clean views."""
        logits = np.empty((len(pairs), 2))
        for indices, batch in build_batches(pairs):
            logits[indices] = self.branch(batch.tiles, batch.layout).logit.view(-1, 2).cpu().numpy()
        threshold, rows = np.quantile(logits[:, 0], 1 - DEFAULT_FALSE_ALARM), defaultdict(list)
        for pair, verdicts in zip(pairs, logits > threshold):
            for tag in ("all", *pair.tags):
                rows[tag].append(verdicts)
        rates = {tag: (100 * np.mean(rows[tag], 0)).tolist() for tag in sorted(rows) if len(rows[tag]) >= MIN_ROW_COUNT}
        return {
            "loss": round(float(np.logaddexp(0, logits * (1, -1)).mean()), 4),
            "threshold": round(float(threshold), 2),
            "attacked": {tag: round(rate[1], 1) for tag, rate in rates.items() if not tag.startswith("source")},
            "clean": {tag: round(rate[0], 1) for tag, rate in rates.items() if rate[0]},
        }

    def _get_stage(self, round_index: int) -> Stage:
        return [stage for stage in self.settings.stages if stage.start * self.recipe.rounds <= round_index][-1]


def compute_losses(branch: SensitiveBranch, batch: Batch, recipe: SensitiveRecipe) -> tuple[Tensor, Tensor]:
    """Return each pair's loss on its views' logits, and on its tiles' logits."""
    outputs = branch(batch.tiles, batch.layout, min(batch.tiles.shape[1], SELECTED_TILE_COUNT))
    signs = outputs.logit.new_tensor([1, -1]).repeat(len(batch.is_attacked))
    costs = torch.where(signs > 0, recipe.false_positive_cost, 1.0)

    def compute_tile_loss(logits: Tensor, mask: Tensor) -> Tensor:
        return (softplus(logits * signs[:, None]) * mask).sum(1) / mask.sum(1).clamp(min=1)

    # The tiles of an attacked view that hold little of the perturbation have no label.
    mask = torch.stack([batch.layout.groups[::2].sum(1), batch.is_attacked], 1).flatten(0, 1)
    selected_loss = compute_tile_loss(outputs.selected_logits, mask.gather(1, outputs.selected_indices))
    screen_loss = compute_tile_loss(outputs.screen_logits, mask)
    tile_losses = recipe.tile_loss_weight * selected_loss + recipe.screen_loss_weight * screen_loss
    return (costs * softplus(outputs.logit * signs)).view(-1, 2).sum(1), (costs * tile_losses).view(-1, 2).sum(1)
