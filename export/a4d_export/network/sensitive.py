"""The branch for every kind of perturbation: a cascade of two encoders, and learned pooling over the view."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from a4d_export.network.encoders import TileEncoder, build_layers
from a4d_export.network.tiles import CONTEXT_WIDTH, RESIZED_TILE_COUNT, TileLayout

SELECTED_TILE_COUNT = RESIZED_TILE_COUNT  # every view has that many, so the second stage has a fixed shape
SCREEN_WIDTH, DETAIL_WIDTH, POOLED_WIDTH, HIDDEN_WIDTH = 32, 96, 32, 96
PADDING_LOGIT = -1e3
GATE_SLOPE = 2.0


class SensitiveOutputs(NamedTuple):
    logit: Tensor  # N
    screen_logits: Tensor  # N×T
    selected_indices: Tensor  # N×16
    selected_logits: Tensor  # N×16


class SensitiveBranch(nn.Module):
    """`screen` reads every tile, and `detail` the 16 that it finds most suspicious."""

    def __init__(self) -> None:
        super().__init__()
        self.screen = TileEncoder(16, 16, [32], SCREEN_WIDTH)
        self.detail = TileEncoder(64, 32, [96, 64], DETAIL_WIDTH)
        self.values = nn.Linear(DETAIL_WIDTH, POOLED_WIDTH)
        self.attention = nn.Linear(DETAIL_WIDTH, POOLED_WIDTH)
        pooled_width = 3 * POOLED_WIDTH + 2 * SCREEN_WIDTH + CONTEXT_WIDTH - 1
        self.view_layers = build_layers(pooled_width, HIDDEN_WIDTH, HIDDEN_WIDTH)
        self.output = nn.Linear(HIDDEN_WIDTH, 1)

    def forward(self, tiles: Tensor, layout: TileLayout, selected_count: int = SELECTED_TILE_COUNT) -> SensitiveOutputs:
        def summarize_selected(indices: Tensor) -> Tensor:
            return self.detail.summarize_tiles(gather_tiles(tiles, indices))

        return self.run_cascade(self.screen.summarize_tiles(tiles), summarize_selected, layout, selected_count)

    def run_cascade(
        self,
        screen_summaries: Tensor,
        summarize_selected: Callable[[Tensor], Tensor],
        layout: TileLayout,
        selected_count: int = SELECTED_TILE_COUNT,
    ) -> SensitiveOutputs:
        """`summarize_selected` maps N×`selected_count` tile indices to their summaries by `detail`."""
        screen_features, screen_logits = self.screen.encode_summaries(screen_summaries, layout.context)
        indices, gates = _select_tiles(screen_logits + PADDING_LOGIT * (1 - layout.groups.sum(1)), selected_count)
        context = layout.context.gather(1, torch.stack([indices] * CONTEXT_WIDTH, 2))
        features, selected_logits = self.detail.encode_summaries(summarize_selected(indices), context)

        rows, shape = features.view(-1, DETAIL_WIDTH), (-1, selected_count, POOLED_WIDTH)
        values, is_crop = self.values(rows).view(shape), context[..., 0]
        attention = self.attention(rows).view(shape).softmax(1) * gates[..., None]
        pooled = [
            (attention * values).sum(1),
            _average_groups(values, torch.stack([1 - is_crop, is_crop], 1) * gates[:, None]),
            _average_groups(screen_features, layout.groups),
            layout.context[:, 0, 1:],
        ]
        logit = self.output(self.view_layers(torch.cat(pooled, 1)))[:, 0]
        return SensitiveOutputs(logit, screen_logits, indices, selected_logits)


def _select_tiles(logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return the indices of the `count` highest logits, and a gate in [0, 1] for each.

    A gate falls to zero as its logit nears that of the first tile left out, so a rounding error that exchanges the two
    barely moves the score. If all the logits are tied, as in a periodic image, every gate is open.
    """
    # The appended value ranks below every tile, even padding, so that it is never selected.
    ranked, indices = pad(logits, (0, 1), value=2 * PADDING_LOGIT).topk(count + 1)
    margins = GATE_SLOPE * (ranked[:, :-1] - ranked[:, -1:])
    return indices[:, :-1], (margins + (1 - margins[:, :1]).relu()).clamp(max=1)


def gather_tiles(values: Tensor, indices: Tensor) -> Tensor:
    offsets = torch.arange(values.shape[0], device=values.device)[:, None] * values.shape[1]
    return values.flatten(0, 1).index_select(0, (indices + offsets).flatten()).unflatten(0, (-1, indices.shape[1]))


def _average_groups(features: Tensor, weights: Tensor) -> Tensor:
    """Map N×T×C features and N×2×T weights to N×2C means. A group with little weight shrinks toward zero."""
    return (weights @ features / (weights.sum(2, keepdim=True) + 0.5)).view(-1, 2 * int(features.shape[2]))
