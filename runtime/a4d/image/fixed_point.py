"""The bicubic filter of format 2, which has 16-bit weights. Its products are exact in float64."""

from functools import lru_cache

import numpy as np

from a4d.image.arrays import Pixels

BLOCK_LENGTH = 8  # outputs in one matrix product; small products skip most of the zero weights
MAX_WEIGHT, MAX_FRACTION_BITS = 2**15 - 1, 21


def resample_columns(pixels: Pixels, scaled_height: int, top: int, row_count: int) -> Pixels:
    """Scale H×W×3 `pixels` to `scaled_height`, and return `row_count` rows from `top`."""
    if len(pixels) == scaled_height:
        return pixels[top : top + row_count]
    resampled = np.empty((row_count, *pixels.shape[1:]), np.uint8)
    blocks = resampled.reshape(-1, BLOCK_LENGTH, pixels[0].size)
    for block, start, weights in zip(blocks, *_compute_filter_blocks(len(pixels), scaled_height, top, row_count)):
        window = pixels[start : start + weights.shape[1]].astype(np.float64, order="C")
        block[...] = (weights @ window.reshape(len(window), -1) + 0.5).clip(0, 255)
    return resampled


@lru_cache(64)
def _compute_filter_blocks(length: int, scaled_length: int, start: int, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each block's first source index, and the weights as blocks × BLOCK_LENGTH × sources."""
    scale = length / scaled_length
    stretch = max(scale, 1.0)
    centres = (np.arange(scaled_length)[:, None] + 0.5) * scale
    sources = (centres - 2 * stretch + 0.5).clip(0).astype(int) + np.arange(int(4 * stretch) + 1)
    distances = np.abs((sources - centres + 0.5) * (1 / stretch))
    inner, outer = (1.5 * distances - 2.5) * distances**2 + 1, (((distances - 5) * distances + 8) * distances - 4) / -2
    taps = np.where(distances < 1, inner, outer) * ((distances < 2) & (sources < length))
    taps /= taps.sum(1, keepdims=True)
    fraction_bits = min(int(np.log2((MAX_WEIGHT + 0.5) / taps.max())), MAX_FRACTION_BITS)
    taps = np.trunc(taps * 2**fraction_bits + np.copysign(0.5, taps)) / 2**fraction_bits

    sources, taps = (values[start:][:count].reshape(-1, BLOCK_LENGTH, taps.shape[1]) for values in (sources, taps))
    window_length = min(int((sources[:, -1, -1] - sources[:, 0, 0]).max()) + 1, length)
    starts = np.minimum(sources[:, 0, 0], length - window_length)
    weights = np.zeros((len(starts), BLOCK_LENGTH, window_length + taps.shape[2]))
    np.put_along_axis(weights, sources - starts[:, None, None], taps, 2)
    return starts, weights[..., :window_length].copy()
