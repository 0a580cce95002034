"""Synthetic noise, which widens the training perturbations beyond the surrogates' gradients."""

import numpy as np
from PIL import Image
from scipy import fft, ndimage

from a4d_export.training.sampling import sample_log_uniform

OPPONENT_COLOURS = np.array([[1, 1, 1], [1, 0, -1], [1, -2, 1]], np.float32) / np.sqrt([[3], [2], [6]], dtype="f4")


def sample_unit_noise(rng: np.random.Generator, image: np.ndarray) -> np.ndarray:
    """Noise for a square image, with a root mean square of 1."""
    side = len(image)
    if rng.random() < 0.25:
        return _sample_stripes(rng, side)
    if rng.random() < 0.35:  # white: binary or uniform, in colour or grey
        white = rng.uniform(-1, 1, (side, side, 3 if rng.random() < 0.7 else 1)).astype(np.float32)
        return np.broadcast_to(np.sign(white) if rng.random() < 0.5 else white * 3**0.5, image.shape).copy()
    noise = _sample_filtered_noise(rng, side)
    if rng.random() < 0.75:  # colour is often smoother than brightness
        blur = rng.uniform(0.7, 1.5)
        noise[..., 1:] += ndimage.gaussian_filter(noise[..., 1:], (blur, blur, 0), radius=3) * rng.uniform(0, 4)
    chroma = sample_log_uniform(rng, 0.45, 1.3)
    noise = noise @ (OPPONENT_COLOURS * np.array([[1], [chroma], [chroma * rng.uniform(0.7, 1.4)]], np.float32))
    distribution = rng.random()
    if distribution < 0.25:
        noise = np.sign(noise)
    elif distribution < 0.6:
        noise = np.clip(noise / noise.std() * rng.uniform(0.5, 1.5), -1, 1)
    else:
        noise *= _sample_envelope(rng, image)[..., None]
    return noise / np.sqrt(np.square(noise).mean())


def _sample_filtered_noise(rng: np.random.Generator, side: int) -> np.ndarray:
    """Gaussian noise with a random spectrum: white, blurred, band-passed, or with oriented peaks."""
    noise = rng.standard_normal((side, side, 3), np.float32)
    if rng.random() < 0.12:
        return noise
    rows, columns = fft.fftfreq(side).astype("f4")[:, None], fft.rfftfreq(side).astype("f4")
    radius = np.square(rows * rng.uniform(0.7, 1.4)) + np.square(columns)
    gain = np.exp(-radius / sample_log_uniform(rng, 0.2, 1.0) ** 2) + sample_log_uniform(rng, 0.03, 0.6)
    if rng.random() < 0.25:
        gain *= 1 - np.exp(-radius / sample_log_uniform(rng, 0.03, 0.3) ** 2)
    for _ in range(rng.integers(3)):
        distance = np.square(rows - rng.uniform(-0.5, 0.5)) + np.square(columns - rng.uniform(0, 0.5))
        gain += rng.random() * gain.max() * np.exp(-distance / rng.uniform(0.05, 0.2) ** 2)
    return fft.irfft2(fft.rfft2(noise, axes=(0, 1)) * gain[..., None], (side, side), axes=(0, 1))


def _sample_stripes(rng: np.random.Generator, side: int) -> np.ndarray:
    signs = np.array([-1, 1], np.float32)
    noise = np.repeat(rng.choice(signs, (1, side, 3)), side, axis=0)
    for _ in range(rng.integers(10)):
        (top, left), extent = rng.integers(-16, side, 2), rng.integers(17, 48)
        noise[max(top, 0) : top + extent, max(left, 0) : left + extent] = rng.choice(signs, 3)
    return noise if rng.random() < 0.7 else noise.swapaxes(0, 1)


def _sample_envelope(rng: np.random.Generator, image: np.ndarray) -> np.ndarray:
    """A per-pixel amplitude: smooth and random, and sometimes proportional to the edge strength."""
    cells = rng.standard_normal((rng.integers(3, 12),) * 2, np.float32) * rng.uniform(0, 0.8)
    envelope = np.exp(np.asarray(Image.fromarray(cells).resize(image.shape[:2], Image.Resampling.BILINEAR)))
    if rng.random() < 0.3:
        edges = ndimage.uniform_filter(np.abs(ndimage.laplace(image[..., 1].astype(np.float32))), 5)
        envelope *= np.sqrt(edges + 2)
    return envelope
