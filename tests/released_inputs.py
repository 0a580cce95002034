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
