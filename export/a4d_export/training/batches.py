"""Batches of pairs: whole views, or bags of a few tiles from each, which show more images for the same arithmetic."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from a4d_export.network.tiles import TileLayout
from a4d_export.tensors import DEVICE
from a4d_export.training.pairs import Pair

MAX_BATCH_BYTES = 1_000_000 if DEVICE.type == "cpu" else 100_000_000  # of pixels; a CPU's cache is small
MIN_RELATIVE_AMPLITUDE = 0.35  # a tile counts as attacked from this fraction of its view's highest amplitude


class Batch(NamedTuple):
    """N pairs, as 2N views: each clean one, then its attacked one."""

    tiles: Tensor
    layout: TileLayout
    is_attacked: Tensor  # N×T: the tiles of the attacked views that hold the perturbation


def sample_bag(rng: np.random.Generator, pair: Pair, size: int, block_count: int) -> Pair:
    """Draw up to `size` tiles, equally from the resized image and the crops. At least one holds the perturbation."""
    groups, amplitudes = pair.groups[0], pair.amplitudes
    weights = (groups / np.maximum(groups.sum(1, keepdims=True), 1)).sum(0)
    keys = np.log(weights + 1e-30) + rng.gumbel(size=len(weights))
    keys[np.argmax(np.where(find_strong_tiles(pair), keys, -np.inf))] = np.inf
    indices = np.argsort(-keys)[:size]
    tiles = sample_blocks(rng, pair.tiles, indices, block_count)
    return Pair(tiles, pair.groups[..., indices], pair.context[:, indices], amplitudes[indices], pair.tags)


def find_strong_tiles(pair: Pair) -> np.ndarray:
    """Return a mask of the tiles whose amplitude is near the view's highest."""
    return pair.amplitudes > 0.7 * pair.amplitudes.max()


def sample_blocks(rng: np.random.Generator, tiles: np.ndarray, indices: np.ndarray, block_count: int) -> np.ndarray:
    """Return `block_count` random blocks of each tile in `indices`. An encoder averages them, so any number serves."""
    return tiles[..., indices[:, None], rng.permutation(tiles.shape[-2])[:block_count], :]


def build_batches(pairs: Sequence[Pair]) -> Iterator[tuple[list[int], Batch]]:
    """Group `pairs` by their number of tiles. Yield each batch with the indices of its pairs."""
    order = sorted(range(len(pairs)), key=lambda index: -len(pairs[index].amplitudes))
    while order:
        count = max(MAX_BATCH_BYTES // pairs[order[0]].tiles.size, 1)
        indices, order = order[:count], order[count:]
        yield indices, stack_pairs([pairs[index] for index in indices])


def stack_pairs(pairs: Sequence[Pair]) -> Batch:
    tile_count = max(len(pair.amplitudes) for pair in pairs)

    def concatenate(parts: list[np.ndarray], axis: int) -> Tensor:
        """Join the parts along the first axis, with zeros as padding along the tile `axis`."""
        shape = [len(parts), *parts[0].shape]
        shape[axis + 1] = tile_count
        joined = np.zeros(shape, parts[0].dtype)
        for target, part in zip(joined, parts):
            target[tuple(map(slice, part.shape))] = part
        return torch.from_numpy(joined).flatten(0, 1).to(DEVICE)

    layout = TileLayout(
        concatenate([pair.groups for pair in pairs], 2), concatenate([pair.context for pair in pairs], 1)
    )
    amplitudes = concatenate([pair.amplitudes[None] for pair in pairs], 1)
    is_attacked = amplitudes > MIN_RELATIVE_AMPLITUDE * amplitudes.amax(1, keepdim=True)
    return Batch(concatenate([pair.tiles for pair in pairs], 1).float(), layout, is_attacked)
