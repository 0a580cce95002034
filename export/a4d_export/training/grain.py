"""Simulated noise that belongs in a clean image: from a sensor, from film, from dust, and the speckle of radar."""

import cv2
import numpy as np

from a4d_export.training import edits
from a4d_export.training.edits import Pixels
from a4d_export.training.recipe import OriginalRecipe
from a4d_export.training.sampling import sample_gaussian, sample_log_uniform


def add_white_noise(rng: np.random.Generator, pixels: Pixels, _: OriginalRecipe) -> Pixels:
    """Stronger noise would contradict PGD at ε = 4, whose random start it resembles."""
    return edits.add_levels(pixels, sample_gaussian(rng, pixels.shape) * rng.uniform(0.6, 1.2))


def add_film_grain(rng: np.random.Generator, pixels: Pixels, _: OriginalRecipe) -> Pixels:
    """Spatially correlated noise in brightness, with weaker and coarser noise in colour."""
    luma = cv2.GaussianBlur(sample_gaussian(rng, pixels.shape[:2]), (0, 0), grain_size := rng.uniform(0.3, 1.0))
    chroma = cv2.GaussianBlur(sample_gaussian(rng, pixels.shape), (0, 0), rng.uniform(0.8, 2))
    # Strong grain of one pixel would contradict an attack that is equal in R, G and B.
    amplitude = sample_log_uniform(rng, 0.8, 8 * grain_size)
    chroma = chroma * (amplitude * rng.uniform(0, 0.7) / measure_rms(chroma))
    return edits.add_levels(pixels, chroma + cv2.merge([luma * (amplitude / measure_rms(luma))] * 3))


def add_camera_noise(rng: np.random.Generator, pixels: Pixels, recipe: OriginalRecipe) -> Pixels:
    """Signal-dependent noise on a Bayer mosaic, demosaiced, with white balance gains and chroma smoothing."""
    mosaic = (sample_gaussian(rng, pixels.shape[:2]) * 2000 + 32768).astype(np.uint16)
    demosaicing = cv2.COLOR_BayerBG2RGB_EA if rng.random() < recipe.edge_aware_demosaicing else cv2.COLOR_BayerBG2RGB
    noise = (cv2.cvtColor(mosaic, demosaicing).astype(np.float32) - 32768) / 2000
    noise = cv2.transform(noise, np.diag([rng.uniform(1, 1.6), 1, rng.uniform(1, 1.6)]))
    if rng.random() < recipe.chroma_denoising:
        luma = cv2.transform(noise, np.full((3, 3), 1 / 3))
        noise = luma + cv2.GaussianBlur(noise - luma, (0, 0), rng.uniform(0.7, 2.5))
    gains = ((np.arange(256) + 24) / 128) ** rng.uniform(-0.7, 0.4) * sample_log_uniform(rng, 0.7, 5.5)
    return edits.add_levels(pixels, noise * cv2.LUT(pixels, gains.astype(np.float32)))


def add_speckle(rng: np.random.Generator, pixels: Pixels, _: OriginalRecipe) -> Pixels:
    """A grey image times the magnitude of a random complex field, between a linear and a logarithmic display."""
    field = cv2.GaussianBlur(sample_gaussian(rng, (*pixels.shape[:2], 2)), (0, 0), rng.uniform(0.3, 1.3))
    gain = np.hypot(field[..., 0], field[..., 1]) ** np.float32(rng.uniform(0.25, 1))
    level = cv2.GaussianBlur(pixels[..., 1], (0, 0), rng.uniform(0.5, 4)) * np.float32(rng.uniform(0.3, 0.8))
    return cv2.merge([edits.round_to_pixels((level + 10) * gain / gain.mean())] * 3)


def add_impulse_noise(rng: np.random.Generator, pixels: Pixels, _: OriginalRecipe) -> Pixels:
    """Scattered pixels of random colours, like dust or hot pixels. As a JPEG, it differs from a scaling attack."""
    noisy = pixels.reshape(-1, 3).copy()
    indices = rng.integers(len(noisy), size=round(len(noisy) * sample_log_uniform(rng, 0.002, 0.05)))
    noisy[indices] = rng.integers(256, size=(len(indices), rng.choice([1, 3])))
    return edits.compress_jpeg(noisy.reshape(pixels.shape), int(rng.integers(70, 97)))


def simulate_scan(rng: np.random.Generator, pixels: Pixels) -> Pixels:
    """A drawing as dark, uneven ink on paper, which a scanner then sharpens and saves as a JPEG."""
    grey = cv2.cvtColor(pixels[:500, :500], cv2.COLOR_RGB2GRAY)
    ink = cv2.absdiff(grey, cv2.medianBlur(grey, 15))  # strokes only: a grainy fill would contradict an attack
    scales = sample_log_uniform(rng, 1, 2.5) * rng.uniform(0.8, 1.25, 2)
    ink = cv2.resize(ink.astype(np.float32), None, fx=scales[0], fy=scales[1])
    texture = cv2.GaussianBlur(sample_gaussian(rng, ink.shape), (0, 0), rng.uniform(0.4, 1.2))
    ink = ink * rng.uniform(0.8, 2.5) * (1 + texture * rng.uniform(0, 0.8)) + texture * sample_log_uniform(rng, 1, 6)
    paper = rng.uniform(170, 290) * rng.uniform(0.95, 1, 3)
    page = edits.round_to_pixels(cv2.merge([np.float32(level) - ink for level in paper]))
    return edits.compress_jpeg(edits.sharpen(page, 1.5, int(rng.integers(150))), int(rng.integers(50, 96)))


def measure_rms(values: np.ndarray) -> float:
    return max(cv2.norm(values) / values.size**0.5, 1e-6)


NOISES = {
    "white": add_white_noise,
    "film": add_film_grain,
    "camera": add_camera_noise,
    "speckle": add_speckle,
    "impulse": add_impulse_noise,
}
