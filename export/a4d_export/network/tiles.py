"""The layout that the network reads: tiles of 7×7 blocks, each of 2×2 cells of 4×4 RGB pixels.

Blocks and cells do not overlap, so every layer is one matrix product.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from a4d.image.crops import CROP_SIZE, CROPS_PER_STRIP, count_tiles
from a4d.image.resize import SIZE

CELL_SIZE = 4
CELLS_PER_BLOCK, CELL_VALUE_COUNT = 4, CELL_SIZE**2 * 3
BLOCK_VALUE_COUNT = CELLS_PER_BLOCK * CELL_VALUE_COUNT
BLOCKS_PER_SIDE = CROP_SIZE // (2 * CELL_SIZE)
RESIZED_TILE_COUNT = count_tiles(SIZE)
CONTEXT_WIDTH = 3
MAX_CONTEXT_CROP_COUNT = 66  # that of a 1080p frame, the largest in training


class TileLayout(NamedTuple):
    """What is known about the T tiles of N views, apart from their pixels."""

    groups: Tensor  # N×2×T: 1 for the tiles of the resized image, then 1 for the crops that are not padding
    context: Tensor  # N×T×CONTEXT_WIDTH: whether the tile is a crop, whether its view has crops, and how many


def split_tiles(views: Tensor) -> Tensor:
    """Map N×H×224×3 pixels to N×T×49×192, of the same type."""
    rows, columns = (BLOCKS_PER_SIDE, 2, CELL_SIZE), (CROPS_PER_STRIP, BLOCKS_PER_SIDE, 2, CELL_SIZE * 3)
    blocks = views.reshape(-1, *rows, *columns).permute(0, 4, 1, 5, 2, 6, 3, 7)
    return blocks.reshape(views.shape[0], -1, BLOCKS_PER_SIDE**2, BLOCK_VALUE_COUNT)


def compute_layout(tiles: Tensor) -> TileLayout:
    """An all-zero crop is padding."""
    return build_layout(tiles.flatten(2).amax(2) > 0)


def build_layout(is_nonzero: Tensor) -> TileLayout:
    """`is_nonzero` is an N×T mask of the tiles."""
    is_used = is_nonzero.float()
    is_resized = (is_used.clamp(min=1).cumsum(1) <= RESIZED_TILE_COUNT).float()
    is_crop = is_used * (1 - is_resized)
    crop_count = is_crop.sum(1, keepdim=True).clamp(max=MAX_CONTEXT_CROP_COUNT).expand_as(is_crop)
    context = torch.stack([is_crop, crop_count.clamp(max=1), (crop_count + 1).log() / 2], 2)
    return TileLayout(torch.stack([is_resized, is_crop], 1), context)
