"""The inputs whose results, as the release computed them, are stored beside each file in saved/."""

import io

import numpy as np
from PIL import Image


def make_released_inputs():
    rows, columns = np.mgrid[:224, :224]
    ramps = np.stack([rows, columns, rows * columns // 224], axis=2).astype(np.uint8)
    checkers = ramps + (rows * columns * 7919 % 31 // 3).astype(np.uint8)[..., None] * np.uint8([1, 0, 2])
    translucent = Image.fromarray(np.dstack([ramps, (rows * columns * 7919 % 251).astype(np.uint8)]))
    Image.fromarray(ramps).save(pages := io.BytesIO(), "TIFF", save_all=True, append_images=[Image.fromarray(checkers)])
    return [ramps, checkers, np.tile(checkers, (2, 3, 1)), checkers[:40, :70], translucent, pages.getvalue()]


def make_sized_inputs():
    """Return waves with seeded noise, at sizes that enlarge, reduce and skip each axis. Format 2 added them."""
    rng, images = np.random.RandomState(0), []  # the legacy generator, whose stream never changes
    for width, height in [(31, 47), (224, 900), (500, 375), (613, 224), (1283, 721), (1920, 1080)]:
        rows, columns = np.mgrid[:height, :width][..., None]
        waves = 128 + 60 * np.sin(rows / 9 + [0, 1, 2]) + 50 * np.cos(columns / [7, 13, 23])
        images.append((waves + rng.randint(-3, 4, waves.shape)).astype(np.uint8))
    return images
