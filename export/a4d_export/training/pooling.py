"""The last phase of the sensitive branch's training: only the layers after each tile's summary learn.

Summaries are computed once for each pair, so these layers can read many whole views in every step.
"""

import io
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from a4d.cores import count_available_cores
from a4d.progress import track_progress
from a4d.storage import write_atomically
from a4d_export.network.sensitive import SensitiveBranch, SensitiveOutputs, gather_tiles
from a4d_export.network.tiles import TileLayout
from a4d_export.training.batches import build_batches
from a4d_export.training.pairs import Pair
from a4d_export.training.recipe import Recipe
from a4d_export.training.rounds import PairRounds
from a4d_export.training.sensitive_trainer import compute_losses
from a4d_export.training.trainer import apply_gradients, build_optimizer

SEED_STREAM = 6


@dataclass(frozen=True)
class SummaryRounds(Dataset[list[Pair]]):
    """Each round's pairs, with both encoders' summaries in place of each tile's pixels, stored in `directory`."""

    rounds: PairRounds
    branch: SensitiveBranch  # on the CPU, since worker processes run it
    directory: Path

    def __getitem__(self, index: int) -> list[Pair]:
        if not (path := self.directory / f"summaries-{index:05}.pt").exists():
            torch.save([self._summarize_pair(pair) for pair in self.rounds[index]], buffer := io.BytesIO())
            write_atomically(path, buffer.getbuffer())
        rows = torch.load(path, weights_only=True)
        return [Pair(*(values.numpy() for values in arrays), frozenset(tags)) for *arrays, tags in rows]  # type: ignore[call-arg]

    @torch.no_grad()
    def _summarize_pair(self, pair: Pair) -> list[object]:
        tiles = torch.from_numpy(pair.tiles).float()
        summaries = torch.cat([self.branch.screen.summarize_tiles(tiles), self.branch.detail.summarize_tiles(tiles)], 1)
        arrays = map(torch.from_numpy, (pair.groups, pair.context, pair.amplitudes))
        return [summaries.view(*tiles.shape[:2], -1), *arrays, sorted(pair.tags)]


def load_summaries(dataset: SummaryRounds, indices: range) -> list[Pair]:
    loader = DataLoader(dataset, None, sampler=indices, num_workers=count_available_cores(), collate_fn=list)
    return [pair for pairs in track_progress(loader, len(indices), "summaries") for pair in pairs]


def train_pooling(branch: SensitiveBranch, pairs: Sequence[Pair], recipe: Recipe) -> None:
    """Update `branch` in place. `pairs` hold the summaries that it gives."""
    settings, rng = recipe.pooling, np.random.default_rng([recipe.seed, SEED_STREAM])

    def run_branch(summaries: Tensor, layout: TileLayout, selected_count: int) -> SensitiveOutputs:
        screen, detail = summaries.tensor_split([branch.screen.summary_width], 2)
        return branch.run_cascade(
            screen.flatten(0, 1), lambda indices: gather_tiles(detail, indices).flatten(0, 1), layout, selected_count
        )

    # The layers before the summaries get no gradient, so the optimizer skips them.
    optimizer = build_optimizer(branch.requires_grad_(), weight_decay=0)
    for step in track_progress(range(settings.step_count), settings.step_count, "pooling"):
        for _, batch in build_batches(
            [pairs[index] for index in rng.integers(len(pairs), size=settings.pairs_per_step)]
        ):
            view_losses, tile_losses = compute_losses(run_branch, batch, recipe.sensitive)
            ((view_losses + tile_losses).sum() / settings.pairs_per_step).backward()
        warm_up, decay = (step + 1) / settings.warm_up_steps, 1 - step / settings.step_count
        apply_gradients(optimizer, settings.learning_rate * min(warm_up, decay))
    branch.requires_grad_(False)
