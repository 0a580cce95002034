"""Tests whether new images still resemble the calibration set. If they do, their p-values are uniform."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from a4d.errors import A4dError, logger
from a4d.model.false_alarm import compute_alarm_rank
from a4d.model.metadata import Metadata
from a4d.storage import StrPath, read_text_lines
from a4d.tables import parse_table

MIN_IMAGES = 20
SIGNIFICANCE = 0.005  # for each of two tests: a false warning in at most one run of a hundred


@dataclass(frozen=True)
class Drift:
    """The result of a drift test: the alarm count and the distance from uniform, each with its p-value."""

    count: int
    alarms: int
    promised_rate: float
    median_p_value: float
    distance: float  # Kolmogorov-Smirnov, between the new scores and the calibration's
    distance_p_value: float
    alarms_p_value: float
    error_count: int = 0  # of further images, which could not be scored

    @property
    def alarm_rate(self) -> float:
        """The fraction of the images that were flagged."""
        return self.alarms / self.count

    @property
    def drifted(self) -> bool:
        """Whether either test is significant."""
        return min(self.distance_p_value, self.alarms_p_value) < SIGNIFICANCE

    def format_summary(self) -> str:
        if self.alarms_p_value < SIGNIFICANCE:
            finding = "Drift: too many alarms. Either these images are under attack, or they are noisier"
        elif self.drifted and self.median_p_value > 0.5:
            finding = "Drift: weak attacks may be missed. These images score lower"
        else:
            finding = "Drift: these images score higher or vary differently"
        advice = f"{finding} than the calibration's.\nIf they are clean, recalibrate on them with `a4d calibrate`."
        conclusion = advice if self.drifted else "No drift found; there is no need to recalibrate."
        if self.error_count:
            conclusion = (advice if self.drifted else f"No drift found in the {self.count} scored images.") + (
                f"\nIncomplete: {self.error_count} of {self.count + self.error_count} images could not be scored, "
                "so the test says nothing about them."
            )
        return (
            f"Alarms: {self.alarms} of {self.count} images, {self.alarm_rate:.1%} against the "
            f"{self.promised_rate:.1%} promised (p = {self.alarms_p_value:.2g})\n"
            f"P-values: median {self.median_p_value:.2f} against 0.50, distance from uniform "
            f"{self.distance:.2f} (p = {self.distance_p_value:.2g})\n{conclusion}"
        )


def measure_drift(p_values: Sequence[float], metadata: Metadata, error_count: int = 0) -> Drift:
    """Compare recent p-values with the calibration. Both tests account for the calibration being a finite sample.

    Args:
        p_values: The `p_value` of each recent image.
        metadata: The metadata of the detector that scored them.
        error_count: The number of further images that could not be scored, which the summary reports.

    Returns:
        The alarm rate, both tests' p-values, and whether they indicate drift.

    Raises:
        A4dError: There are fewer than 20 p-values.
    """
    count, calibration_count = len(p_values), metadata.calibration_count
    if count < MIN_IMAGES:
        failed = f", and {error_count} could not be" if error_count else ""
        raise A4dError(f"only {count} images were scored{failed}; a drift test needs at least {MIN_IMAGES}")
    ordered = np.sort(p_values)
    if ordered[0] * (calibration_count + 1) < 0.9:
        raise A4dError(
            f"p_value={ordered[0]:g} is below the minimum for a calibration of {calibration_count} images; "
            "give the detector file that produced the scores"
        )
    fraction_above = np.rint(ordered * (calibration_count + 1) - 1) / calibration_count
    steps = np.arange(count + 1) / count
    distance = float(max((steps[1:] - fraction_above).max(), (fraction_above - steps[:-1]).max()))
    distance_p_value = min(
        1.0, 2 * math.exp(-2 * distance**2 * count * calibration_count / (count + calibration_count))
    )
    alarms = int((ordered <= metadata.false_alarm).sum())
    rank = compute_alarm_rank(metadata.false_alarm, calibration_count)
    # The real alarm rate of a calibration is Beta(rank, calibration_count + 1 - rank), so the count is beta-binomial.
    tail = _compute_beta_binomial_tail(alarms, count, rank, calibration_count + 1 - rank)
    median = float(np.median(ordered))
    return Drift(count, alarms, metadata.false_alarm, median, distance, distance_p_value, min(tail, 1.0), error_count)


def read_p_values(path: StrPath) -> list[float]:
    """Read the p-values from the output of `a4d score`. Error rows have none, and a warning counts them.

    Args:
        path: A UTF-8 file of JSON lines or CSV.

    Returns:
        The p-values, in order.

    Raises:
        A4dError: The file has no rows, or a row has neither a valid p-value nor an error status.
    """
    p_values, error_count = read_scores(path)
    if error_count:
        logger.warning("%s: skipped %d error rows of %d", path, error_count, error_count + len(p_values))
    return p_values


def read_scores(path: StrPath) -> tuple[list[float], int]:
    """Return what `read_p_values` does, and the number of error rows."""
    lines = read_text_lines(Path(path))
    try:
        is_json = any(line.startswith("{") for line in lines[:1])
        rows = list(map(json.loads, lines)) if is_json else parse_table(lines, "p_value")
    except json.JSONDecodeError as error:
        raise A4dError(f"{path}: {error.doc[:60]!r} is not valid JSON: {error.msg}") from None
    if not rows:
        raise A4dError(f"{path}: no p_value column; write the file with `a4d score --format jsonl` or csv")
    p_values = []
    for number, row in enumerate(rows, 1):
        try:
            if row.get("status") != "error":
                p_values.append(float(str(row["p_value"]).replace(",", ".")))  # a spreadsheet's decimal comma
                if not 0 < p_values[-1] <= 1:
                    raise ValueError
        except (AttributeError, KeyError, ValueError):
            raise A4dError(f"{path}: row {number} has no p_value in (0, 1]: {str(row)[:120]}") from None
    return p_values, len(rows) - len(p_values)


def _compute_beta_binomial_tail(k: int, n: int, a: int, b: int) -> float:
    """Return P(X >= k), from the ratios of successive probabilities."""
    counts = np.arange(n, dtype=float)
    log_weights = np.cumsum(np.log(np.r_[1, (n - counts) * (counts + a) / ((counts + 1) * (n - counts - 1 + b))]))
    weights = np.exp(log_weights - log_weights.max())
    return float(weights[k:].sum() / weights.sum())
