"""The seeded, resumable training run: perturbation patterns first, then rounds of fresh pairs."""

import io
import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from a4d.cores import count_available_cores
from a4d.errors import A4dError
from a4d.image.crops import CROP_SIZE
from a4d.progress import track_progress
from a4d.storage import write_atomically
from a4d_export.arrays import save_arrays
from a4d_export.graph.residual import Weights
from a4d_export.sources import ImageSource
from a4d_export.tensors import DEVICE
from a4d_export.training.corpus import Corpus
from a4d_export.training.network import ResidualNetwork, compute_losses
from a4d_export.training.pairs import generate_pairs
from a4d_export.training.pattern_bank import Pattern, generate_batch, get_batch_path, load_patterns

PAIRS_PER_STEP, MAX_WORKER_COUNT = 32, 4
LEARNING_RATE, WEIGHT_DECAY = 0.002, 0.05
WARM_UP_FRACTION, DECAY_FRACTION = 0.01, 0.8
FROZEN_NORM_FRACTION = 0.6  # of the last rounds: the statistics of so small a batch would blur the amplitudes
MAX_REPLAY_WEIGHT = 3  # relative to the easiest pair
PAIR_SEED_STREAM, ORDER_SEED_STREAM = 2, 3


@dataclass(frozen=True)
class TrainingConfig:
    seed: int = 0
    pattern_batches: int = 256
    rounds: int = 180
    pairs_per_round: int = 4000


class PairRounds(Dataset[tuple[np.ndarray, np.ndarray]]):
    """The tiles and labels of each round, which depend on its index and the seed alone."""

    def __init__(self, corpus: Corpus, patterns: Sequence[Pattern], config: TrainingConfig) -> None:
        self._corpus, self._patterns, self._config = corpus, patterns, config

    def __getitem__(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        rng = np.random.default_rng([self._config.seed, PAIR_SEED_STREAM, index])
        pairs = generate_pairs(rng, self._corpus, self._patterns, self._config.pairs_per_round)
        return pairs.tiles, pairs.labels


def train_network(sources: Sequence[ImageSource], work_directory: Path, config: TrainingConfig) -> Weights:
    """Return the trained weights. Patterns and a checkpoint stay in `work_directory`, and a rerun resumes from them."""
    _check_work_directory(work_directory, sources, config)
    corpus = Corpus([(source.paths, source.weight) for source in sources], config.seed)
    for index in track_progress(range(config.pattern_batches), config.pattern_batches, "perturbations"):
        if not (path := get_batch_path(work_directory, index)).exists():
            save_arrays(path, generate_batch(corpus, index, config.seed, DEVICE))
    patterns = load_patterns(work_directory, config.pattern_batches)

    torch.manual_seed(config.seed)
    sample = generate_pairs(np.random.default_rng(config.seed), corpus, patterns, min(config.pairs_per_round, 1000))
    network = ResidualNetwork(_to_tile_batch(torch.from_numpy(sample.tiles[:, 0, 0]))).to(DEVICE)
    optimizers = _build_optimizers(network)
    stateful: list[Any] = [network, *optimizers]
    checkpoint_path, first_round = work_directory / "checkpoint.pt", 0
    if checkpoint_path.exists():
        first_round, states = torch.load(checkpoint_path, DEVICE, weights_only=True)
        for component, state in zip(stateful, states):
            component.load_state_dict(state)

    steps_per_pass = config.pairs_per_round // PAIRS_PER_STEP
    rounds = range(first_round, config.rounds)
    worker_count = min(count_available_cores() - 1, len(rounds) - 1, MAX_WORKER_COUNT)
    loader = DataLoader(PairRounds(corpus, patterns, config), None, sampler=rounds, num_workers=max(worker_count, 0))
    for round_index, arrays in track_progress(zip(rounds, loader), len(rounds), "training rounds"):
        network.train(round_index < (1 - FROZEN_NORM_FRACTION) * config.rounds)
        rng = np.random.default_rng([config.seed, ORDER_SEED_STREAM, round_index])
        tiles, labels = (values.to(DEVICE) for values in arrays)
        clean_losses, order = torch.zeros(len(tiles), device=DEVICE), np.arange(len(tiles))
        for pass_index in range(2):
            if pass_index:  # The few clean images with the highest scores set the threshold, so they are repeated more.
                weights = (1 + clean_losses / clean_losses.mean()).clamp(max=MAX_REPLAY_WEIGHT).double().cpu().numpy()
                order = rng.choice(order, len(order), p=weights / weights.sum())
            first_step = (2 * round_index + pass_index) * steps_per_pass
            for step, indices in enumerate(np.array_split(order, steps_per_pass), first_step):
                batch = _to_tile_batch(tiles[indices]).flip([axis for axis in (2, 3) if rng.random() < 0.5])
                network.zero_grad()
                logits, maps = network(batch)
                losses = compute_losses(logits, maps, labels[indices])
                losses.mean().backward()
                clean_losses[indices] = losses[:, 0].detach()
                torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
                progress = (step + 1) / (2 * config.rounds * steps_per_pass)
                for optimizer in optimizers:
                    optimizer.param_groups[0]["lr"] = _compute_learning_rate(progress)
                    optimizer.step()
        torch.save((round_index + 1, [component.state_dict() for component in stateful]), buffer := io.BytesIO())
        write_atomically(checkpoint_path, buffer.getbuffer())
    return network.export_weights()


def _check_work_directory(directory: Path, sources: Sequence[ImageSource], config: TrainingConfig) -> None:
    """Refuse to resume a run that had other settings."""
    settings = json.dumps(asdict(config) | {"sources": {source.name: len(source.paths) for source in sources}})
    if not (path := directory / "config.json").exists():
        write_atomically(path, settings.encode())
    elif path.read_text() != settings:
        raise A4dError(f"{directory}: it holds a run with other settings; delete it, or choose another --work")


def _build_optimizers(network: ResidualNetwork) -> list[torch.optim.Optimizer]:
    """Muon for the hidden convolutions, and AdamW for the filters, the normalization and the output layer."""
    matrices = [parameter for name, parameter in network.named_parameters() if name.endswith(".matrix")]
    others = [parameter for name, parameter in network.named_parameters() if not name.endswith(".matrix")]
    return [
        torch.optim.Muon(matrices, weight_decay=WEIGHT_DECAY, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(others, betas=(0.9, 0.99), weight_decay=0, fused=True),
    ]


def _compute_learning_rate(progress: float) -> float:
    return LEARNING_RATE * min(progress / WARM_UP_FRACTION, 1, (1 - progress) / DECAY_FRACTION + 0.005)


def _to_tile_batch(tiles: Tensor) -> Tensor:
    return tiles.reshape(-1, CROP_SIZE, CROP_SIZE, 3).permute(0, 3, 1, 2).float()
