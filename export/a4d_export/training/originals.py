"""Clean images as their authors would save them: a source image with a random size, tone, noise and palette."""

from dataclasses import dataclass

import cv2
import numpy as np
from PIL import Image

from a4d.image.resize import SIZE
from a4d_export.training import edits
from a4d_export.training.corpus import Corpus
from a4d_export.training.edits import Pixels
from a4d_export.training.grain import NOISES, simulate_scan
from a4d_export.training.recipe import OriginalRecipe
from a4d_export.training.sampling import choose_weighted, sample_log_uniform, sample_region

JPEG_ALIGNMENT = 16
SIDE_RANGES = {False: (260, 640), True: (640, 1280)}  # of an ordinary image, and of a large one
MOSAIC_SIDE_RANGE = (800, 1700)


@dataclass(frozen=True)
class Original:
    """`tags` name its source and the steps that made it. They set the weakest attack, and the rows of the log."""

    pixels: Pixels
    tags: tuple[str, ...]


def sample_original(rng: np.random.Generator, corpus: Corpus, recipe: OriginalRecipe) -> Original:
    is_drawing = rng.random() < recipe.drawing
    source, pixels = ("drawings", corpus.sample_drawing(rng)) if is_drawing else corpus.sample_image(rng)
    if is_drawing and recipe.scanned_drawing and rng.random() < recipe.scanned_drawing:
        source, pixels = "scans", simulate_scan(rng, pixels)
    framing = choose_weighted(rng, recipe.framings)
    pixels = _apply_framing(rng, pixels, framing, recipe)
    if rng.random() < recipe.flip:
        pixels = np.asarray(cv2.flip(pixels, 1), np.uint8)
    pixels, tags = _change_colours(rng, pixels, recipe), [f"source {source}", framing]
    if (noise := choose_weighted(rng, recipe.noises)) != "none":
        pixels = NOISES[noise](rng, pixels, recipe)
        tags += [f"{noise} noise", "noisy"]
    if rng.random() < recipe.normal_map:
        pixels = _convert_to_normal_map(rng, pixels)
        tags += ["normal map", "noisy"]
    elif rng.random() < recipe.grey:
        pixels = edits.convert_to_grey(pixels)
        tags.append("grey")
    if (name := choose_weighted(rng, recipe.filters)) != "none":
        pixels = _apply_filter(rng, pixels, name)
        tags.append(name)
    if (palette := choose_weighted(rng, recipe.palettes)) != "none":
        pixels = _apply_palette(rng, pixels, palette, recipe)
        tags += [f"{palette} palette", "palette"]
    elif rng.random() < recipe.compressed:
        pixels = edits.compress_jpeg(pixels, int(rng.integers(40, 97)))
    return Original(pixels, tuple(tags))


def _apply_framing(rng: np.random.Generator, pixels: Pixels, framing: str, recipe: OriginalRecipe) -> Pixels:
    resize, (height, width) = edits.RESIZERS[choose_weighted(rng, recipe.resizers)], pixels.shape[:2]
    if framing == "input" and rng.random() < recipe.native_input and min(height, width) >= SIZE:
        return sample_region(rng, pixels, SIZE, SIZE, JPEG_ALIGNMENT)
    if framing in ("input", "thumbnail"):
        side = SIZE if framing == "input" else int(rng.choice(recipe.thumbnail_sides))
        limit = sample_log_uniform(rng, *SIDE_RANGES[False]) * 1.5
        region = sample_region(
            rng, pixels, *(max(round(min(e, limit) * rng.uniform(0.7, 1)), 1) for e in (height, width))
        )
        return resize(region, (side, side if framing == "input" else round(side * rng.choice([1, 1, 0.75]))))
    if framing == "mosaic":
        return _build_mosaic(rng, pixels)
    longest = sample_log_uniform(rng, *SIDE_RANGES[bool(rng.random() < recipe.large)])
    limits = rng.permutation([longest, longest * rng.uniform(0.6, 1)])
    scale = {"native": 1, "resized": sample_log_uniform(rng, 0.3, 0.95), "upscaled": sample_log_uniform(rng, 1.1, 3)}
    extents = (min(extent, round(limit / scale[framing])) for extent, limit in zip((height, width), limits))
    region = sample_region(rng, pixels, next(extents), next(extents), JPEG_ALIGNMENT)
    if framing == "native":
        return region
    return resize(
        region, (max(round(region.shape[1] * scale[framing]), 24), max(round(len(region) * scale[framing]), 24))
    )


def _build_mosaic(rng: np.random.Generator, pixels: Pixels) -> Pixels:
    """Mirror the image until it is large. Like a large micrograph, it is sharp, and its resized view is dense."""
    longest = sample_log_uniform(rng, *MOSAIC_SIDE_RANGE)
    height, width = (round(side) for side in rng.permutation([longest, longest * rng.uniform(0.6, 1)]))
    region = np.ascontiguousarray(pixels[:height, :width])
    mosaic = cv2.copyMakeBorder(region, 0, height - len(region), 0, width - region.shape[1], cv2.BORDER_REFLECT)
    return np.asarray(mosaic, np.uint8)


def _change_colours(rng: np.random.Generator, pixels: Pixels, recipe: OriginalRecipe) -> Pixels:
    if rng.random() < recipe.channel_permutation:
        pixels = cv2.transform(pixels, np.eye(3)[rng.permutation(3)])
    if rng.random() < recipe.colour_cast:  # as a stain or coloured light does, it moves detail into the chroma
        gains = rng.uniform(0.3, 1.1, 3)
        pixels = cv2.transform(pixels, np.column_stack([np.diag(gains), 255 * (1 - gains) * rng.random()]))
    if rng.random() < recipe.saturation:
        pixels = edits.scale_saturation(pixels, rng.uniform(0.5, 1.7))
    if rng.random() < recipe.brightness:
        pixels = edits.scale_brightness(pixels, rng.uniform(0.4, 1.6))
    return pixels


def _convert_to_normal_map(rng: np.random.Generator, pixels: Pixels) -> Pixels:
    """Read the green channel as a height field, and encode its unit normals as RGB."""
    heights = cv2.GaussianBlur(pixels[..., 1].astype(np.float32), (0, 0), rng.uniform(0.3, 1.5))
    size, scale = int(rng.choice([1, 3])), sample_log_uniform(rng, 0.002, 0.03)
    across, down = (cv2.Sobel(heights, -1, x, 1 - x, ksize=size, scale=scale * rng.choice([-1, 1])) for x in (1, 0))
    length = 127.5 / np.sqrt(across**2 + down**2 + 1)
    return edits.round_to_pixels(cv2.merge([across * length, down * length, length]) + 127.5)


def _apply_filter(rng: np.random.Generator, pixels: Pixels, name: str) -> Pixels:
    if name == "unsharp_mask":
        return edits.sharpen(pixels, rng.uniform(0.5, 2.5), int(rng.integers(30, 170)), int(rng.choice([0, 0, 3])))
    return edits.blur(pixels, rng.uniform(0.4, 2)) if name == "blur" else edits.sharpen_with_kernel(pixels)


def _apply_palette(rng: np.random.Generator, pixels: Pixels, palette: str, recipe: OriginalRecipe) -> Pixels:
    if palette in ("web", "bilevel"):
        return edits.dither_to_mode(pixels, "P" if palette == "web" else "1")
    method = Image.Quantize.MEDIANCUT if rng.random() < recipe.median_cut else Image.Quantize.FASTOCTREE
    # Choosing the palette from a reduced copy is many times faster.
    colours = Image.fromarray(pixels[::4, ::4]).quantize(round(sample_log_uniform(rng, 12, 256)), method)
    dither = Image.Dither.FLOYDSTEINBERG if palette == "dithered" else Image.Dither.NONE
    return np.asarray(Image.fromarray(pixels).quantize(palette=colours, dither=dither).convert("RGB"))
