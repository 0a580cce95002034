"""`make demo`: attacks sample photos at several sizes, in grey and as JPEG, and shows a detector file's verdicts."""

import sys

import numpy as np
from tabulate import tabulate

import a4d
from a4d_eval.attacks.classifiers import load_classifier
from a4d_eval.attacks.delivery import apply_compression, read_attack_input
from a4d_eval.attacks.registry import ATTACKS
from a4d_eval.attacks.sets import make_attack_set
from a4d_eval.budgets import Budget
from a4d_eval.datasets.samples import list_sample_photos
from a4d_export.tensors import retain_freed_memory

DEMO_ATTACKS = ("pgd", "pgd-64", "pgd-resized", "pgd-grey", "pgd-jpeg")
DEMO_PHOTOS = ("astronaut", "chelsea", "coffee", "rocket", "flower")


def main(model: str | None = None) -> None:
    retain_freed_memory()
    photos = [path for path in list_sample_photos() if path.stem in DEMO_PHOTOS]
    classifier, rows = load_classifier("ResNet34"), []
    with a4d.Detector(model) as detector:
        for attack in map(ATTACKS.__getitem__, DEMO_ATTACKS):
            clean = np.stack([read_attack_input(attack, photo) for photo in photos])
            attack_set = make_attack_set(attack, classifier, clean, Budget())
            results = [list(detector.score_many(x)) for x in (apply_compression(attack, clean), attack_set.attacked)]
            rows.append([attack.title, f"{attack_set.success.sum()} of {len(photos)}", *map(_format_results, results)])
    print(f"\nAttacks on {classifier.name}; method {detector.metadata.method} on {detector.backend}\n")
    print(tabulate(rows, ["attack", "succeeded", "clean photos", "attacked photos"]))


def _format_results(results: list[a4d.Result]) -> str:
    scores = [result.score for result in results]
    return f"{sum(result.adversarial for result in results)} flagged (scores {min(scores):.0f} to {max(scores):.0f})"


if __name__ == "__main__":
    main(*sys.argv[1:])
