"""Finds the images of a calibration set that look attacked. They would raise the threshold above other attacks."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from a4d.errors import A4dError
from a4d.model.false_alarm import compute_alarm_rank
from a4d_calibrate.head import Features

SuspectPolicy = Literal["refuse", "drop", "keep"]
MIN_DEVIATIONS = 4.0  # above the set's median, so that a source whose images are all grainy has no suspects
# Of the residual network, so that a grainy photo among smooth ones is not a suspect. Training shifts its logit so
# that 1% of clean photos exceed zero, so the group's logit applies only if far more images than that do.
MIN_LOGIT, MIN_GROUP_LOGIT = 4.0, 0.0
MIN_GROUP_COUNT, MIN_GROUP_FRACTION = 3, 0.03  # the two are added
MAD_TO_DEVIATION = 1.4826
MAX_NAMED_COUNT = 20


def find_suspects(outputs: Features) -> np.ndarray:
    """Return a mask. `outputs` holds the `score` of each image, and its `residuals` if the file has that network."""
    values = outputs["residuals"].max(1) if "residuals" in outputs else outputs["score"]
    offsets = values - np.median(values)
    is_outlier = offsets > MIN_DEVIATIONS * MAD_TO_DEVIATION * np.median(np.abs(offsets))
    if "residuals" not in outputs:
        return is_outlier
    is_in_group = is_outlier & (values > MIN_GROUP_LOGIT)
    if is_in_group.sum() >= MIN_GROUP_COUNT + MIN_GROUP_FRACTION * len(values):
        return is_in_group
    return is_outlier & (values > MIN_LOGIT)


def check_suspect_count(names: Sequence[str], image_count: int, false_alarm: float) -> None:
    """Raise A4dError if there are so many suspects that one of them would be the threshold."""
    if len(names) >= compute_alarm_rank(false_alarm, image_count):
        omitted = f" and {len(names) - MAX_NAMED_COUNT} more" if len(names) > MAX_NAMED_COUNT else ""
        raise A4dError(
            f"{len(names)} of {image_count} calibration images look attacked and would set the threshold: "
            f"{', '.join(names[:MAX_NAMED_COUNT])}{omitted}; remove them, pass --drop-suspects to calibrate without "
            "them, or pass --keep-suspects if they are clean"
        )
