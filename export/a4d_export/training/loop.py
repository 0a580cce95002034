"""The seeded, resumable training run: perturbation patterns first, then each branch in rounds that add fresh pairs."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
from torch import Tensor

from a4d.errors import A4dError
from a4d.progress import track_progress
from a4d.storage import write_atomically
from a4d_export.network import ResidualNetwork
from a4d_export.sources import ImageSource
from a4d_export.tensors import DEVICE
from a4d_export.training.alignment import align_branches
from a4d_export.training.corpus import Corpus, load_corpora
from a4d_export.training.initialization import freeze_branch
from a4d_export.training.pairs import generate_pairs
from a4d_export.training.pattern_bank import Pattern, prepare_patterns
from a4d_export.training.pooling import SummaryRounds, load_summaries, train_pooling
from a4d_export.training.recipe import Recipe
from a4d_export.training.robust_trainer import RobustTrainer
from a4d_export.training.rounds import PairRounds, generate_rounds
from a4d_export.training.sensitive_trainer import SensitiveTrainer
from a4d_export.training.trainer import Trainer

TRAINERS: tuple[type[Trainer], ...] = (SensitiveTrainer, RobustTrainer)
# Each phase of a run, with the fields of `Recipe` that do not affect it.
PHASES = {"sensitive": {"pooling", "robust"}, "robust": {"sensitive", "pooling"}, "pooling": {"robust"}}
VALIDATION_STREAM, ALIGNMENT_STREAM = 4, 5
INITIALIZATION_PAIR_COUNT = 48


@dataclass(frozen=True)
class TrainingData:
    corpus: Corpus
    held_out: Corpus
    patterns: Sequence[Pattern]


def train_network(sources: Sequence[ImageSource], work_directory: Path, recipe: Recipe) -> ResidualNetwork:
    """Return the trained network. `work_directory` holds the caches, and each branch's log.jsonl and checkpoint."""
    for phase in PHASES:
        check_settings(work_directory, phase, sources, recipe)
    data, network = load_training_data(sources, work_directory, recipe), ResidualNetwork()
    for trainer_type in TRAINERS:
        weights = train_branch(trainer_type, data, work_directory / trainer_type.name, recipe)
        network.get_submodule(trainer_type.name).load_state_dict(weights)
    rounds = PairRounds(data.corpus, data.patterns, recipe.pooling, recipe.seed)
    summary_rounds = SummaryRounds(rounds, network.sensitive, work_directory / "pooling")
    # The indices continue after the earlier rounds, so that these pairs are new.
    summaries = load_summaries(summary_rounds, range(recipe.rounds, recipe.rounds + recipe.pooling.rounds))
    train_pooling(network.to(DEVICE).requires_grad_(False).sensitive, summaries, recipe)
    align_branches(np.random.default_rng([recipe.seed, ALIGNMENT_STREAM]), network, data.corpus, recipe)
    return network


def load_training_data(sources: Sequence[ImageSource], work_directory: Path, recipe: Recipe) -> TrainingData:
    photos = [path for source in sources if source.name in recipe.patterns.sources for path in source.paths]
    patterns = prepare_patterns(photos, work_directory, recipe.patterns, recipe.seed)
    corpus, held_out = load_corpora(sources, work_directory / "images", recipe.validation_image_step, recipe.seed)
    return TrainingData(corpus, held_out, patterns)


def train_branch(trainer_type: type[Trainer], data: TrainingData, directory: Path, recipe: Recipe) -> dict[str, Tensor]:
    """Return the branch's weights. They do not depend on the other branch or on its settings."""
    settings, rng = getattr(recipe, trainer_type.name), np.random.default_rng([recipe.seed, VALIDATION_STREAM])
    sample = generate_pairs(rng, data.corpus, data.patterns, settings.pairs, INITIALIZATION_PAIR_COUNT)
    trainer, checkpoint_path = trainer_type(recipe, sample), directory / "checkpoint.pt"
    first_round, losses = trainer.load_checkpoint(checkpoint_path) if checkpoint_path.exists() else (0, np.zeros(0))
    if rounds := range(first_round, recipe.rounds):
        validation = generate_pairs(rng, data.held_out, data.patterns, settings.pairs, recipe.validation_pair_count)
        replayed = range(first_round)[-settings.replay_rounds :]
        for pairs in generate_rounds(data.corpus, data.patterns, settings, recipe.seed, replayed):
            trainer.add_pairs(pairs)
        trainer.losses = losses
        fresh_pairs = generate_rounds(data.corpus, data.patterns, settings, recipe.seed, rounds)
        for index, pairs in track_progress(zip(rounds, fresh_pairs), len(rounds), f"{trainer.name} branch"):
            trainer.add_pairs(pairs)
            trainer.train_round(index)
            if (index + 1) % recipe.validation_interval == 0 or index + 1 == recipe.rounds:
                with (directory / "log.jsonl").open("a") as log:
                    print(json.dumps({"round": index + 1} | trainer.measure_validation(validation)), file=log)
            trainer.save_checkpoint(checkpoint_path, index + 1)
    return freeze_branch(trainer.branch).state_dict()


def check_settings(work_directory: Path, phase: str, sources: Sequence[ImageSource], recipe: Recipe) -> None:
    """Refuse to resume a phase that had other settings."""
    relevant = {name: value for name, value in asdict(recipe).items() if name not in PHASES[phase]}
    settings = json.dumps([relevant, {source.name: (len(source.paths), source.weight) for source in sources}])
    if not (path := work_directory / phase / "settings.json").exists():
        write_atomically(path, settings.encode())
    elif path.read_text() != settings:
        raise A4dError(f"{path.parent}: it holds a run with other settings; delete it, or choose another --work")
