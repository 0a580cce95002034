"""The residual network in the form that is exported: its layers on cells and blocks are convolutions on the view.

The outputs equal those of `ResidualNetwork`. ONNX Runtime runs this form faster, because no pixel is
transposed, and it fuses each activation with its convolution.
"""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn.functional import avg_pool2d, leaky_relu

from a4d.image.crops import CROP_SIZE, CROPS_PER_STRIP
from a4d.image.resize import SIZE
from a4d_export.network.encoders import TileEncoder, compress_magnitudes
from a4d_export.network.model import NetworkOutputs, ResidualNetwork, combine_branches
from a4d_export.network.tiles import BLOCKS_PER_SIDE, CELL_SIZE, build_layout

ROW_LENGTH, TILE_ROW_LENGTH = 3 * SIZE, 3 * CROP_SIZE  # a view is read as one channel, with R, G and B side by side


class ConvolutionalNetwork(nn.Module):
    def __init__(self, network: ResidualNetwork) -> None:
        super().__init__()
        self.network = network
        self.every_tile = Summarizer([network.sensitive.screen, network.robust.encoder])
        self.selected_tiles = Summarizer([network.sensitive.detail])

    def forward(self, views: Tensor) -> NetworkOutputs:
        """`views` is float N×H×224×3, with values from 0 to 255."""
        row_maxima = views.reshape(-1, TILE_ROW_LENGTH).amax(1)
        maxima = row_maxima.view(-1, CROP_SIZE, CROPS_PER_STRIP).amax(1).view(views.shape[0], -1)
        layout = build_layout(maxima > 0)
        # A running count, not an `arange`: a GPU runtime would compute that on the host, outside its CUDA graph.
        tile_indices = (maxima >= 0).long().flatten().cumsum(0).view_as(maxima) - 1

        def summarize_selected(indices: Tensor) -> Tensor:
            return self.selected_tiles(_gather_tiles(views, tile_indices.gather(1, indices).reshape(-1, 1)))[0]

        screen, robust = self.every_tile(views.reshape(views.shape[0], 1, -1, ROW_LENGTH))
        sensitive = self.network.sensitive.run_cascade(screen, summarize_selected, layout)
        return combine_branches(sensitive, *self.network.robust.pool_summaries(robust, layout))


class Summarizer(nn.Module):
    """Does what `summarize_tiles` does for each of `encoders`, in one pass over images of one channel."""

    def __init__(self, encoders: Sequence[TileEncoder]) -> None:
        super().__init__()
        fine = torch.cat([encoder.fine_filters.weight for encoder in encoders])
        self.fine_filters = _build_convolution(fine.view(-1, 1, CELL_SIZE, 3 * CELL_SIZE))
        coarse = torch.cat([encoder.coarse_filters.weight for encoder in encoders])
        coarse = coarse.view(-1, 2, 2, CELL_SIZE, 3 * CELL_SIZE).transpose(2, 3)
        self.coarse_filters = _build_convolution(coarse.reshape(-1, 1, 2 * CELL_SIZE, 6 * CELL_SIZE))
        self.body = Body(encoders)
        self.widths = [encoder.summary_width for encoder in encoders]

    def forward(self, images: Tensor) -> list[Tensor]:
        # This equals `abs`, which ONNX Runtime would not fuse with the convolution.
        fine, coarse = (leaky_relu(filters(images), -1.0) for filters in (self.fine_filters, self.coarse_filters))
        summaries = self.body(compress_magnitudes(avg_pool2d(fine, 2)), compress_magnitudes(coarse))
        rows = summaries.permute(0, 2, 3, 1).reshape(-1, sum(self.widths))
        return [rows.narrow(1, sum(self.widths[:index]), width) for index, width in enumerate(self.widths)]


class Body(nn.Module):
    """The layers from compressed magnitudes to each tile's mean. Several encoders' weights form a block diagonal."""

    def __init__(self, encoders: Sequence[TileEncoder]) -> None:
        super().__init__()
        # The first block layer reads a concatenation. As a sum of two convolutions, it copies nothing.
        first_layers = [cast(nn.Linear, encoder.block_layers[0]) for encoder in encoders]
        counts = [encoder.coarse_filters.out_features for encoder in encoders]
        fine = torch.block_diag(*(layer.weight[:, :-count] for layer, count in zip(first_layers, counts)))
        coarse = torch.block_diag(*(layer.weight[:, -count:] for layer, count in zip(first_layers, counts)))
        self.fine_layer = _build_convolution(fine[..., None, None], torch.cat([layer.bias for layer in first_layers]))
        self.coarse_layer = _build_convolution(coarse[..., None, None])
        self.block_layers = _merge_layers([encoder.block_layers[2:] for encoder in encoders])

    def forward(self, fine: Tensor, coarse: Tensor) -> Tensor:
        blocks = (self.fine_layer(fine) + self.coarse_layer(coarse)).relu()
        return avg_pool2d(self.block_layers(blocks), BLOCKS_PER_SIDE)


def _gather_tiles(views: Tensor, indices: Tensor) -> Tensor:
    """Map K×1 indices, counted over the whole batch, to K×1×56×168 tiles."""
    first_rows = indices + indices.div(CROPS_PER_STRIP, rounding_mode="trunc") * CROPS_PER_STRIP * (CROP_SIZE - 1)
    rows = first_rows + torch.arange(CROP_SIZE, device=views.device) * CROPS_PER_STRIP
    return views.reshape(-1, TILE_ROW_LENGTH).index_select(0, rows.flatten()).view(-1, 1, CROP_SIZE, TILE_ROW_LENGTH)


def _merge_layers(stacks: Sequence[nn.Sequential]) -> nn.Sequential:
    """Run stacks of dense layers and ReLUs, of equal depth, side by side as 1×1 convolutions."""
    merged = nn.Sequential()
    for layers in zip(*(list(stack)[::2] for stack in stacks), strict=True):
        weight = torch.block_diag(*(layer.weight for layer in layers))[..., None, None]
        merged.extend([_build_convolution(weight, torch.cat([layer.bias for layer in layers])), nn.ReLU()])
    return merged


def _build_convolution(weight: Tensor, bias: Tensor | None = None) -> nn.Conv2d:
    """Its windows do not overlap."""
    output_count, input_count, height, width = weight.shape
    layer = nn.Conv2d(input_count, output_count, (height, width), (height, width), bias=False, device="meta")
    layer.weight = nn.Parameter(weight.detach().clone(), requires_grad=False)
    layer.bias = None if bias is None else nn.Parameter(bias.detach().clone(), requires_grad=False)
    return layer
