"""Guards a PyTorch classifier. This module imports PyTorch; `import a4d` does not."""

from typing import NamedTuple

import torch

from a4d.detector import Detector
from a4d.result import BatchResult


class GuardOutput(NamedTuple):
    logits: torch.Tensor
    verdicts: BatchResult


class Guard(torch.nn.Module):
    """Wraps a classifier. Calling it on a batch returns `(logits, verdicts)`.

    The batch is what `Detector.score_batch` takes. The classifier receives floats rounded to 8 bits, as they were
    scored, so a perturbation that the rounding hides cannot reach it. Gradients pass through the rounding.

    Args:
        classifier: A module that takes the unnormalized batch. Put any normalization inside it.
        detector: The detector. The default is the bundled one.
    """

    def __init__(self, classifier: torch.nn.Module, detector: Detector | None = None) -> None:
        super().__init__()
        self.classifier, self.detector = classifier, detector or Detector()

    def forward(self, images: torch.Tensor) -> GuardOutput:
        verdicts = self.detector.score_batch(images)
        if images.is_floating_point():
            rounded = ((images.detach().float() * 255).round() / 255).to(images.dtype)
            images = rounded + (images - images.detach())
        return GuardOutput(self.classifier(images), verdicts)
