"""An adapter for the Adversarial Robustness Toolbox (ART). This module imports ART; `import a4d` does not."""

from typing import Any

import numpy as np
from art.defences.detector.evasion import EvasionDetector

from a4d.detector import Detector


class A4dDetector(EvasionDetector):
    """a4d as an ART `EvasionDetector`. `detect` returns the scores and p-values, and the verdicts.

    Args:
        detector: The detector. The default is the bundled one.
        clip_values: The range of floating-point inputs, as in an ART classifier.
    """

    defence_params = ["detector", "clip_values"]

    def __init__(self, detector: Detector | None = None, clip_values: tuple[float, float] = (0.0, 1.0)) -> None:
        super().__init__()
        self.detector, self.clip_values = detector or Detector(), clip_values

    def fit(self, x: np.ndarray, y: np.ndarray, batch_size: int = 128, nb_epochs: int = 20, **kwargs: Any) -> None:
        raise NotImplementedError("a4d needs no fitting; to calibrate it on clean images, use `a4d calibrate`")

    def detect(self, x: np.ndarray, batch_size: int = 128, **kwargs: Any) -> tuple[dict[str, np.ndarray], np.ndarray]:
        low, high = self.clip_values
        verdicts = self.detector.score_batch((x - low) / (high - low) if x.dtype.kind == "f" else x)
        return {"score": verdicts.score, "p_value": verdicts.p_value}, verdicts.adversarial
