"""The detector of Lee et al. (2018): distances from class means in the classifier's own features."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from sklearn.covariance import ledoit_wolf
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import Tensor, nn

from a4d_eval.attacks.classifiers import Classifier
from a4d_eval.attacks.registry import ATTACKS
from a4d_eval.attacks.sets import make_attack_set, select_correctly_classified
from a4d_eval.budgets import Budget
from a4d_eval.cache import Arrays, compute_cached_in_chunks, compute_digest
from a4d_eval.datasets.layouts import Dataset
from a4d_export.tensors import DEVICE, to_tensor
from a4d_export.training.edits import add_white_noise

FOLDS = 3
NOISE_SIGMA = 4.0
CLEAN_PER_ATTACKED = 4


@dataclass(frozen=True)
class Gaussians:
    """One mean for each class and one tied covariance, kept as the whitening that it implies."""

    whitening: Tensor
    means: Tensor

    @staticmethod
    def fit(features: np.ndarray, labels: np.ndarray) -> "Gaussians":
        classes, index = np.unique(labels, return_inverse=True)
        means = np.stack([features[index == row].mean(0) for row in range(len(classes))])
        # There are often fewer images than features, so the covariance is shrunk.
        covariance, _ = ledoit_wolf((features - means[index]).astype(np.float64), assume_centered=True)
        whitening = np.linalg.inv(np.linalg.cholesky(covariance)).T
        return Gaussians(*(torch.tensor(array, device=DEVICE).float() for array in (whitening, means @ whitening)))

    def compute_distance(self, features: Tensor) -> Tensor:
        """Return the squared distance to the nearest class mean."""
        return torch.cdist(features @ self.whitening, self.means).amin(1).square()


class Mahalanobis:
    def __init__(self, classifier: Classifier, dataset: Dataset, budget: Budget) -> None:
        self._classifier, self._budget = classifier, budget
        self._network = classifier.get_network(budget.bfloat16)
        train = dataset.select_train_samples(budget.train_per_class)
        pixels, labels = dataset.read_pixels(train), np.array([sample.label for sample in train])
        key = (classifier.fingerprint, self._network.dtype)
        features = compute_cached_in_chunks(self._extract_feature_arrays, pixels, "features", key)
        self._layers = [Gaussians.fit(values, labels) for values in features.values()]
        self._key = compute_digest(key, pixels, labels, budget.mahalanobis_steps)

        tuning = dataset.select_readable(dataset.tuning, CLEAN_PER_ATTACKED * budget.tuning)
        self._targets = dataset.read_pixels(
            select_correctly_classified(classifier, dataset, tuning, budget.tuning) or tuning
        )
        noisy = [add_white_noise(image, NOISE_SIGMA) for image in self._targets]
        self._negatives = self._compute_distances(np.concatenate([dataset.read_pixels(tuning), noisy]))

    @staticmethod
    def is_applicable(classifier: Classifier, dataset: Dataset) -> bool:
        has_several_per_class = len(dataset.train) >= 2 * len(dataset.classes) > 0
        return classifier.has_labels and has_several_per_class and len(dataset.tuning) >= 2 * FOLDS

    def fit_scorer(self, attack: str) -> Callable[[np.ndarray], np.ndarray] | None:
        """The input step and the layers' weights that best detect `attack` on the tuning images."""
        attacked = make_attack_set(ATTACKS[attack], self._classifier, self._targets, self._budget).attacked
        if len(attacked) < FOLDS:
            return None
        distances = np.concatenate([self._negatives, self._compute_distances(attacked)])
        labels = np.arange(len(distances)) >= len(self._negatives)
        model = make_pipeline(StandardScaler(), LogisticRegression(class_weight="balanced"))
        steps = distances.swapaxes(0, 1)
        best = np.argmax([cross_val_score(model, step, labels, cv=FOLDS, scoring="roc_auc").mean() for step in steps])
        model.fit(steps[best], labels)
        return lambda images: model.decision_function(self._compute_distances(images)[:, best])

    def _compute_distances(self, pixels: np.ndarray) -> np.ndarray:
        """images × input steps × layers. One step serves all layers: down the sum of their log distances."""

        def measure_distances(images: Tensor) -> Tensor:
            return torch.stack(
                [layer.compute_distance(f) for layer, f in zip(self._layers, self._extract_features(images))], 1
            )

        def compute_chunk(chunk: np.ndarray) -> Arrays:
            images = to_tensor(chunk).requires_grad_()
            unmoved = measure_distances(images)
            direction = torch.autograd.grad(unmoved.log().sum(), images)[0].sign()
            with torch.no_grad():
                moved = [
                    measure_distances(images - s * direction) if s else unmoved for s in self._budget.mahalanobis_steps
                ]
                return {"distances": torch.stack(moved, 1).cpu().numpy()}

        return compute_cached_in_chunks(compute_chunk, pixels, "mahalanobis", self._key)["distances"]

    @torch.no_grad()
    def _extract_feature_arrays(self, pixels: np.ndarray) -> Arrays:
        return {
            str(layer): values.cpu().numpy() for layer, values in enumerate(self._extract_features(to_tensor(pixels)))
        }

    def _extract_features(self, images: Tensor) -> list[Tensor]:
        pooled: list[Tensor] = []

        def store_pooled(module: nn.Module, inputs: object, output: Tensor) -> None:
            pooled.append(output.mean((2, 3) if output.ndim == 4 else 1, dtype=torch.float32))

        hooks = [layer.register_forward_hook(store_pooled) for layer in _select_feature_layers(self._network.body)]
        self._network(images)
        for hook in hooks:
            hook.remove()
        return pooled


def _select_feature_layers(body: Any) -> list[nn.Module]:
    """The stem and the four stages; for a plain transformer, the end of each quarter."""
    if hasattr(body, "pos_embed") and hasattr(body, "blocks"):
        return [body.blocks[len(body.blocks) * quarter // 4 - 1] for quarter in range(1, 5)]
    stages = [body.get_submodule(stage["module"]) for stage in body.feature_info]
    return [body.stem, *stages] if hasattr(body, "stem") and len(stages) == 4 else stages
