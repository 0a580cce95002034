"""The clean training images, decoded once into a memory-mapped cache and drawn with a weight for each source."""

import hashlib
import io
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from a4d.image.arrays import Pixels
from a4d.image.decode import read_native_frame
from a4d.progress import track_progress
from a4d.storage import write_atomically
from a4d_export.sources import ImageSource
from a4d_export.training.drawings import DRAWINGS
from a4d_export.training.sampling import choose_weighted

MAX_SIDE = 1280  # a larger image is cropped, which keeps its native pixels
DRAWING_COUNT = 150


@dataclass(frozen=True)
class Corpus:
    files: dict[str, list[Path]]  # each source's decoded images
    weights: dict[str, float]
    drawings: list[Pixels]

    def sample_image(self, rng: np.random.Generator) -> tuple[str, Pixels]:
        """Return a source's name and one of its images."""
        files = self.files[name := choose_weighted(rng, self.weights)]
        return name, np.asarray(np.load(files[rng.integers(len(files))], "r"))

    def sample_drawing(self, rng: np.random.Generator) -> Pixels:
        return self.drawings[rng.integers(len(self.drawings))]


def load_corpora(sources: Sequence[ImageSource], directory: Path, validation_step: int, seed: int) -> list[Corpus]:
    """Return the training corpus, and a validation corpus with every `validation_step`-th image of each source."""
    paths = [path for source in sources for path in source.paths]
    cached = {path: _cache_image(path, directory) for path in track_progress(paths, len(paths), "decoding")}
    rng, generators = np.random.default_rng(seed), list(DRAWINGS.values())
    corpora = []
    for is_validation in (False, True):
        files = {
            source.name: [
                cached[path]
                for index, path in enumerate(source.paths)
                if (index % validation_step == 1) == is_validation
            ]
            for source in sources
        }
        weights = {source.name: source.weight for source in sources if files[source.name]}
        drawings = [np.asarray(generators[index % len(generators)](rng)) for index in range(DRAWING_COUNT)]
        corpora.append(Corpus(files, weights, drawings))
    return corpora


def _cache_image(path: Path, directory: Path) -> Path:
    if not (target := directory / f"{hashlib.sha256(content := path.read_bytes()).hexdigest()[:16]}.npy").exists():
        pixels = read_native_frame(content)
        top, left = (max(side - MAX_SIDE, 0) // 32 * 16 for side in pixels.shape[:2])
        np.save(buffer := io.BytesIO(), np.ascontiguousarray(pixels[top : top + MAX_SIDE, left : left + MAX_SIDE]))
        write_atomically(target, buffer.getbuffer())
    return target
