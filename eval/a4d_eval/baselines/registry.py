"""The table of other detectors to compare with. A higher score is more suspicious."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy import ndimage, special
from skimage.restoration import estimate_sigma

from a4d_eval.attacks.classifiers import Classifier
from a4d_eval.attacks.registry import ATTACKS, PAPER_ATTACKS
from a4d_eval.attacks.sets import make_attack_set
from a4d_eval.baselines.mahalanobis import Mahalanobis
from a4d_eval.budgets import Budget
from a4d_eval.cache import compute_cached_in_chunks, compute_code_digest
from a4d_eval.datasets.layouts import Dataset
from a4d_eval.detector_under_test import DetectorUnderTest

Scorer = Callable[[np.ndarray], np.ndarray]
ENDPOINT_EPS = 32


def estimate_mad_sigma(image: np.ndarray) -> float:
    """The robust deviation of each pixel's difference from the mean of its 3×3 neighbourhood."""
    levels = image.astype(np.float32)
    residual = (levels - ndimage.uniform_filter(levels, (3, 3, 1)))[1:-1, 1:-1]
    return 1.4826 * float(np.median(np.abs(residual - np.median(residual))))


def estimate_wavelet_sigma(image: np.ndarray) -> float:
    return float(np.nan_to_num(estimate_sigma(image.astype(np.float32), average_sigmas=True, channel_axis=-1)))


def score_feature_squeezing(logits: Scorer, images: np.ndarray) -> np.ndarray:
    """Xu et al.: how far the class probabilities move under 5-bit colour, or under a 2×2 median."""
    squeezed = (
        np.rint(images / np.float32(255 / 31)) * np.float32(255 / 31),
        ndimage.median_filter(images, (1, 2, 2, 1)),
    )
    plain = special.softmax(logits(images), axis=1)
    return np.max([np.abs(special.softmax(logits(copy), axis=1) - plain).sum(1) for copy in squeezed], axis=0)


def compute_percentiles(clean: np.ndarray, similarities: np.ndarray) -> np.ndarray:
    """Each similarity as the share of clean images that lie below it on the same prompt."""
    return (clean < similarities[:, None]).mean(1)


def score_endpoint_closeness(end_embeddings: np.ndarray, embeddings: np.ndarray) -> np.ndarray:
    return -np.linalg.norm(embeddings - end_embeddings.mean(0), axis=1)


@dataclass(frozen=True)
class BaselineContext:
    """What baselines may learn from. It holds no test image."""

    dataset: Dataset
    budget: Budget
    calibration: np.ndarray
    clip: DetectorUnderTest | None
    classifier: Classifier | None
    mahalanobis: Mahalanobis | None


def _build_per_image_scorer(estimate: Callable[[np.ndarray], float], context: BaselineContext, attack: str) -> Scorer:
    def compute_chunk(chunk: np.ndarray) -> dict[str, np.ndarray]:
        return {"score": np.array([estimate(image) for image in chunk])}

    return lambda images: compute_cached_in_chunks(compute_chunk, images, compute_code_digest(estimate))["score"]


def _build_mahalanobis_scorer(tuned_on: str | None, context: BaselineContext, attack: str) -> Scorer | None:
    tuning_attack = tuned_on or attack
    if context.mahalanobis is None or tuning_attack not in PAPER_ATTACKS:
        return None
    return context.mahalanobis.fit_scorer(tuning_attack)


def _build_squeezing_scorer(context: BaselineContext, attack: str) -> Scorer | None:
    if context.classifier is None:
        return None
    return partial(
        score_feature_squeezing, partial(context.classifier.compute_logits, low_precision=context.budget.bfloat16)
    )


def _build_percentile_scorer(pool: Callable[..., np.ndarray], context: BaselineContext, attack: str) -> Scorer | None:
    if (clip := context.clip) is None:
        return None
    clean = clip.compute_outputs(context.calibration)["similarities"]
    return lambda images: pool(compute_percentiles(clean, clip.compute_outputs(images)["similarities"]), axis=1)


def _build_endpoint_scorer(context: BaselineContext, attack: str) -> Scorer | None:
    if (clip := context.clip) is None or context.classifier is None:
        return None
    clean = context.calibration[: context.budget.attacked]
    endpoints = make_attack_set(ATTACKS["fgsm"], context.classifier, clean, context.budget, ENDPOINT_EPS).attacked
    return lambda images: score_endpoint_closeness(
        clip.compute_outputs(endpoints)["embedding"], clip.compute_outputs(images)["embedding"]
    )


# Each entry builds a scorer against the named attack, or None where it does not apply.
BASELINES: dict[str, Callable[[BaselineContext, str], Scorer | None]] = {
    "MAD": partial(_build_per_image_scorer, estimate_mad_sigma),
    "Wavelet": partial(_build_per_image_scorer, estimate_wavelet_sigma),
    "Mahalanobis": partial(_build_mahalanobis_scorer, None),
    "Mahalanobis*": partial(_build_mahalanobis_scorer, "fgsm"),
    "Feature squeezing": _build_squeezing_scorer,
    "Max percentile": partial(_build_percentile_scorer, np.max),
    "Min percentile": partial(_build_percentile_scorer, np.min),
    "Mean percentile": partial(_build_percentile_scorer, np.mean),
    "Distance to endpoint": _build_endpoint_scorer,
}
