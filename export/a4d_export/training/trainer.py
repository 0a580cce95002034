"""What the two branches' training has in common: the optimizer, its schedule, the replay buffer and checkpoints."""

import io
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from pytorch_optimizer import SOAP
from torch import nn

from a4d.storage import write_atomically
from a4d_export.network.sensitive import SELECTED_TILE_COUNT
from a4d_export.tensors import DEVICE
from a4d_export.training.batches import sample_bag, stack_pairs
from a4d_export.training.initialization import standardize_layers
from a4d_export.training.pairs import Pair
from a4d_export.training.recipe import BranchRecipe, Recipe

ORDER_STREAM = 3
INITIALIZATION_BLOCK_COUNT = 14


class Trainer(ABC):
    """One branch, its optimizer, and the pairs of the most recent rounds with their last losses."""

    def __init__(self, recipe: Recipe, settings: BranchRecipe, sample: Sequence[Pair]) -> None:
        torch.manual_seed(recipe.seed)
        self.recipe, self.settings, self.branch = recipe, settings, self.build_branch().to(DEVICE)
        rng = np.random.default_rng(recipe.seed)
        batch = stack_pairs([sample_bag(rng, pair, SELECTED_TILE_COUNT, INITIALIZATION_BLOCK_COUNT) for pair in sample])
        standardize_layers(self.branch, batch.tiles, batch.layout)
        self.optimizer = SOAP(
            self.branch.parameters(), weight_decay=recipe.weight_decay, betas=(0.9, 0.98), precondition_frequency=20
        )
        self.pairs: deque[Pair] = deque(maxlen=self.settings.replay_rounds * self.settings.pairs_per_round)
        self.losses = np.zeros(0)

    @abstractmethod
    def build_branch(self) -> nn.Module: ...

    @abstractmethod
    def count_steps(self, round_index: int) -> int: ...

    @abstractmethod
    def accumulate_gradients(self, rng: np.random.Generator, pairs: Sequence[Pair], round_index: int) -> None: ...

    @abstractmethod
    def measure_validation(self, pairs: Sequence[Pair]) -> dict[str, object]: ...

    def add_pairs(self, pairs: Sequence[Pair]) -> None:
        self.pairs.extend(pairs)
        self.losses = np.append(self.losses, [self.settings.new_pair_loss] * len(pairs))[-len(self.pairs) :]

    def draw_pairs(self, rng: np.random.Generator, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices of `count` pairs, favouring those with high losses, and a loss weight for each."""
        priorities = np.minimum(self.losses, 1) + self.settings.min_priority
        drawn = rng.choice(len(priorities), count, p=priorities / priorities.sum())
        # Full importance weights would undo the emphasis on hard pairs. These undo half of it.
        return drawn, (priorities.mean() / priorities[drawn]) ** 0.5 / count

    def train_round(self, round_index: int) -> None:
        recipe, step_count, pairs = self.recipe, self.count_steps(round_index), list(self.pairs)
        rng = np.random.default_rng([recipe.seed, ORDER_STREAM, round_index])
        for step in range(step_count):
            self.accumulate_gradients(rng, pairs, round_index)
            elapsed_rounds = round_index + (step + 0.5) / step_count
            decay = (1 - elapsed_rounds / recipe.rounds) / recipe.decay_fraction
            warm_up = elapsed_rounds / recipe.warm_up_rounds
            self.optimizer.param_groups[0]["lr"] = self.settings.learning_rate * min(warm_up, 1, decay)
            nn.utils.clip_grad_norm_(self.branch.parameters(), 1.0)
            self.optimizer.step()
            self.optimizer.zero_grad()

    def save_checkpoint(self, path: Path, next_round: int) -> None:
        states = (self.branch.state_dict(), self.optimizer.state_dict())
        torch.save((next_round, torch.tensor(self.losses), *states), buffer := io.BytesIO())
        write_atomically(path, buffer.getbuffer())

    def load_checkpoint(self, path: Path) -> tuple[int, np.ndarray]:
        """Return the next round's index, and the losses of the pairs, which the caller must generate again."""
        next_round, losses, branch_state, optimizer_state = torch.load(path, DEVICE, weights_only=True)
        self.branch.load_state_dict(branch_state)
        self.optimizer.load_state_dict(optimizer_state)
        return next_round, losses.cpu().numpy()
