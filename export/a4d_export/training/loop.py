"""The seeded, resumable training run: perturbation patterns first, then rounds that each add fresh pairs."""

import io
import json
from collections import deque
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pytorch_optimizer import SOAP
from torch import nn

from a4d.errors import A4dError
from a4d.progress import track_progress
from a4d.storage import write_atomically
from a4d_export.network import ResidualNetwork
from a4d_export.network.sensitive import SELECTED_TILE_COUNT
from a4d_export.sources import ImageSource
from a4d_export.tensors import DEVICE
from a4d_export.training.alignment import align_branches
from a4d_export.training.batches import sample_bag, stack_pairs
from a4d_export.training.corpus import load_corpora
from a4d_export.training.initialization import build_trainable_network, freeze_network, standardize_layers
from a4d_export.training.pairs import Pair, generate_pairs
from a4d_export.training.pattern_bank import prepare_patterns
from a4d_export.training.recipe import Recipe
from a4d_export.training.robust_step import accumulate_robust_gradients, is_robust_example
from a4d_export.training.rounds import generate_rounds
from a4d_export.training.sensitive_step import accumulate_sensitive_gradients
from a4d_export.training.validation import measure_validation

ORDER_STREAM, VALIDATION_STREAM, ALIGNMENT_STREAM = 3, 4, 5
INITIALIZATION_PAIR_COUNT = 48
NEW_PAIR_LOSSES = (1.0, 0.1)  # assumed for the sensitive and the robust branch until a pair is drawn


class Trainer:
    """The network, its optimizers, and the pairs of the most recent rounds with their last losses."""

    def __init__(self, recipe: Recipe, sample: Sequence[Pair]) -> None:
        torch.manual_seed(recipe.seed)
        self.recipe, self.network = recipe, build_trainable_network().to(DEVICE)
        rng, block_count = np.random.default_rng(recipe.seed), recipe.sensitive.whole_views.block_count
        batch = stack_pairs([sample_bag(rng, pair, SELECTED_TILE_COUNT, block_count) for pair in sample])
        for branch in (self.network.sensitive, self.network.robust):
            standardize_layers(branch, batch.tiles, batch.layout)
        self.optimizers = [
            SOAP(branch.parameters(), weight_decay=recipe.weight_decay, betas=(0.9, 0.98), precondition_frequency=20)
            for branch in (self.network.sensitive, self.network.robust)
        ]
        self.components: list[Any] = [self.network, *self.optimizers]
        self.pairs: deque[Pair] = deque(maxlen=recipe.replay_rounds * recipe.pairs_per_round)
        self.losses = np.zeros((2, 0))

    def add_pairs(self, pairs: Sequence[Pair]) -> None:
        self.pairs.extend(pairs)
        self.losses = np.hstack([self.losses, np.outer(NEW_PAIR_LOSSES, np.ones(len(pairs)))])[:, -len(self.pairs) :]

    def train_round(self, round_index: int) -> None:
        recipe, sensitive, robust = self.recipe, self.recipe.sensitive, self.recipe.robust
        rng, pairs = np.random.default_rng([recipe.seed, ORDER_STREAM, round_index]), list(self.pairs)
        is_late = round_index >= (1 - sensitive.whole_view_fraction) * recipe.rounds
        stage = sensitive.whole_views if is_late else sensitive.bags
        for step in range(stage.step_count):
            accumulate_sensitive_gradients(rng, self.network.sensitive, pairs, self.losses[0], sensitive, stage)
            self._apply_gradients(0, sensitive.learning_rate, round_index + (step + 1) / stage.step_count)
        examples = [pair for pair in pairs if is_robust_example(pair, robust)]
        for step in range(robust.step_count):
            accumulate_robust_gradients(rng, self.network.robust.encoder, pairs, examples, self.losses[1], robust)
            self._apply_gradients(1, robust.learning_rate, round_index + (step + 1) / robust.step_count)

    def save_checkpoint(self, path: Path, next_round: int) -> None:
        states = [component.state_dict() for component in self.components]
        torch.save((next_round, torch.tensor(self.losses), states), buffer := io.BytesIO())
        write_atomically(path, buffer.getbuffer())

    def _apply_gradients(self, branch_index: int, peak_rate: float, elapsed_rounds: float) -> None:
        optimizer, recipe = self.optimizers[branch_index], self.recipe
        group, decay = optimizer.param_groups[0], (1 - elapsed_rounds / recipe.rounds) / recipe.decay_fraction
        group["lr"] = peak_rate * min(elapsed_rounds / recipe.warm_up_rounds, 1, decay)
        nn.utils.clip_grad_norm_(group["params"], 1.0)
        optimizer.step()
        optimizer.zero_grad()


def train_network(sources: Sequence[ImageSource], work_directory: Path, recipe: Recipe) -> ResidualNetwork:
    """Return the trained network. `work_directory` holds the caches, log.jsonl, and a checkpoint to resume from."""
    _check_work_directory(work_directory, sources, recipe)
    photos = [path for source in sources if source.name in recipe.patterns.sources for path in source.paths]
    patterns = prepare_patterns(photos, work_directory, recipe.patterns, recipe.seed)
    corpus, held_out = load_corpora(sources, work_directory / "images", recipe.validation_image_step, recipe.seed)

    rng = np.random.default_rng([recipe.seed, VALIDATION_STREAM])
    trainer = Trainer(recipe, generate_pairs(rng, corpus, patterns, recipe, INITIALIZATION_PAIR_COUNT))
    validation_pairs = generate_pairs(rng, held_out, patterns, recipe, recipe.validation_pair_count)
    checkpoint_path, first_round = work_directory / "checkpoint.pt", 0
    if checkpoint_path.exists():
        first_round, losses, states = torch.load(checkpoint_path, DEVICE, weights_only=True)
        for component, state in zip(trainer.components, states):
            component.load_state_dict(state)
        replayed = range(first_round)[-recipe.replay_rounds :] if first_round < recipe.rounds else range(0)
        for pairs in generate_rounds(corpus, patterns, recipe, replayed):
            trainer.add_pairs(pairs)
        trainer.losses = losses.cpu().numpy()

    rounds = range(first_round, recipe.rounds)
    fresh_pairs = generate_rounds(corpus, patterns, recipe, rounds)
    for index, pairs in track_progress(zip(rounds, fresh_pairs), len(rounds), "training rounds"):
        trainer.add_pairs(pairs)
        trainer.train_round(index)
        if (index + 1) % recipe.validation_interval == 0 or index + 1 == recipe.rounds:
            figures = measure_validation(freeze_network(trainer.network), validation_pairs, recipe.robust)
            with (work_directory / "log.jsonl").open("a") as log:
                print(json.dumps({"round": index + 1} | figures), file=log)
        trainer.save_checkpoint(checkpoint_path, index + 1)
    network = freeze_network(trainer.network)
    align_branches(np.random.default_rng([recipe.seed, ALIGNMENT_STREAM]), network, corpus, recipe)
    return network


def _check_work_directory(directory: Path, sources: Sequence[ImageSource], recipe: Recipe) -> None:
    """Refuse to resume a run that had other settings."""
    settings = json.dumps([recipe.to_json(), {source.name: (len(source.paths), source.weight) for source in sources}])
    if not (path := directory / "settings.json").exists():
        write_atomically(path, settings.encode())
    elif path.read_text() != settings:
        raise A4dError(f"{directory}: it holds a run with other settings; delete it, or choose another --work")
