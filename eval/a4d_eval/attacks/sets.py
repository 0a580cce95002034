"""Seeded, cached and resumable sets of attacked images, rounded to 8 bits."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
import torchattacks

from a4d.image.sanitize import sanitize
from a4d.progress import track_progress
from a4d_eval.attacks.classifiers import Classifier
from a4d_eval.attacks.delivery import apply_compression
from a4d_eval.attacks.evasion import descend_until_passed
from a4d_eval.attacks.job import AttackJob
from a4d_eval.attacks.registry import DEFAULT_EPS, Attack
from a4d_eval.attacks.white_box import WhiteBoxDetector
from a4d_eval.budgets import Budget
from a4d_eval.cache import CHUNK_SIZE, Arrays, compute_cached, compute_code_digest, concatenate_chunks
from a4d_eval.datasets.layouts import Dataset, Sample
from a4d_export.tensors import DEVICE, to_pixel_values, to_tensor
from a4d_export.training.edits import round_to_pixels

NO_CLASS = -1  # the prediction for an attack that targets no classifier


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
    target_class: int | None = None,
) -> AttackSet:
    """Change the classifier's own prediction for each image: to `target_class` if it is given, else to any other."""
    eps = float(eps if attack.eps is None else attack.eps)
    model = classifier.get_network(budget.bfloat16 and not attack.needs_fp32)
    targeted = target_class is not None

    def predict(images: np.ndarray) -> np.ndarray:
        return np.full(len(images), NO_CLASS) if attack.check_success else classifier.predict(images)

    clean_predictions = predict(clean)
    classes = np.full(len(clean), target_class) if targeted else clean_predictions

    def craft_chunk(start: int) -> Arrays:
        torch.manual_seed(seed + start)
        images = to_tensor(clean[start : start + CHUNK_SIZE])
        labels = torch.tensor(classes[start : start + CHUNK_SIZE], device=DEVICE)
        attacked = attack.craft(AttackJob(model, images, labels, eps / 255, budget, seed + start, detector, targeted))
        return {"perturbation": to_pixel_values(attacked - images).astype(np.float16)}

    functions = [attack.craft, *((descend_until_passed, sanitize) if attack.needs_detector else ())]
    code = (*map(compute_code_digest, functions), torchattacks.__version__)
    settings = [getattr(budget, name) for name in attack.budget_fields]
    targets = (None if attack.check_success else classifier.fingerprint, detector and detector.fingerprint)
    key = (attack.title, code, eps, settings, targets, target_class, model.dtype)
    starts = range(0, len(clean), CHUNK_SIZE)
    chunks = (
        compute_cached(partial(craft_chunk, start), clean[start : start + CHUNK_SIZE], seed + start, key)
        for start in starts
    )
    label = f"{attack.title} on {classifier.name}"
    perturbation = concatenate_chunks(list(track_progress(chunks, len(starts), label)))["perturbation"]
    attacked = apply_compression(attack, round_to_pixels(clean + perturbation.astype(np.float32)))
    predictions = predict(attacked)
    success = attack.check_success(clean, attacked) if attack.check_success else (predictions == classes) == targeted
    return AttackSet(clean, attacked, perturbation, clean_predictions, predictions, success)


def check_sanitized_success(classifier: Classifier, attacked: np.ndarray, original_classes: np.ndarray) -> np.ndarray:
    """Return whether each attack still works after `sanitize`, with seeds that its attacker did not know."""
    sanitized = np.stack([sanitize(image, seed=seed) for seed, image in enumerate(attacked)])
    return classifier.predict(sanitized) != original_classes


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
