"""The encoders from a tile's pixels to its features. Each starts with high-pass filters, which have no bias."""

import torch
from torch import Tensor, nn

from a4d_export.network.tiles import BLOCK_VALUE_COUNT, CELL_VALUE_COUNT, CELLS_PER_BLOCK, CONTEXT_WIDTH


class TileEncoder(nn.Module):
    """Maps ...×49×192 pixel values and the tiles' context to `width` features and a logit for each tile.

    Fine filters read each cell, and coarse filters each block. A fourth root compresses their magnitudes. With a
    `cell_width`, a layer reads each cell's magnitudes. Without one, they are summed over the block, which is cheaper.
    """

    def __init__(self, fine_count: int, coarse_count: int, cell_width: int, block_widths: list[int], width: int):
        super().__init__()
        self.fine_filters = nn.Linear(CELL_VALUE_COUNT, fine_count, bias=False)
        self.coarse_filters = nn.Linear(BLOCK_VALUE_COUNT, coarse_count, bias=False)
        self.cell_layers = build_layers(fine_count, cell_width) if cell_width else None
        self.block_layers = build_layers((cell_width or fine_count) + coarse_count, *block_widths)
        self.tile_layers = build_layers(block_widths[-1] + CONTEXT_WIDTH, width, width)
        self.output = nn.Linear(width, 1)

    def forward(self, tiles: Tensor, context: Tensor) -> tuple[Tensor, Tensor]:
        return self.encode_summaries(self.summarize_tiles(tiles), context)

    def summarize_tiles(self, tiles: Tensor) -> Tensor:
        """Return a row for each tile: the mean of its blocks' features."""
        fine = self.fine_filters(tiles.reshape(-1, CELL_VALUE_COUNT)).abs()
        if self.cell_layers:
            fine = _average_rows(self.cell_layers(compress_magnitudes(fine)), CELLS_PER_BLOCK)
        else:
            fine = compress_magnitudes(_average_rows(fine, CELLS_PER_BLOCK))
        coarse = compress_magnitudes(self.coarse_filters(tiles.reshape(-1, BLOCK_VALUE_COUNT)).abs())
        return _average_rows(self.block_layers(torch.cat([fine, coarse], 1)), tiles.shape[-2])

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


def _average_rows(rows: Tensor, group_size: int) -> Tensor:
    return rows.view(-1, group_size, rows.shape[1]).sum(1) / group_size
