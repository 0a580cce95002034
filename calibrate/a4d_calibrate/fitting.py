"""Fits the scoring head to the features of clean images.

CLIP's features may come from fewer images than the residual network's, as they do in the built-in calibration.
"""

import numpy as np

from a4d.model.metadata import RESIDUAL_HEADS
from a4d_calibrate.head import Features, Head

FEATURE_NAMES = ("similarities", "consistency", "residuals")
FOLD_COUNT = 10
EMPTY = np.empty(0)
# A CLIP head's anchor is the value that maps to this quantile of the residual network's clean logits.
LOGIT_QUANTILE = 0.99
CONSISTENCY_ANCHOR_QUANTILE = 0.995
# The paper's score seldom detects what the other heads miss, so its anchor is far above its clean values: this many
# times the distance from their median to their 90th percentile.
PAPER_ANCHOR_WIDTHS = 6.0
CEILING_QUANTILE = 0.999  # of the clean logits
MIN_LOGIT_SPAN, MIN_CLIP_SPAN = 1.0, 1e-3  # nearly equal clean values would otherwise amplify rounding errors


def infer_method(features: Features) -> str:
    return "paper" if "residuals" not in features else "fused" if "similarities" in features else "fast"


def list_head_names(features: Features) -> list[str]:
    names = (["paper"], ["consistency"], RESIDUAL_HEADS)
    return [head for feature, heads in zip(FEATURE_NAMES, names) if feature in features for head in heads]


def fit_head(features: Features) -> Head:
    mean = deviation = pc1 = offsets = scales = ceiling = EMPTY
    if "similarities" in features:
        similarities = features["similarities"].astype(np.float64)
        mean, deviation = similarities.mean(0), np.maximum(similarities.std(0), 1e-9)
        standardized = (similarities - mean) / deviation
        pc1 = np.linalg.svd(standardized, full_matrices=False)[2][0]
        pc1 = pc1 if pc1.sum() > 0 else -pc1  # so that a higher score is more like the prompts
    if infer_method(features) == "fused":
        logits = features["residuals"].max(1)
        offsets, scales = _align_clip_heads(standardized @ pc1, features.get("consistency"), logits)
        if len(similarities) < len(logits):
            # Few images cannot support a small p-value, so the CLIP heads must not reach the scores that have one.
            ceiling = np.quantile(logits, [CEILING_QUANTILE]).astype(np.float32)
    return Head(mean, deviation, pc1, offsets, scales, ceiling)


def compute_clean_scores(features: Features) -> np.ndarray:
    """Return the scores that a new image is ranked among. None comes from a head that was fitted to its image."""
    logits = features["residuals"].max(1) if "residuals" in features else None
    if logits is not None and "similarities" not in features:
        return logits
    scores = np.empty(len(features["similarities"]), np.float32)
    row_features = {name: values for name, values in features.items() if len(values) == len(scores)}
    for held_out in np.array_split(np.random.default_rng(0).permutation(len(scores)), FOLD_COUNT):
        head = fit_head(features | {name: np.delete(values, held_out, 0) for name, values in row_features.items()})
        no_logits = {"residuals": np.full((len(held_out), len(RESIDUAL_HEADS)), -np.inf)}
        scores[held_out] = head.compute_scores(no_logits | select_rows(row_features, held_out))[0]
    if logits is None or len(logits) == len(scores):
        return scores
    # The CLIP scores repeat, so that each stands for its share of the images. The added one, at the ceiling, is the
    # new image that a conformal p-value counts. Pairing unrelated images adds the two branches' false alarms.
    ceiling = fit_head(features).ceiling
    return np.maximum(logits, np.resize(np.r_[ceiling, np.minimum(scores, ceiling)], len(logits)))


def select_rows(features: Features, indices: np.ndarray) -> Features:
    return {name: values[indices] for name, values in features.items()}


def _align_clip_heads(paper: np.ndarray, consistency: np.ndarray | None, logits: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return the offsets and scales. A head's median maps below that of `logits`, so it seldom sets a clean score."""
    median, tail = np.quantile(paper, [0.5, 0.9])
    points = [np.array([median, median + PAPER_ANCHOR_WIDTHS * (tail - median)])]
    if consistency is not None:
        points.append(np.quantile(consistency, [0.5, CONSISTENCY_ANCHOR_QUANTILE]))
    medians, anchors = np.transpose(points)
    logit_median, level = np.quantile(logits, [0.5, LOGIT_QUANTILE])
    scales = np.maximum(anchors - medians, MIN_CLIP_SPAN) / (2 * max(level - logit_median, MIN_LOGIT_SPAN))
    return anchors - level * scales, scales
