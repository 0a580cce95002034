"""How well scores separate attacked images from clean ones. Every figure is in percent."""

from dataclasses import dataclass

import numpy as np
from sklearn.metrics import roc_auc_score, roc_curve

from a4d.model.false_alarm import compute_alarm_rank
from a4d.model.metadata import Metadata
from a4d_eval.reporting.serialization import map_to_key

RESAMPLES = 1000
STRICT_RATE = 0.001


@dataclass(frozen=True)
class DetectionMetrics:
    count: int
    auroc: float
    low: float  # the 95% bootstrap interval
    high: float
    detection_at_1: float | None = map_to_key("caught_at_1")  # at the threshold that flags 1% of the clean images
    detection_at_5: float | None = map_to_key("caught_at_5")


def compute_flagged_percent(flags: np.ndarray) -> float | None:
    return round(100 * float(flags.mean()), 2) if len(flags) else None


def compute_strict_flagged_percent(p_values: np.ndarray, metadata: Metadata) -> float | None:
    """Return the percent flagged at STRICT_RATE, or None if the file's calibration is too small for that rate."""
    if compute_alarm_rank(STRICT_RATE, metadata.calibration_count) < 1:
        return None
    return compute_flagged_percent(p_values <= STRICT_RATE)


def compute_detection_metrics(clean: np.ndarray, attacked: np.ndarray) -> DetectionMetrics | None:
    if not len(attacked):
        return None
    wins = (attacked[:, None] > clean) + 0.5 * (attacked[:, None] == clean)
    rng = np.random.default_rng(0)
    rows, columns = (rng.multinomial(n, np.full(n, 1 / n), RESAMPLES) / n for n in wins.shape)
    low, high = np.quantile(((rows @ wins) * columns).sum(1), [0.025, 0.975])
    values = (round(float(value), 2) for value in (compute_auroc(clean, attacked), 100 * low, 100 * high))
    return DetectionMetrics(len(attacked), *values, *(compute_detection_rate(clean, attacked, r) for r in (0.01, 0.05)))


def compute_auroc(clean: np.ndarray, attacked: np.ndarray) -> float:
    return 100 * float(roc_auc_score(*_label_scores(clean, attacked)))


def compute_detection_rate(clean: np.ndarray, attacked: np.ndarray, false_alarm: float) -> float | None:
    """Return the percent above the lowest threshold that at most `false_alarm` of the clean scores exceed.

    Return None if there are too few clean scores to resolve that rate.
    """
    if len(clean) * false_alarm < 1:
        return None
    threshold = np.sort(clean)[-1 - int(false_alarm * len(clean) + 1e-9)]
    return compute_flagged_percent(attacked > threshold)


def compute_roc(clean: np.ndarray, attacked: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    false_alarms, detections, _ = roc_curve(*_label_scores(clean, attacked))
    return 100 * false_alarms, 100 * detections


def _label_scores(clean: np.ndarray, attacked: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return np.r_[np.zeros(len(clean)), np.ones(len(attacked))], np.r_[clean, attacked]
