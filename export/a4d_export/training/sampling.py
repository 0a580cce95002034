"""Random draws that the training modules share."""

from collections.abc import Mapping
from typing import TypeVar

import numpy as np

T = TypeVar("T")


def sample_log_uniform(rng: np.random.Generator, low: float, high: float) -> float:
    return float(low * (high / low) ** rng.random())


def choose_weighted(rng: np.random.Generator, weights: Mapping[T, float]) -> T:
    """Return one key of `weights`, with a probability proportional to its value."""
    cumulative = np.cumsum(list(weights.values()))
    return list(weights)[int(np.searchsorted(cumulative, rng.random() * cumulative[-1]))]
