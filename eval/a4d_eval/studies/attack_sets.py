"""The attack sets of the studies. They do not depend on a detector, so they are made once and stored."""

import io
import random
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
from timm.data import ImageNetInfo

from a4d.errors import A4dError
from a4d.image.decode import read_native_frame
from a4d.storage import write_atomically
from a4d_eval.attacks.classifiers import Classifier, load_classifier
from a4d_eval.attacks.delivery import read_attack_input
from a4d_eval.attacks.registry import ATTACKS, LARGE_SIZE, Attack
from a4d_eval.attacks.sets import make_attack_set
from a4d_eval.budgets import Budget
from a4d_eval.cache import CHUNK_SIZE, compute_digest
from a4d_eval.datasets.layouts import list_samples

CLASSIFIER = "ResNet34"
IMAGE_COUNT = 100


@dataclass(frozen=True)
class AttackRecipe:
    step_count: int | None  # None for an attack of one step
    image_count: int = IMAGE_COUNT


# The keys are names in ATTACKS. The step counts are what one CPU core can afford.
RECIPES = {
    "pgd": AttackRecipe(5),
    "pgd-eps2": AttackRecipe(4),
    "clip-b32": AttackRecipe(6),
    "pgd-achromatic": AttackRecipe(3),
    "pgd-eps1": AttackRecipe(4),
    "cw": AttackRecipe(10),
    "patch": AttackRecipe(4),
    "pgd-32": AttackRecipe(2),
    "pgd-64": AttackRecipe(2),
    "fgsm": AttackRecipe(None),
    "ti-fgsm": AttackRecipe(3),
    "pgd-grey": AttackRecipe(2),
    "square-last-query": AttackRecipe(3),
    "pgd-resized": AttackRecipe(2),
    "pgd-aliased": AttackRecipe(2),
    "embedding": AttackRecipe(3),
    "autoattack": AttackRecipe(2),
    "bim": AttackRecipe(3),
    "clip-b16": AttackRecipe(4),
    "pgd-native": AttackRecipe(2),  # each step costs 16 times as much as at 224 pixels
}


@dataclass(frozen=True)
class AttackedImages:
    clean: np.ndarray
    attacked: np.ndarray
    success: np.ndarray


@cache
def load_study_classifier() -> Classifier:
    return load_classifier(CLASSIFIER)


@cache
def list_test_photos(data_directory: Path, source: str = "imagenet") -> list[Path]:
    """Return the source's files in a seeded random order, since ImageNet's names are sorted by class."""
    if not (directory := data_directory / source).is_dir():
        raise A4dError(f"{directory}: no such directory; fetch the test sources with `make data`")
    paths = [sample.path for sample in list_samples(directory)]
    return random.Random(0).sample(paths, len(paths))


@dataclass(frozen=True)
class AttackSetStore:
    """Stores each chunk under a hash of its recipe and clean pixels. Empty `directory` after changing an attack."""

    data_directory: Path
    directory: Path
    stored_only: bool = False  # end each set at its first missing chunk

    def iterate_chunks(self, name: str) -> Iterator[AttackedImages]:
        """Yield the set `name` of RECIPES in chunks, and first make each chunk that is missing."""
        attack, recipe = ATTACKS[name], RECIPES[name]
        for start in range(0, recipe.image_count, CHUNK_SIZE):
            indices = range(start, min(start + CHUNK_SIZE, recipe.image_count))
            clean = np.stack([self._read_clean_image(attack, index) for index in indices])
            path = self.directory / name / f"{start:04}-{compute_digest(CLASSIFIER, recipe.step_count, clean)}.npz"
            if not path.exists():
                if self.stored_only:
                    return
                _write_chunk(path, attack, recipe, clean, seed=start)
            with np.load(path) as stored:
                yield AttackedImages(clean, stored["attacked"], stored["success"])

    def is_available(self, name: str) -> bool:
        return not self.stored_only or any((self.directory / name).glob("*.npz"))

    def load_set(self, name: str) -> AttackedImages:
        chunks = [(chunk.clean, chunk.attacked, chunk.success) for chunk in self.iterate_chunks(name)]
        if not chunks:
            raise A4dError(f"{self.directory}: the set {name!r} is not stored; omit --stored-only")
        return AttackedImages(*map(np.concatenate, zip(*chunks)))

    def read_labels(self, count: int) -> np.ndarray:
        """Return the ImageNet classes of the first `count` test photos, whose file names start with a WordNet id."""
        wordnet_ids = list(ImageNetInfo().label_names())
        return np.array([wordnet_ids.index(path.name[:9]) for path in list_test_photos(self.data_directory)[:count]])

    def find_induced_errors(self, images: AttackedImages) -> np.ndarray:
        """Return whether each attack of a whole set at 224 pixels made a correct prediction wrong."""
        return images.success & (load_study_classifier().predict(images.clean) == self.read_labels(len(images.clean)))

    def _read_clean_image(self, attack: Attack, index: int) -> np.ndarray:
        if attack.image_size == LARGE_SIZE:
            return read_large_crop(self.data_directory, index, LARGE_SIZE)
        paths = list_test_photos(self.data_directory, "imagenet")
        return read_attack_input(attack, paths[index % len(paths)])


_read_cached_frame = cache(read_native_frame)  # decoding a large PNG takes longer than scoring it


def read_large_crop(data_directory: Path, index: int, size: tuple[int, int]) -> np.ndarray:
    """Return an unresampled crop of a large lossless photo, which is mirrored at its edges if it is too small."""
    paths = list_test_photos(data_directory, "clic")
    photo, shape = _read_cached_frame(paths[index % len(paths)]), np.array(size[::-1])
    if (missing := np.maximum(shape - photo.shape[:2], 0)).any():
        photo = np.pad(photo, [(0, missing[0]), (0, missing[1]), (0, 0)], "symmetric")
    top, left = np.random.default_rng(index).integers(photo.shape[:2] - shape + 1)
    return photo[top : top + shape[0], left : left + shape[1]].copy()


def _write_chunk(path: Path, attack: Attack, recipe: AttackRecipe, clean: np.ndarray, seed: int) -> None:
    budget = Budget(autoattack_queries=10, bfloat16=False)
    if recipe.step_count is not None:
        budget = attack.replace_step_count(budget, recipe.step_count)
    classifier = load_study_classifier().replace_resize(attack.classifier_size, attack.antialias)
    # Without a resize, the activations of a whole chunk would take several gigabytes.
    groups = np.split(clean, len(clean) if attack.classifier_size is None else 1)
    sets = [make_attack_set(attack, classifier, group, budget, seed=seed + i) for i, group in enumerate(groups)]
    attacked, success = np.concatenate([s.attacked for s in sets]), np.concatenate([s.success for s in sets])
    np.savez(buffer := io.BytesIO(), attacked=attacked, success=success)
    write_atomically(path, buffer.getbuffer())
