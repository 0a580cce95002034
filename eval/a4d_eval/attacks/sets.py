"""Seeded, cached and resumable sets of attacked images, rounded to 8 bits."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
import torchattacks

from a4d.progress import track_progress
from a4d_eval.attacks.classifiers import Classifier
from a4d_eval.attacks.delivery import apply_compression
from a4d_eval.attacks.job import AttackJob, WhiteBoxDetector
from a4d_eval.attacks.registry import DEFAULT_EPS, Attack
from a4d_eval.budgets import Budget
from a4d_eval.cache import CHUNK_SIZE, Arrays, compute_cached, compute_code_digest, concatenate_chunks
from a4d_eval.datasets.layouts import Dataset, Sample
from a4d_export.tensors import DEVICE, to_pixel_values, to_tensor
from a4d_export.training.edits import round_to_pixels


@dataclass(frozen=True)
class AttackSet:
    clean: np.ndarray
    attacked: np.ndarray
    perturbation: np.ndarray  # in 8-bit levels, before rounding
    clean_predictions: np.ndarray
    attacked_predictions: np.ndarray
    success: np.ndarray

    @property
    def unrounded(self) -> np.ndarray:
        return self.clean + self.perturbation.astype(np.float32)


def make_attack_set(
    attack: Attack,
    classifier: Classifier,
    clean: np.ndarray,
    budget: Budget,
    eps: float = DEFAULT_EPS,
    seed: int = 0,
    detector: WhiteBoxDetector | None = None,
) -> AttackSet:
    """Attack the classifier's own prediction for each image."""
    eps = float(eps if attack.eps is None else attack.eps)
    model = classifier.get_network(budget.bfloat16 and not attack.needs_fp32)
    clean_predictions = classifier.predict(clean)

    def craft_chunk(start: int) -> Arrays:
        torch.manual_seed(seed + start)
        images = to_tensor(clean[start : start + CHUNK_SIZE])
        labels = torch.tensor(clean_predictions[start : start + CHUNK_SIZE], device=DEVICE)
        attacked = attack.craft(AttackJob(model, images, labels, eps / 255, budget, seed + start, detector))
        return {"perturbation": to_pixel_values(attacked - images).astype(np.float16)}

    code = (compute_code_digest(attack.craft), torchattacks.__version__)
    settings = [getattr(budget, name) for name in attack.budget_fields]
    targets = (None if attack.check_success else classifier.fingerprint, detector and detector.fingerprint)
    key = (code, eps, settings, targets, model.dtype)
    starts = range(0, len(clean), CHUNK_SIZE)
    chunks = (
        compute_cached(partial(craft_chunk, start), clean[start : start + CHUNK_SIZE], seed + start, key)
        for start in starts
    )
    label = f"{attack.title} on {classifier.name}"
    perturbation = concatenate_chunks(list(track_progress(chunks, len(starts), label)))["perturbation"]
    attacked = apply_compression(attack, round_to_pixels(clean + perturbation.astype(np.float32)))
    predictions = classifier.predict(attacked)
    success = attack.check_success(clean, attacked) if attack.check_success else predictions != clean_predictions
    return AttackSet(clean, attacked, perturbation, clean_predictions, predictions, success)


def select_correctly_classified(
    classifier: Classifier, dataset: Dataset, samples: Sequence[Sample], count: int
) -> list[Sample]:
    """Return the first `count` samples that `classifier` gets right; without labels, the first `count`."""
    if not classifier.has_labels:
        return list(samples[:count])
    selected: list[Sample] = []
    for start in range(0, len(samples), CHUNK_SIZE):
        chunk = samples[start : start + CHUNK_SIZE]
        predictions = classifier.predict(dataset.read_pixels(chunk))
        selected += [sample for sample, prediction in zip(chunk, predictions) if prediction == sample.label]
        if len(selected) >= count:
            break
    return selected[:count]
