"""Synthetic perturbations, which widen the training data beyond the surrogates' gradients."""

import cv2
import numpy as np
from scipy import fft

from a4d_export.training.recipe import AttackRecipe
from a4d_export.training.sampling import sample_gaussian, sample_log_uniform, sample_window

OPPONENT_COLOURS = np.array([[1, 1, 1], [1, 0, -1], [1, -2, 1]], np.float32) / np.sqrt([[3], [2], [6]], dtype="f4")
NOISE_SIDE = 224


def sample_noise(rng: np.random.Generator, recipe: AttackRecipe) -> np.ndarray:
    """A square of white or filtered noise, at any scale."""
    if rng.random() < recipe.synthetic_white:
        noise = rng.uniform(-1, 1, (NOISE_SIDE, NOISE_SIDE, 3)).astype(np.float32)
    else:
        chroma = sample_log_uniform(rng, 0.6, 1.4)
        gains = np.array([[1], [chroma], [chroma * rng.uniform(0.7, 1.4)]], np.float32)
        noise = _sample_filtered_noise(rng, recipe) @ (OPPONENT_COLOURS * gains)
        noise = np.clip(noise / noise.std() * rng.uniform(0.3, 1.5), -1, 1)
    return np.sign(noise) if rng.random() < recipe.synthetic_binary else noise


def sample_stripes(rng: np.random.Generator, height: int, width: int, recipe: AttackRecipe) -> np.ndarray:
    """Stripes one pixel wide, overlaid with squares, as a random search leaves them."""
    signs = np.array([-1, 1], np.float32)
    shape = (1, width, 3) if rng.random() < recipe.vertical_stripes else (height, 1, 3)
    noise = np.broadcast_to(rng.choice(signs, shape), (height, width, 3)).copy()
    for _ in range(rng.integers(25)):
        extent = round(min(height, width) * sample_log_uniform(rng, 0.04, 0.6))
        window = sample_window(rng, noise.shape, extent, extent)
        noise[window] = rng.choice(signs, 3)
    return noise


def weight_by_edges(noise: np.ndarray, pixels: np.ndarray) -> np.ndarray:
    """Concentrate `noise` on texture, as a perceptual constraint does."""
    edges = np.abs(cv2.Laplacian(pixels[..., 1].astype(np.float32), -1))
    return noise * cv2.merge([np.sqrt(cv2.blur(edges, (5, 5)) + 1)] * 3)


def _sample_filtered_noise(rng: np.random.Generator, recipe: AttackRecipe) -> np.ndarray:
    """Gaussian noise with a random spectrum: blurred, band-passed, or with oriented peaks."""
    rows, columns = fft.fftfreq(NOISE_SIDE).astype("f4")[:, None], fft.rfftfreq(NOISE_SIDE).astype("f4")
    radius = np.square(rows * rng.uniform(0.7, 1.4)) + np.square(columns)
    gain = np.exp(-radius / sample_log_uniform(rng, 0.15, 1.0) ** 2) + sample_log_uniform(rng, 0.03, 0.6)
    if rng.random() < recipe.synthetic_band_pass:
        gain *= 1 - np.exp(-radius / sample_log_uniform(rng, 0.03, 0.3) ** 2)
    for _ in range(rng.integers(3)):
        distance = np.square(rows - rng.uniform(-0.5, 0.5)) + np.square(columns - rng.uniform(0, 0.5))
        gain += rng.random() * gain.max() * np.exp(-distance / rng.uniform(0.05, 0.2) ** 2)
    spectrum = fft.rfft2(sample_gaussian(rng, (NOISE_SIDE, NOISE_SIDE, 3)), axes=(0, 1))
    return fft.irfft2(spectrum * gain[..., None], (NOISE_SIDE, NOISE_SIDE), axes=(0, 1))
