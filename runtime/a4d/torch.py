"""Guards a PyTorch classifier. This module imports PyTorch; `import a4d` does not."""

from typing import NamedTuple

import numpy as np
import torch

from a4d.detector import Detector
from a4d.image import sanitize as sanitizer
from a4d.image.arrays import find_channel_axis, to_pixel_batch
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
        sanitize: True, or a strength, to pass every image through `a4d.sanitize` before the classifier. The verdicts
            are still those of the original batch, and gradients pass through as if the images were unchanged.

    Raises:
        ValueError: `sanitize` is a strength that `a4d.sanitize` does not accept.
    """

    def __init__(
        self, classifier: torch.nn.Module, detector: Detector | None = None, *, sanitize: bool | float = False
    ) -> None:
        super().__init__()
        if sanitize:
            sanitizer.check_strength(sanitize)
        self.classifier, self.detector, self.strength = classifier, detector or Detector(), float(sanitize)

    def forward(self, images: torch.Tensor) -> GuardOutput:
        verdicts, scored = self._screen_batch(images)
        if images.is_floating_point():
            scored = scored + (images - images.detach())
        return GuardOutput(self.classifier(scored), verdicts)

    @torch.compiler.disable  # the detector's threads and native sessions cannot be traced
    def _screen_batch(self, images: torch.Tensor) -> tuple[BatchResult, torch.Tensor]:
        """Return the verdicts, and the classifier's input without a gradient."""
        verdicts, is_float = self.detector.score_batch(images), images.is_floating_point()
        if self.strength and len(images):
            pixels = np.stack([sanitizer.sanitize(image, self.strength) for image in to_pixel_batch(images)])
            axis = find_channel_axis(images.shape, is_float)
            levels = torch.from_numpy(pixels).movedim(3, axis).narrow(axis, 0, images.shape[axis]).to(images.device)
        else:
            levels = (images.detach().float() * 255).round() if is_float else images
        return verdicts, torch.empty_like(images).copy_(levels / 255 if is_float else levels)
