"""The views that the built-in calibration is measured on. Half of the images are first edited, as users' images are."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

from a4d.image.arrays import Pixels
from a4d.image.decode import read_native_frame
from a4d.image.resize import SIZE, compute_pixel_digest
from a4d.image.views import Preprocessing, read_first_view
from a4d.progress import track_progress
from a4d_export.training import edits

Edit = Callable[[Pixels, np.random.Generator], Pixels]
PREPROCESSING = Preprocessing("squash", crops=True, composites=False, resizer="box")


def _resize_to_model_input(pixels: Pixels, rng: np.random.Generator) -> Pixels:
    return edits.RESIZERS[rng.choice(list(edits.RESIZERS))](pixels, (SIZE, SIZE))


def _compress(pixels: Pixels, rng: np.random.Generator) -> Pixels:
    return edits.compress_jpeg(pixels, int(rng.integers(50, 96)))


def _make_thumbnail(pixels: Pixels, rng: np.random.Generator) -> Pixels:
    return edits.make_thumbnail(pixels, int(rng.choice([32, 64, 128])))


def _convert_to_grey(pixels: Pixels, _: np.random.Generator) -> Pixels:
    return edits.convert_to_grey(pixels)


def _dither(pixels: Pixels, _: np.random.Generator) -> Pixels:
    return edits.dither_to_mode(pixels)


# Each chain of edits, with its share of the images.
EDIT_CHAINS: list[tuple[float, Sequence[Edit]]] = [
    (0.50, []),
    (0.22, [_resize_to_model_input]),
    (0.05, [_resize_to_model_input, _compress]),
    (0.03, [_resize_to_model_input, _convert_to_grey]),
    (0.07, [_compress]),
    (0.04, [_convert_to_grey]),
    (0.07, [_make_thumbnail]),
    (0.02, [_dither]),
]


def generate_calibration_views(paths: Sequence[Path]) -> Iterator[Pixels]:
    """Yield one view of each image, except for duplicates. An image's edits depend only on its own pixels."""
    shares, digests = [share for share, _ in EDIT_CHAINS], set()
    for path in track_progress(paths, len(paths), "reading"):
        pixels = read_native_frame(path)
        if (digest := compute_pixel_digest(pixels)) in digests:
            continue
        digests.add(digest)
        rng = np.random.default_rng(int(digest, 16))
        for edit in EDIT_CHAINS[rng.choice(len(shares), p=shares)][1]:
            pixels = edit(pixels, rng)
        yield read_first_view(pixels, PREPROCESSING).pixels
