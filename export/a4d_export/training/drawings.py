"""Seeded clean images that are not photos: line drawings, mock screenshots and flat fills."""

import string
from collections.abc import Callable

import numpy as np
from PIL import Image, ImageDraw, ImageFont

Colour = tuple[int, ...]


def _sample_colour(rng: np.random.Generator) -> Colour:
    return tuple(rng.integers(0, 256, 3).tolist())


def _sample_colour_scheme(rng: np.random.Generator) -> tuple[Colour, Colour]:
    choices = [
        ((255,) * 3, (0,) * 3),
        ((255,) * 3, _sample_colour(rng)),
        ((30,) * 3, (220,) * 3),
        (_sample_colour(rng), _sample_colour(rng)),
    ]
    return choices[rng.integers(len(choices))]


def draw_lines(rng: np.random.Generator) -> Image.Image:
    background, foreground = _sample_colour_scheme(rng)
    side = int(rng.integers(224, 900))
    image = Image.new("RGB", (side, side), background)
    draw, colourful, width = ImageDraw.Draw(image), rng.random() < 0.5, int(rng.integers(1, 5))
    for _ in range(rng.integers(5, 70)):
        colour = _sample_colour(rng) if colourful else foreground
        box = np.sort(rng.integers(0, side, (2, 2)), axis=0).ravel().tolist()
        if rng.random() < 0.5:
            steps = rng.normal(0, side / rng.uniform(8, 80), (rng.integers(2, 40), 2))
            draw.line((steps.cumsum(0) + box[:2]).ravel().tolist(), colour, width)
        else:
            shape = draw.ellipse if rng.random() < 0.5 else draw.rectangle
            shape(box, _sample_colour(rng) if colourful and rng.random() < 0.2 else None, colour, width)
    return image


def draw_screenshot(rng: np.random.Generator) -> Image.Image:
    """Panels of text, sometimes with the colour fringes of subpixel font rendering."""
    background, foreground = _sample_colour_scheme(rng)
    width, height = int(rng.integers(300, 900)), int(rng.integers(300, 700))
    image = Image.new("RGB", (width, height), background)
    draw, letters = ImageDraw.Draw(image), list(string.ascii_letters + string.digits + " " * 12)
    colourful = rng.random()
    top = 0
    while top < height:
        size, left = int(rng.integers(8, 22)), int(rng.integers(0, width // 3))
        font = ImageFont.load_default(size)
        if rng.random() < 0.3:
            draw.rectangle(
                (left, top, left + int(rng.integers(20, width)), top + 4 * size), _sample_colour(rng), foreground
            )
        for _ in range(rng.integers(1, 8)):
            colour = _sample_colour(rng) if rng.random() < colourful**2 else foreground
            draw.text((left, top), "".join(rng.choice(letters, rng.integers(10, 140))), colour, font)
            top += int(size * 1.2)
        top += int(rng.integers(0, 20))
    if rng.random() < 0.3:
        pixels = np.array(image, np.float32)
        for channel, shift in ((0, 1), (2, -1)):
            pixels[..., channel] += (np.roll(pixels[..., channel], shift, 1) - pixels[..., channel]) / 3
        return Image.fromarray(pixels.round().astype(np.uint8))
    return image


def draw_gradient(rng: np.random.Generator) -> Image.Image:
    """One colour, or a smooth gradient."""
    side = int(rng.integers(1, 4))
    corners = Image.fromarray(rng.integers(0, 256, (side, side, 3), np.uint8))
    return corners.resize((int(rng.integers(224, 600)),) * 2, Image.Resampling.BILINEAR)


DRAWINGS: dict[str, Callable[[np.random.Generator], Image.Image]] = {
    "Line drawings": draw_lines,
    "Mock screenshots": draw_screenshot,
    "Flat images": draw_gradient,
}
