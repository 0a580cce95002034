"""Compares a detector file, on any backend, with the same score in plain PyTorch."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch

from a4d.detector import Detector
from a4d.image.arrays import Pixels
from a4d.model.metadata import CLIP_HEADS
from a4d_eval.reference import Reference
from a4d_export.tensors import to_tensor

# The largest permitted error of a head, in standard deviations of the clean score.
TOLERANCES = {"fp32": 0.01, "fp16": 0.1, "bf16": 0.5, "int8": 1.0}
# INT8 moves CLIP's score much further. Its false-alarm rate holds because the head is calibrated on the INT8 encoder.
CLIP_INT8_TOLERANCE = 3.0


@dataclass(frozen=True)
class Parity:
    """Per image: the largest error of a head, whether it is out of tolerance, and whether the verdict differs."""

    errors: np.ndarray  # in standard deviations of the clean score
    exceeds_tolerance: np.ndarray
    verdict_differs: np.ndarray
    arithmetic: str

    @property
    def passed(self) -> bool:
        """Whether every head and every verdict is within tolerance."""
        return not self.exceeds_tolerance.any()

    def format_summary(self) -> str:
        return (
            f"largest error {self.errors.max():.5f} clean standard deviations (mean {self.errors.mean():.5f}); "
            f"{self.exceeds_tolerance.sum()} images exceed the {self.arithmetic} tolerance; "
            f"{self.verdict_differs.sum()} of {len(self.errors)} verdicts differ"
        )


def verify(detector: Detector, batches: Iterable[Pixels], reference: Reference | None = None) -> Parity:
    """Compare the score, each head and the verdict with PyTorch's.

    Args:
        detector: An open detector.
        batches: uint8 N×H×224×3 views: resized images, with or without strips of crops.
        reference: The PyTorch model. The default is built from the detector's file.

    Returns:
        The errors, and whether they are within tolerance.

    Raises:
        A4dError: The file has an earlier format version.
        ImageError: A batch has another type or shape.
    """
    metadata = detector.metadata
    reference = reference or Reference(metadata, device=torch.device("cpu"), path=detector.path)  # a GPU uses TF32
    tolerances = np.full(len(metadata.heads), TOLERANCES[detector.arithmetic])
    if metadata.has_clip and detector.arithmetic == "int8":
        tolerances[np.isin(metadata.heads, CLIP_HEADS)] = CLIP_INT8_TOLERANCE
    rows = []
    for pixels in batches:
        heads, score, adversarial = detector.infer(pixels, ["heads", "score", "adversarial"])
        with torch.no_grad():
            expected = reference.compute_heads(to_tensor(pixels).cpu()).numpy()
        # Each head is compared, or a fault in one that is seldom the highest would go unnoticed.
        errors = np.maximum(np.abs(heads - expected), np.abs(score - heads.max(1))[:, None]) / metadata.clean_deviation
        margins = (expected.max(1) - metadata.threshold) / metadata.clean_deviation
        differs = adversarial != (margins > 0)
        # A verdict may differ only for an image that is within the tolerance of the threshold.
        exceeds = ~(errors <= tolerances).all(1) | differs & (np.abs(margins) > tolerances.min())
        rows.append((errors.max(1), exceeds, differs))
    errors, exceeds, differs = map(np.concatenate, zip(*rows))
    return Parity(errors, exceeds, differs, detector.arithmetic)
