"""What happens to an image before an attack, and between the attack and the detector."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from a4d.image.decode import read_native_frame
from a4d.image.resize import read_first_frame
from a4d_eval.attacks.registry import Attack
from a4d_export.training.edits import RESIZERS, Size, compress_jpeg, convert_to_grey


def read_at_size(path: str | Path, size: Size, resize_mode: str = "squash") -> np.ndarray:
    width, height = size
    if width == height:
        return read_first_frame(path, resize_mode, width)
    return RESIZERS["Pillow bicubic"](read_native_frame(path), size)


def read_attack_input(attack: Attack, path: str | Path, resize_mode: str = "squash") -> np.ndarray:
    pixels = read_at_size(path, attack.image_size, resize_mode)
    return convert_to_grey(pixels) if attack.grey else pixels


def paste_into_canvases(attack: Attack, images: np.ndarray, backgrounds: Sequence[str | Path]) -> np.ndarray:
    """Paste each image at a seeded position, if `attack` has a `canvas_size`. `backgrounds` are used in rotation."""
    if attack.canvas_size is None:
        return images
    rng = np.random.default_rng(0)
    canvases = np.stack(
        [read_at_size(backgrounds[i % len(backgrounds)], attack.canvas_size) for i in range(len(images))]
    )
    for canvas, image in zip(canvases, images):
        top, left = rng.integers(np.subtract(canvas.shape[:2], image.shape[:2]) + 1)
        canvas[top : top + image.shape[0], left : left + image.shape[1]] = image
    return canvases


def apply_compression(attack: Attack, images: np.ndarray) -> np.ndarray:
    if attack.jpeg_quality is None:
        return images
    return np.stack([compress_jpeg(image, attack.jpeg_quality) for image in images])
