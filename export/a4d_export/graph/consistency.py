"""The blur behind the `consistency` head, which measures how far it moves CLIP's embedding."""

import numpy as np

from a4d.image.resize import SIZE
from a4d.model.graph import GraphBuilder, make_int64_array

BLUR_SIGMA, BLUR_RADIUS = 1.5, 4


def compute_blur_taps() -> np.ndarray:
    taps = np.exp(-0.5 * (np.arange(-BLUR_RADIUS, BLUR_RADIUS + 1) / BLUR_SIGMA) ** 2)
    return taps / taps.sum()


def add_blur(builder: GraphBuilder, pixels: str) -> str:
    """Blur float N×224×224×3 `pixels`, with the edges repeated. Each is convolved as one channel, in place of three."""
    add, ints, taps = builder.add_node, make_int64_array, compute_blur_taps()
    padded = add("Pad", pixels, np.tile(ints(0, BLUR_RADIUS, BLUR_RADIUS, 0), 2), mode="edge")
    planes = add("Reshape", padded, ints(0, 1, SIZE + 2 * BLUR_RADIUS, -1))
    blurred = add("Conv", add("Conv", planes, taps.reshape(1, 1, -1, 1)), taps.reshape(1, 1, 1, -1), dilations=[1, 3])
    return add("Reshape", blurred, ints(0, SIZE, SIZE, 3))
