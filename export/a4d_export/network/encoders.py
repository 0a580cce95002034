"""The encoders from a tile's pixels to its features. Each starts with high-pass filters, which have no bias."""

from typing import Any

import torch
from torch import Tensor, nn

from a4d_export.network.tiles import BLOCK_VALUE_COUNT, CELL_VALUE_COUNT, CELLS_PER_BLOCK, CONTEXT_WIDTH


class TileEncoder(nn.Module):
    """Maps ...×49×192 pixel values and the tiles' context to `width` features and a logit for each tile.

    Fine filters read each cell, and coarse filters each block. A fourth root compresses their magnitudes, which are
    first averaged over the block.
    """

    def __init__(self, fine_count: int, coarse_count: int, block_widths: list[int], width: int):
        super().__init__()
        self.fine_filters = nn.Linear(CELL_VALUE_COUNT, fine_count, bias=False)
        self.coarse_filters = nn.Linear(BLOCK_VALUE_COUNT, coarse_count, bias=False)
        self.block_layers = build_layers(fine_count + coarse_count, *block_widths)
        self.summary_width = block_widths[-1]
        self.tile_layers = build_layers(self.summary_width + CONTEXT_WIDTH, width, width)
        self.output = nn.Linear(width, 1)

    def forward(self, tiles: Tensor, context: Tensor) -> tuple[Tensor, Tensor]:
        return self.encode_summaries(self.summarize_tiles(tiles), context)

    def summarize_tiles(self, tiles: Tensor) -> Tensor:
        """Return a row for each tile: the mean of its blocks' features."""
        fine = self.fine_filters(tiles.reshape(-1, CELL_VALUE_COUNT)).unflatten(0, (-1, CELLS_PER_BLOCK))
        coarse = self.coarse_filters(tiles.reshape(-1, BLOCK_VALUE_COUNT))[:, None]
        blocks = self.block_layers(torch.cat([_BlockMagnitudes.apply(fine), _BlockMagnitudes.apply(coarse)], 1))
        return blocks.unflatten(0, (-1, tiles.shape[-2])).sum(1) / tiles.shape[-2]

    def encode_summaries(self, summaries: Tensor, context: Tensor) -> tuple[Tensor, Tensor]:
        """`context` is N×T×CONTEXT_WIDTH. Return N×T×`width` features and N×T logits."""
        features = self.tile_layers(torch.cat([summaries, context.reshape(-1, CONTEXT_WIDTH)], 1))
        view_count = context.shape[0]
        return features.view(view_count, -1, self.output.in_features), self.output(features).view(view_count, -1)


def compress_magnitudes(magnitudes: Tensor) -> Tensor:
    """Two square roots take a sixth of the time of a logarithm in ONNX Runtime."""
    return (magnitudes + 1).sqrt().sqrt()


def build_layers(*widths: int) -> nn.Sequential:
    """Dense layers from the first of `widths` to the last, each followed by a ReLU."""
    return nn.Sequential(*(part for sizes in zip(widths, widths[1:]) for part in (nn.Linear(*sizes), nn.ReLU(True))))


class _BlockMagnitudes(torch.autograd.Function):
    """Maps B×K×F responses to their B×F compressed mean magnitudes. It needs fewer passes than autograd's gradient."""

    @staticmethod
    def forward(context: Any, responses: Tensor) -> Tensor:
        magnitudes = responses.abs()
        roots = compress_magnitudes(magnitudes.mean(1) if responses.shape[1] > 1 else magnitudes[:, 0])
        context.save_for_backward(responses, roots)
        return roots

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        responses, roots = context.saved_tensors
        return responses.sign().mul_((gradient / roots.pow(3).mul_(4 * responses.shape[1]))[:, None])
