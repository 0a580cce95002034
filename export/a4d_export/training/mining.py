"""Finds the clean images that the sensitive branch is nearest to flagging, so that training draws them more often."""

import io
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import cv2
import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from a4d.cores import count_available_cores
from a4d.image.resize import SIZE
from a4d.progress import track_progress
from a4d.storage import write_atomically
from a4d_export.network.sensitive import SensitiveBranch
from a4d_export.network.tiles import compute_layout
from a4d_export.training.corpus import Corpus
from a4d_export.training.pairs import build_tiles
from a4d_export.training.recipe import TuningRecipe


@dataclass(frozen=True)
class ImageLogits(Dataset[float]):
    """Each image's higher logit: at its own size, and resized to 224 pixels without antialiasing."""

    paths: Sequence[Path]
    branch: SensitiveBranch  # on the CPU, since worker processes run it

    @torch.no_grad()
    def __getitem__(self, index: int) -> float:
        cv2.setNumThreads(0)
        pixels = np.load(self.paths[index])
        views = (build_tiles(image).float() for image in (pixels, cv2.resize(pixels, (SIZE, SIZE))))
        return max(self.branch(tiles, compute_layout(tiles)).logit.item() for tiles in views)


def emphasize_hard_images(corpus: Corpus, branch: SensitiveBranch, recipe: TuningRecipe, cache_path: Path) -> Corpus:
    """Return `corpus` with its hard images repeated. `cache_path` stores the logits."""
    paths = [path for files in corpus.files.values() for path in files]
    if not cache_path.exists():
        indices, worker_count = range(len(paths)), count_available_cores()
        loader = DataLoader(ImageLogits(paths, branch), None, sampler=indices, num_workers=worker_count)
        np.save(buffer := io.BytesIO(), list(track_progress(loader, len(paths), "mining")))
        write_atomically(cache_path, buffer.getbuffer())
    logits = np.load(cache_path)
    hard_paths = {paths[index] for index in np.flatnonzero(logits > np.quantile(logits, 1 - recipe.hard_image_share))}
    files = {
        name: files + [path for path in files if path in hard_paths] * (recipe.hard_image_weight - 1)
        for name, files in corpus.files.items()
    }
    return replace(corpus, files=files)
