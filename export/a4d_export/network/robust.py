"""The branch for strong perturbations, which is trained against an attacker who lowers its logit."""

import torch
from torch import Tensor, nn

from a4d_export.network.encoders import TileEncoder
from a4d_export.network.tiles import TileLayout

TEMPERATURE = 3.0
MAX_TILE_LOGIT = 60.0  # keeps the exponentials within the range of float32
EMPTY_SUM = 1e-12  # keeps the logit of a group without tiles finite


class RobustBranch(nn.Module):
    """It reads every tile, so the cascade's selection cannot hide one from it.

    `scale` and `offset` put its logit on the scale of the sensitive branch. Training fits them last.
    """

    scale: Tensor
    offset: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.encoder = TileEncoder(32, 32, [48], 48)
        self.register_buffer("scale", torch.ones(()))
        self.register_buffer("offset", torch.zeros(()))

    def forward(self, tiles: Tensor, layout: TileLayout) -> tuple[Tensor, Tensor]:
        """Return the N logits of the views, and the N×T logits of their tiles."""
        return self.pool_summaries(self.encoder.summarize_tiles(tiles), layout)

    def pool_summaries(self, summaries: Tensor, layout: TileLayout) -> tuple[Tensor, Tensor]:
        tile_logits = self.encoder.encode_summaries(summaries, layout.context)[1]
        # The resized tiles and the crops are pooled separately: one sum would raise every view that has crops.
        weights = layout.groups / layout.groups.sum(2, keepdim=True).clamp(min=1)
        logits = pool_logits(tile_logits[:, None], weights).amax(1)
        return logits * self.scale + self.offset, tile_logits * self.scale + self.offset


def pool_logits(tile_logits: Tensor, weights: Tensor | float) -> Tensor:
    """A soft maximum over the last axis. It rises with every tile's logit, so no tile can cancel another."""
    exponentials = (tile_logits.clamp(-MAX_TILE_LOGIT, MAX_TILE_LOGIT) / TEMPERATURE).exp()
    return TEMPERATURE * ((exponentials * weights).sum(-1) + EMPTY_SUM).log()
