"""The input of an attack function."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor, nn

from a4d_eval.budgets import Budget


@dataclass(frozen=True)
class WhiteBoxDetector:
    """What an adaptive attacker has: a differentiable score, and the threshold to stay below."""

    fingerprint: str
    score: Callable[[Tensor], Tensor]
    threshold: float


@dataclass(frozen=True)
class AttackJob:
    model: nn.Module
    images: Tensor  # N×3×H×W in [0, 1]
    labels: Tensor
    eps: float  # on the [0, 1] scale
    budget: Budget
    seed: int
    detector: WhiteBoxDetector | None = None
