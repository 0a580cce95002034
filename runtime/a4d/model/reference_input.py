"""The self-test input that a detector file stores as one tile."""

import numpy as np

from a4d.image.arrays import Pixels
from a4d.image.resize import SIZE

REFERENCE_TILE_SIZE = 32


def build_reference_image(tile_hex: str) -> Pixels:
    """Repeat the 32×32 RGB tile to 1×224×224×3."""
    tile = np.frombuffer(bytes.fromhex(tile_hex), np.uint8).reshape(1, REFERENCE_TILE_SIZE, REFERENCE_TILE_SIZE, 3)
    return np.tile(tile, (1, SIZE // REFERENCE_TILE_SIZE, SIZE // REFERENCE_TILE_SIZE, 1))
