"""Counts the views of a file for its false-alarm rate. docs/file-format.md specifies the rule."""

from collections import defaultdict

import numpy as np

from a4d.image.arrays import Pixels

BLOCK_SIZE = 28
MAX_MEAN_DIFFERENCE = 2  # in levels, in every block


class DistinctViewCounter:
    """Near-identical views are not independent chances of a false alarm, so they count as one.

    It never decides which views are scored, and a lower count only makes a file more likely to be flagged.
    """

    def __init__(self) -> None:
        self.count = 0
        self._block_sums_by_height: defaultdict[int, list[np.ndarray]] = defaultdict(list)

    def add_view(self, pixels: Pixels) -> None:
        rows = pixels.reshape(len(pixels) // BLOCK_SIZE, BLOCK_SIZE, -1).sum(1, np.uint16)
        block_sums = rows.reshape(-1, 3 * BLOCK_SIZE).sum(1, np.int32)
        counted = self._block_sums_by_height[len(pixels)]
        if not counted or np.abs(counted - block_sums).max(1).min() > MAX_MEAN_DIFFERENCE * 3 * BLOCK_SIZE**2:
            counted.append(block_sums)
            self.count += 1
