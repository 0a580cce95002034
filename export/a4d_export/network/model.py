"""The whole residual network."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from a4d_export.network.robust import RobustBranch
from a4d_export.network.sensitive import SensitiveBranch, SensitiveOutputs
from a4d_export.network.tiles import compute_layout, split_tiles


class NetworkOutputs(NamedTuple):
    heads: Tensor  # N×2: the logits of the sensitive and the robust branch. The view's logit is their maximum.
    tile_logits: Tensor  # N×T×2: the same for each tile, for heat maps. Those of padding have no meaning.


class ResidualNetwork(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.sensitive, self.robust = SensitiveBranch(), RobustBranch()

    def forward(self, views: Tensor) -> NetworkOutputs:
        """`views` is N×H×224×3, with values from 0 to 255 of any type."""
        return self.score_tiles(split_tiles(views.float()))

    def score_tiles(self, tiles: Tensor) -> NetworkOutputs:
        layout = compute_layout(tiles)
        return combine_branches(self.sensitive(tiles, layout), *self.robust(tiles, layout))


def combine_branches(sensitive: SensitiveOutputs, robust_logit: Tensor, robust_tile_logits: Tensor) -> NetworkOutputs:
    tile_logits = sensitive.screen_logits.scatter(1, sensitive.selected_indices, sensitive.selected_logits)
    heads = torch.stack([sensitive.logit, robust_logit], 1)
    return NetworkOutputs(heads, torch.stack([tile_logits, robust_tile_logits], 2))
