"""Fits the scoring head to the features of clean images."""

import numpy as np
from sklearn.decomposition import PCA
from sklearn.model_selection import KFold
from sklearn.preprocessing import StandardScaler

from a4d_calibrate.head import Features, Head

FEATURE_NAMES = ("similarities", "residuals", "kinds")
RESIDUAL_HEADS = ("spread", "local", "native_spread", "native_local")
FOLD_COUNT = 10
EMPTY = np.empty(0)

# A head's tail width is the distance from its clean median to this quantile: only the upper tail causes alarms.
TAIL_QUANTILE = 0.9
MIN_TAIL_WIDTH = 0.5  # very smooth images have nearly equal logits, and a smaller scale would amplify rounding
# A margin is added to a head's offset, in units of its scale. The head then uses little of the false-alarm budget.
FORMAT_1_HEAD_MARGINS = {"paper": 3.0, "spread": 0.0, "local": 0.5}
PAPER_MARGIN, LOCAL_MARGIN, ENLARGED_MARGIN, COMPRESSED_LOCAL_MARGIN = 6.0, 2.0, 3.0, 1.5
# The axes of the graph's `kinds`: size (no crops, small, medium, large), compressed or not, and grey or not.
KIND_SHAPE, UNCROPPED, SMALL, COMPRESSED = (4, 2, 2), 0, 1, 1
KIND_QUANTILE = 0.99
PRIOR_IMAGE_COUNT = 30  # a kind with this many images gets half its offset from them, and half from the prior


def infer_method(features: Features) -> str:
    return "paper" if "residuals" not in features else "fused" if "similarities" in features else "fast"


def list_head_names(features: Features) -> list[str]:
    residual_count = features["residuals"].shape[1] if "residuals" in features else 0
    return ["paper"] * ("similarities" in features) + list(RESIDUAL_HEADS[:residual_count])


def fit_head(features: Features, prior_offsets: np.ndarray = EMPTY) -> Head:
    """`prior_offsets` are the built-in calibration's. Without them, the offsets of all kinds pooled are the prior."""
    mean = deviation = pc1 = offsets = scales = EMPTY
    columns = []
    if "similarities" in features:
        similarities = features["similarities"].astype(np.float64)
        scaler = StandardScaler().fit(similarities)
        mean, deviation, standardized = scaler.mean_, scaler.scale_, scaler.transform(similarities)
        pc1 = PCA(1, svd_solver="full").fit(standardized).components_[0]
        pc1 = pc1 if pc1.sum() > 0 else -pc1  # so that a higher score is more like the prompts
        columns.append(standardized @ pc1)
    if "residuals" in features:
        median, tail = np.quantile(np.column_stack([*columns, features["residuals"]]), [0.5, TAIL_QUANTILE], axis=0)
        scales = np.maximum(tail - median, MIN_TAIL_WIDTH)
        if "kinds" in features:
            by_kind = _fit_equalized_offsets(features["residuals"], features["kinds"], prior_offsets)
            prior_offsets = prior_offsets if len(prior_offsets) else by_kind
            paper_offsets = np.tile((median + PAPER_MARGIN * scales)[: len(columns)], (len(by_kind), 1))
            offsets = np.column_stack([paper_offsets, by_kind + _build_kind_margins()])
            scales[len(columns) :] = 1  # the residual heads stay in logits
        else:
            offsets = median + scales * [FORMAT_1_HEAD_MARGINS[name] for name in list_head_names(features)]
    return Head(mean, deviation, pc1, offsets, scales, prior_offsets)


def compute_cross_fitted_scores(features: Features, prior_offsets: np.ndarray = EMPTY) -> np.ndarray:
    """Score each image with a head that was fitted without it, as a new image is scored."""
    scores = np.empty(len(next(iter(features.values()))), np.float32)
    for fitted, held_out in KFold(FOLD_COUNT, shuffle=True, random_state=0).split(scores):
        head = fit_head(select_rows(features, fitted), prior_offsets)
        scores[held_out] = head.compute_scores(select_rows(features, held_out))[0]
    return scores


def select_rows(features: Features, indices: np.ndarray) -> Features:
    return {name: values[indices] for name, values in features.items()}


def _build_kind_margins() -> np.ndarray:
    """Return kinds × residual heads. A head has a margin where it seldom detects what the others miss."""
    margins = np.zeros((*KIND_SHAPE, 2, 2))  # the last axes are resized or native, and spread or local
    margins[..., 0, 1] += LOCAL_MARGIN
    margins[:, COMPRESSED, ..., 1] += COMPRESSED_LOCAL_MARGIN
    margins[SMALL, ..., 0, :] += ENLARGED_MARGIN  # a thumbnail's resized view shows nothing that its crops do not
    margins[UNCROPPED, ..., 1, :] = margins[UNCROPPED, ..., 0, :]  # its native heads repeat the other two
    return margins.reshape(-1, len(RESIDUAL_HEADS))


def _fit_equalized_offsets(residuals: np.ndarray, kinds: np.ndarray, prior_offsets: np.ndarray) -> np.ndarray:
    """Also shift each kind's heads together: a kind whose heads are independent would otherwise get more alarms."""
    offsets = _fit_kind_offsets(residuals, kinds, prior_offsets)
    highest = (residuals - kinds @ (offsets + _build_kind_margins())).max(1, keepdims=True)
    prior_shift = np.zeros(1) if len(prior_offsets) else EMPTY  # `prior_offsets` are already shifted
    return offsets + _fit_kind_offsets(highest, kinds, prior_shift)


def _fit_kind_offsets(residuals: np.ndarray, kinds: np.ndarray, prior_offsets: np.ndarray) -> np.ndarray:
    """Return kinds × heads: each kind's upper quantile, shrunk toward the prior where it has few images."""
    prior = prior_offsets if len(prior_offsets) else np.quantile(residuals, KIND_QUANTILE, axis=0)
    weights = kinds.astype(np.float64).T + 1e-12
    order = residuals.argsort(0)
    ranks = (weights[:, order].cumsum(1) >= KIND_QUANTILE * weights.sum(1)[:, None, None]).argmax(1)
    quantiles = np.take_along_axis(np.sort(residuals, 0), ranks, 0)
    counts = weights.sum(1, keepdims=True)
    return (counts * quantiles + PRIOR_IMAGE_COUNT * prior) / (counts + PRIOR_IMAGE_COUNT)
