"""`make demo`: shows the verdicts on attacked sample photos, also bordered, enlarged and recompressed."""

import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from tabulate import tabulate

import a4d
from a4d_eval.attacks.classifiers import Classifier, load_classifier
from a4d_eval.attacks.delivery import apply_compression, read_attack_input
from a4d_eval.attacks.handling import HANDLINGS
from a4d_eval.attacks.registry import ATTACKS
from a4d_eval.attacks.sets import make_attack_set
from a4d_eval.budgets import Budget
from a4d_eval.datasets.samples import list_sample_photos
from a4d_export.tensors import retain_freed_memory

Images = Iterable[np.ndarray]
DEMO_ATTACKS = ("pgd", "pgd-64", "pgd-resized", "pgd-grey", "pgd-jpeg")
DEMO_HANDLINGS = (
    "with a 20-pixel border",
    "at 2× in a 1280×720 page",
    "at 2× by nearest neighbour",
    "as JPEG 75, then cropped by 3 pixels",
)
HANDLED_EPS = 16.0  # the strength of published attacks on vision-language models
DEMO_PHOTOS = ("astronaut", "chelsea", "coffee", "rocket", "flower")


def main(model: str | None = None) -> None:
    retain_freed_memory()
    photos = [path for path in list_sample_photos() if path.stem in DEMO_PHOTOS]
    classifier = load_classifier("ResNet34")
    with a4d.Detector(model) as detector:
        rows = [
            [title, f"{success_count} of {len(photos)}", *(_format_results(list(detector.score_many(x))) for x in pair)]
            for title, success_count, *pair in _generate_examples(classifier, photos)
        ]
    print(f"\nAttacks on {classifier.name}; method {detector.metadata.method} on {detector.backend}\n")
    print(tabulate(rows, ["attack", "succeeded", "clean photos", "attacked photos"]))
    print("\nThe rows that start with dots handle the photos of the row above them. Success is counted before that.")


def _generate_examples(classifier: Classifier, photos: list[Path]) -> Iterator[tuple[str, int, Images, Images]]:
    """Yield a title, the number of successful attacks, and the clean and attacked images."""
    for attack in map(ATTACKS.__getitem__, DEMO_ATTACKS):
        clean = np.stack([read_attack_input(attack, photo) for photo in photos])
        attack_set = make_attack_set(attack, classifier, clean, Budget())
        yield attack.title, attack_set.success.sum(), apply_compression(attack, clean), attack_set.attacked
    clean = np.stack([read_attack_input(ATTACKS["pgd"], photo) for photo in photos])
    attack_set = make_attack_set(ATTACKS["pgd"], classifier, clean, Budget(), HANDLED_EPS)
    yield f"PGD, ε = {HANDLED_EPS:g}", attack_set.success.sum(), clean, attack_set.attacked
    for name in DEMO_HANDLINGS:
        before, after = (
            [HANDLINGS[name](image, np.random.default_rng(0)) for image in images]
            for images in (clean, attack_set.attacked)
        )
        yield f"... {name}", attack_set.success.sum(), before, after


def _format_results(results: list[a4d.Result]) -> str:
    scores = [result.score for result in results]
    return f"{sum(result.adversarial for result in results)} flagged (scores {min(scores):.0f} to {max(scores):.0f})"


if __name__ == "__main__":
    main(*sys.argv[1:])
