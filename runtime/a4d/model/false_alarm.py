"""The false-alarm rate: which rates a calibration supports, and the threshold that each implies."""

import math
from dataclasses import replace
from pathlib import Path

import numpy as np

from a4d.errors import A4dError
from a4d.model.metadata import Metadata
from a4d.model.protobuf import locate_initializers, read_first_operand, read_span

DEFAULT_FALSE_ALARM = 0.01
CLEAN_SCORES_NAME = "rank/clean_scores"
MIN_CALIBRATION_COUNT = 20
CONFIDENCE = 0.95


def compute_alarm_rank(false_alarm: float, calibration_count: int) -> int:
    """An image is flagged when fewer than this many calibration scores reach its own."""
    return math.floor(false_alarm * (calibration_count + 1) + 1e-9)


def check_calibration_count(count: int, false_alarm: float) -> None:
    if not 0 < false_alarm < 1:
        raise A4dError(f"the false-alarm rate must be between 0 and 1, such as 0.01 for 1%; got {false_alarm:g}")
    if count < MIN_CALIBRATION_COUNT or compute_alarm_rank(false_alarm, count) < 1:
        required_count = max(MIN_CALIBRATION_COUNT, math.ceil(1 / false_alarm - 1e-9) - 1)
        raise A4dError(
            f"a false-alarm rate of {false_alarm:g} needs at least {required_count} different clean images, and the "
            f"calibration has {count}; calibrate on more, or raise --false-alarm"
        )


def compute_threshold(clean_scores: np.ndarray, false_alarm: float) -> float:
    return float(np.sort(clean_scores)[-compute_alarm_rank(false_alarm, len(clean_scores))])


def compute_upper_bound(false_alarm: float, count: int) -> float:
    """Return the CONFIDENCE quantile of the real rate, which is Beta(rank, count + 1 - rank), by bisection."""
    alarms = np.arange(compute_alarm_rank(false_alarm, count))
    log_binomials = np.cumsum(np.log(np.r_[1, (count - alarms[:-1]) / alarms[1:]]))
    low, high = 0.0, 1.0
    for _ in range(40):
        rate = (low + high) / 2
        survival = np.exp(log_binomials + alarms * math.log(rate) + (count - alarms) * math.log1p(-rate)).sum()
        low, high = (rate, high) if survival > 1 - CONFIDENCE else (low, rate)
    return high


def override_false_alarm(path: Path, metadata: Metadata, false_alarm: float) -> Metadata:
    """Return the metadata that the file would have if it had been calibrated for `false_alarm`."""
    count = metadata.calibration_count
    check_calibration_count(count, false_alarm)
    with path.open("rb") as file:
        spans = locate_initializers(file)
        # As released, formats 1 and 2 number their constants. Their head's first comparison reads the clean scores.
        name = CLEAN_SCORES_NAME if CLEAN_SCORES_NAME in spans else read_first_operand(file, "head/", "Less")
        clean_scores = np.frombuffer(read_span(file, spans[name]), "<f4")
    return replace(
        metadata,
        false_alarm=float(false_alarm),
        threshold=compute_threshold(clean_scores, false_alarm),
        false_alarm_upper_bound=compute_upper_bound(false_alarm, count),
    )
