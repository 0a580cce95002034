"""The clean training images, decoded once and drawn with a weight for each source."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from a4d_export.training import edits
from a4d_export.training.drawings import DRAWINGS
from a4d_export.training.sampling import choose_weighted

MAX_SIDE = 1104  # a larger image is cropped, which keeps its native pixels
DRAWING_COUNT, DRAWING_WEIGHT = 150, 0.04
MIN_LOSSY_STEP = 4  # the mean luminance quantization step from which a JPEG counts as compressed


@dataclass(frozen=True)
class CleanImage:
    pixels: np.ndarray
    compressed: bool | None  # None for a JPEG of nearly lossless quality
    noisy: bool = False  # whether it has simulated noise, which a downscaled image is unlikely to have


class Corpus:
    """`sources` holds each source's image files and its share of the samples. Drawings are added from `seed`."""

    def __init__(self, sources: Sequence[tuple[Sequence[Path], float]], seed: int) -> None:
        self._sources = [[_load_image(path) for path in paths] for paths, _ in sources]
        total_weight = sum(weight for _, weight in sources)
        self._file_weights = {index: weight / total_weight for index, (_, weight) in enumerate(sources)}
        rng, generators = np.random.default_rng(seed), list(DRAWINGS.values())
        drawings = (generators[index](rng) for index in rng.choice(3, DRAWING_COUNT, p=(0.45, 0.45, 0.1)))
        self._sources.append([CleanImage(np.asarray(drawing), False) for drawing in drawings])
        self._weights = self._file_weights | {len(sources): DRAWING_WEIGHT}

    def sample_image(self, rng: np.random.Generator, include_drawings: bool = True) -> CleanImage:
        images = self._sources[choose_weighted(rng, self._weights if include_drawings else self._file_weights)]
        return images[int(rng.integers(len(images)))]

    def sample_photo(self, rng: np.random.Generator, size: int) -> np.ndarray:
        """A size×size image to attack: a native crop, or most of an image resized."""
        pixels = self.sample_image(rng, include_drawings=False).pixels
        shortest = min(pixels.shape[:2])
        side = size if size <= shortest and rng.random() < 0.25 else max(round(shortest * rng.uniform(0.7, 1)), 1)
        top, left = (int(rng.integers(extent - side + 1)) for extent in pixels.shape[:2])
        return edits.RESIZERS["Pillow bicubic"](pixels[top : top + side, left : left + side], (size, size))


def _load_image(path: Path) -> CleanImage:
    with Image.open(path) as image:
        tables = getattr(image, "quantization", None)
        compressed = image.format == "WEBP" if not tables else True if np.mean(tables[0]) >= MIN_LOSSY_STEP else None
        left, top = (max(side - MAX_SIDE, 0) // 32 * 16 for side in image.size)
        pixels = np.asarray(image.convert("RGB"))[top : top + MAX_SIDE, left : left + MAX_SIDE]
    return CleanImage(pixels.copy(), compressed)
