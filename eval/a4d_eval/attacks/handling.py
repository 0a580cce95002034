"""What ordinary software does to an attacked image before a detector sees it. Training shares none of this code."""

from collections.abc import Callable
from functools import cache, partial

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from a4d.image.arrays import Pixels
from a4d_export.training.edits import compress_jpeg

Handling = Callable[[Pixels, np.random.Generator], Pixels]
BORDER_WIDTH = 20
PAGE_SIZE, HEADER_HEIGHT, LINE_HEIGHT = (1280, 720), 56, 24
PAGE_VARIANT_COUNT = 8
WORDS = "the seller offers a used bicycle in good condition with new tyres for 120 dollars, pickup only".split()  # noqa: SIM905


def add_border(pixels: Pixels, rng: np.random.Generator) -> Pixels:
    return np.pad(pixels, [(BORDER_WIDTH,) * 2, (BORDER_WIDTH,) * 2, (0, 0)], constant_values=255)


def enlarge_twice(pixels: Pixels, resample: Image.Resampling) -> Pixels:
    return np.asarray(Image.fromarray(pixels).resize((2 * pixels.shape[1], 2 * pixels.shape[0]), resample))


@cache
def _draw_page(seed: int) -> Pixels:
    """A white web page with a coloured header and lines of text."""
    rng, page = np.random.default_rng(seed), Image.new("RGB", PAGE_SIZE, "white")
    draw, font = ImageDraw.Draw(page), ImageFont.load_default(15)
    draw.rectangle((0, 0, PAGE_SIZE[0], HEADER_HEIGHT), tuple(rng.integers(20, 160, 3).tolist()))
    draw.text((24, 14), "Classified listings", "white", ImageFont.load_default(24))
    for top in range(HEADER_HEIGHT + LINE_HEIGHT, PAGE_SIZE[1], LINE_HEIGHT):
        draw.text((24, top), " ".join(rng.choice(WORDS, rng.integers(28))), (30, 30, 30), font)
    return np.asarray(page)


def paste_at_random_position(pixels: Pixels, background: Pixels, rng: np.random.Generator) -> Pixels:
    """What does not fit into `background` is cropped, as by a browser's viewport."""
    canvas, pixels = background.copy(), pixels[: background.shape[0], : background.shape[1]]
    top, left = rng.integers(np.subtract(canvas.shape[:2], pixels.shape[:2]) + 1)
    canvas[top : top + pixels.shape[0], left : left + pixels.shape[1]] = pixels
    return canvas


def paste_into_page(pixels: Pixels, rng: np.random.Generator) -> Pixels:
    return paste_at_random_position(pixels, _draw_page(int(rng.integers(PAGE_VARIANT_COUNT))), rng)


def save_as_jpeg(pixels: Pixels, rng: np.random.Generator, quality: int) -> Pixels:
    return compress_jpeg(pixels, quality)


HANDLINGS: dict[str, Handling] = {
    "with a 20-pixel border": add_border,
    "at 2× in a 1280×720 page": lambda pixels, rng: paste_into_page(
        enlarge_twice(pixels, Image.Resampling.BILINEAR), rng
    ),
    "at 2× by nearest neighbour": lambda pixels, rng: enlarge_twice(pixels, Image.Resampling.NEAREST),
    "without the first row and column": lambda pixels, rng: pixels[1:, 1:],
    "as JPEG 75, then cropped by 3 pixels": lambda pixels, rng: compress_jpeg(pixels, 75)[3:, 3:],
    "in a page saved as JPEG 85": lambda pixels, rng: compress_jpeg(paste_into_page(pixels, rng), 85),
    "saved as JPEG 50": partial(save_as_jpeg, quality=50),
}
