"""The seeded, resumable training run: perturbation patterns first, then each phase in rounds that add fresh pairs."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import cast

import numpy as np
from torch import nn

from a4d.errors import A4dError
from a4d.progress import track_progress
from a4d.storage import write_atomically
from a4d_export.network import ResidualNetwork
from a4d_export.network.sensitive import SensitiveBranch
from a4d_export.sources import TRAINING_ROLES, ImageSource
from a4d_export.tensors import DEVICE
from a4d_export.training.alignment import align_branches
from a4d_export.training.corpus import Corpus, load_corpora
from a4d_export.training.initialization import freeze_branch
from a4d_export.training.mining import emphasize_hard_images
from a4d_export.training.pairs import generate_pairs
from a4d_export.training.pattern_bank import Pattern, prepare_patterns
from a4d_export.training.recipe import Recipe
from a4d_export.training.robust_trainer import RobustTrainer
from a4d_export.training.rounds import generate_rounds
from a4d_export.training.sensitive_trainer import SensitiveTrainer
from a4d_export.training.trainer import Trainer

# Each phase is named as its settings in `Recipe`, and maps to the earlier phases whose weights it continues. It reads
# the sources of one more of TRAINING_ROLES than the phase before it.
PHASES = {"robust": (), "sensitive": (), "tuning": ("sensitive",), "refinement": ("sensitive", "tuning")}
VALIDATION_STREAM, ALIGNMENT_STREAM = 4, 5
INITIALIZATION_PAIR_COUNT = 48


@dataclass(frozen=True)
class TrainingData:
    corpus: Corpus
    held_out: Corpus
    patterns: Sequence[Pattern]


def train_network(
    sources: Mapping[str, Sequence[ImageSource]], work_directory: Path, recipe: Recipe
) -> ResidualNetwork:
    """`sources` is keyed by role. `work_directory` holds the caches, and each phase's log.jsonl and checkpoint."""
    phase_sources = {
        phase: [source for role in TRAINING_ROLES[: len(earlier_phases) + 1] for source in sources[role]]
        for phase, earlier_phases in PHASES.items()
    }
    for phase in PHASES:
        check_settings(work_directory, phase, phase_sources[phase], recipe)
    data = load_training_data(phase_sources["sensitive"], work_directory, recipe)
    robust = train_branch(RobustTrainer, data, work_directory / "robust", recipe)
    sensitive = train_branch(SensitiveTrainer, data, work_directory / "sensitive", recipe)
    for phase in ("tuning", "refinement"):
        data = load_training_data(phase_sources[phase], work_directory, recipe)
        tune_branch(sensitive, data, work_directory / phase, recipe)
    network = ResidualNetwork().requires_grad_(False)
    network.robust.load_state_dict(freeze_branch(robust).state_dict())
    network.sensitive.load_state_dict(freeze_branch(sensitive).state_dict())
    align_branches(np.random.default_rng([recipe.seed, ALIGNMENT_STREAM]), network.to(DEVICE), data.corpus, recipe)
    return network


def load_training_data(sources: Sequence[ImageSource], work_directory: Path, recipe: Recipe) -> TrainingData:
    photos = [path for source in sources if source.name in recipe.patterns.sources for path in source.paths]
    patterns = prepare_patterns(photos, work_directory, recipe.patterns, recipe.seed)
    corpus, held_out = load_corpora(sources, work_directory / "images", recipe.validation_image_step, recipe.seed)
    return TrainingData(corpus, held_out, patterns)


def tune_branch(branch: nn.Module, data: TrainingData, directory: Path, recipe: Recipe) -> None:
    """Run a phase that favours the hardest images of the sensitive `branch`, and move its weights toward the result."""
    settings, frozen = getattr(recipe, directory.name), cast(SensitiveBranch, freeze_branch(branch).cpu())
    corpus = emphasize_hard_images(data.corpus, frozen, settings, directory / "image-logits.npy")
    tuned = train_branch(SensitiveTrainer, replace(data, corpus=corpus), directory, recipe, branch)
    for parameter, tuned_parameter in zip(branch.parameters(), tuned.parameters(), strict=True):
        parameter.detach().lerp_(tuned_parameter.detach(), settings.interpolation)


def train_branch(
    trainer_type: type[Trainer],
    data: TrainingData,
    directory: Path,
    recipe: Recipe,
    initial_branch: nn.Module | None = None,
) -> nn.Module:
    """Run the phase that `directory` is named after, from `initial_branch` if any, and return the trainable branch."""
    settings, rng = getattr(recipe, directory.name), np.random.default_rng([recipe.seed, VALIDATION_STREAM])
    sample = generate_pairs(rng, data.corpus, data.patterns, settings.pairs, INITIALIZATION_PAIR_COUNT)
    trainer, checkpoint_path = trainer_type(recipe, settings, sample), directory / "checkpoint.pt"
    if initial_branch:
        trainer.branch.load_state_dict(initial_branch.state_dict())
    first_round, losses = trainer.load_checkpoint(checkpoint_path) if checkpoint_path.exists() else (0, np.zeros(0))
    if rounds := range(first_round, recipe.rounds):
        validation = generate_pairs(rng, data.held_out, data.patterns, settings.pairs, recipe.validation_pair_count)
        replayed = range(first_round)[-settings.replay_rounds :]
        for pairs in generate_rounds(data.corpus, data.patterns, settings, recipe.seed, replayed):
            trainer.add_pairs(pairs)
        trainer.losses = losses
        fresh_pairs = generate_rounds(data.corpus, data.patterns, settings, recipe.seed, rounds)
        for index, pairs in track_progress(zip(rounds, fresh_pairs), len(rounds), f"{directory.name} phase"):
            trainer.add_pairs(pairs)
            trainer.train_round(index)
            if (index + 1) % recipe.validation_interval == 0 or index + 1 == recipe.rounds:
                with (directory / "log.jsonl").open("a") as log:
                    print(json.dumps({"round": index + 1} | trainer.measure_validation(validation)), file=log)
            trainer.save_checkpoint(checkpoint_path, index + 1)
    return trainer.branch


def check_settings(work_directory: Path, phase: str, sources: Sequence[ImageSource], recipe: Recipe) -> None:
    """Refuse to resume a phase if it, or a phase that it continues, had other settings."""
    unrelated_phases = PHASES.keys() - {phase, *PHASES[phase]}
    relevant = {name: value for name, value in asdict(recipe).items() if name not in unrelated_phases}
    settings = json.dumps([relevant, {source.name: (len(source.paths), source.weight) for source in sources}])
    if not (path := work_directory / phase / "settings.json").exists():
        write_atomically(path, settings.encode())
    elif path.read_text() != settings:
        raise A4dError(f"{path.parent}: it holds a run with other settings; delete it, or choose another --work")
