"""Generates each round's pairs in worker processes, ahead of the training that uses them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import cv2
import numpy as np
from torch.utils.data import DataLoader, Dataset

from a4d.cores import count_available_cores
from a4d_export.training.corpus import Corpus
from a4d_export.training.pairs import Pair, generate_pairs
from a4d_export.training.pattern_bank import Pattern
from a4d_export.training.recipe import BranchRecipe

SEED_STREAM = 2


@dataclass(frozen=True)
class PairRounds(Dataset[list[Pair]]):
    """A round's pairs depend on its index and the seed alone."""

    corpus: Corpus
    patterns: Sequence[Pattern]
    recipe: BranchRecipe
    seed: int

    def __getitem__(self, index: int) -> list[Pair]:
        cv2.setNumThreads(0)
        rng = np.random.default_rng([self.seed, SEED_STREAM, index])
        return generate_pairs(rng, self.corpus, self.patterns, self.recipe.pairs, self.recipe.pairs_per_round)


def generate_rounds(
    corpus: Corpus, patterns: Sequence[Pattern], recipe: BranchRecipe, seed: int, indices: range
) -> Iterable[list[Pair]]:
    worker_count = max(min(count_available_cores(), len(indices)) - 1, 0)
    dataset = PairRounds(corpus, patterns, recipe, seed)
    return DataLoader(dataset, None, sampler=indices, num_workers=worker_count, collate_fn=list)
