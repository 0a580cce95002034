"""Random draws that the training modules share."""

import math
from collections.abc import Mapping
from statistics import NormalDist
from typing import TypeVar

import cv2
import numpy as np

T = TypeVar("T")
NORMAL_QUANTILES = np.array([NormalDist().inv_cdf((index + 0.5) / 256) for index in range(256)], np.float32)


def sample_log_uniform(rng: np.random.Generator, low: float, high: float) -> float:
    return float(low * (high / low) ** rng.random())


def choose_weighted(rng: np.random.Generator, weights: Mapping[T, float]) -> T:
    """Return one key of `weights`, with a probability proportional to its value."""
    cumulative = np.cumsum(list(weights.values()))
    return list(weights)[int(np.searchsorted(cumulative, rng.random() * cumulative[-1]))]


def sample_region(
    rng: np.random.Generator, array: np.ndarray, height: int, width: int, alignment: int = 1
) -> np.ndarray:
    """A height×width region whose origin is a multiple of `alignment`. A smaller `array` is mirrored."""
    spare = (array.shape[0] - height, array.shape[1] - width)
    top, left = (alignment * int(rng.integers(max(extent, 0) // alignment + 1)) for extent in spare)
    region = np.ascontiguousarray(array[top : top + height, left : left + width])
    if min(spare) >= 0:
        return region
    return cv2.copyMakeBorder(region, 0, max(-spare[0], 0), 0, max(-spare[1], 0), cv2.BORDER_REFLECT)


def sample_window(rng: np.random.Generator, shape: tuple[int, ...], height: int, width: int) -> tuple[slice, slice]:
    """The rows and columns of a height×width rectangle at a random position in an array of `shape`."""
    top, left = int(rng.integers(shape[0] - height + 1)), int(rng.integers(shape[1] - width + 1))
    return slice(top, top + height), slice(left, left + width)


def sample_gaussian(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    """Standard normal float32 values. A table of quantiles is four times as fast as numpy's generator."""
    return cv2.LUT(np.frombuffer(rng.bytes(math.prod(shape)), np.uint8), NORMAL_QUANTILES).reshape(shape)
