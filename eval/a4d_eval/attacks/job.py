"""The input of an attack function."""

from dataclasses import dataclass

from torch import Tensor, nn

from a4d_eval.attacks.white_box import WhiteBoxDetector
from a4d_eval.budgets import Budget


@dataclass(frozen=True)
class AttackJob:
    model: nn.Module
    images: Tensor  # N×3×H×W in [0, 1]
    labels: Tensor
    eps: float  # on the [0, 1] scale
    budget: Budget
    seed: int
    detector: WhiteBoxDetector | None = None
    targeted: bool = False  # whether `labels` are the classes to reach, not the classes to leave

    def compute_step_size(self, step_count: int) -> float:
        """The steps together span 2.5 eps, as in Madry et al., so that they can cross the whole range."""
        return self.eps * min(2.5 / step_count, 1)
