"""Harmless image edits. Training learns to ignore them, and evaluation counts their false alarms."""

import io
from collections.abc import Callable
from functools import partial

import cv2
import numpy as np
from PIL import Image, ImageEnhance, ImageFilter

Pixels = np.ndarray
Size = tuple[int, int]  # width, height


def round_to_pixels(levels: np.ndarray) -> Pixels:
    return np.rint(levels).clip(0, 255).astype(np.uint8)


def add_levels(pixels: Pixels, change: np.ndarray) -> Pixels:
    """Add a float32 `change` of the same shape, with rounding and clipping."""
    return cv2.add(pixels, change, dtype=cv2.CV_8U)


def recompress(pixels: Pixels, format: str, **options: int) -> Pixels:
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, format, **options)
    return np.asarray(Image.open(buffer, formats=[format]).convert("RGB"))


def compress_jpeg(pixels: Pixels, quality: int) -> Pixels:
    return recompress(pixels, "JPEG", quality=quality)


def _resize_with_pillow(resample: Image.Resampling, pixels: Pixels, size: Size) -> Pixels:
    return np.asarray(Image.fromarray(pixels).resize(size, resample))


def _resize_with_opencv(interpolation: int, pixels: Pixels, size: Size) -> Pixels:
    return cv2.resize(pixels, size, interpolation=interpolation)


RESIZERS: dict[str, Callable[[Pixels, Size], Pixels]] = {
    "Pillow bicubic": partial(_resize_with_pillow, Image.Resampling.BICUBIC),
    "Pillow bilinear": partial(_resize_with_pillow, Image.Resampling.BILINEAR),
    "Pillow Lanczos": partial(_resize_with_pillow, Image.Resampling.LANCZOS),
    "Pillow nearest": partial(_resize_with_pillow, Image.Resampling.NEAREST),
    "OpenCV linear": partial(_resize_with_opencv, cv2.INTER_LINEAR),
    "OpenCV cubic": partial(_resize_with_opencv, cv2.INTER_CUBIC),
    "OpenCV area": partial(_resize_with_opencv, cv2.INTER_AREA),
    "OpenCV Lanczos": partial(_resize_with_opencv, cv2.INTER_LANCZOS4),
}


def rescale(pixels: Pixels, factor: float, resizer: str = "Pillow bilinear") -> Pixels:
    height, width = (max(round(side * factor), 1) for side in pixels.shape[:2])
    return RESIZERS[resizer](pixels, (width, height))


def make_thumbnail(pixels: Pixels, longest_side: int) -> Pixels:
    return rescale(pixels, min(longest_side / max(pixels.shape[:2]), 1), "Pillow bicubic")


def blur(pixels: Pixels, radius: float) -> Pixels:
    return np.asarray(Image.fromarray(pixels).filter(ImageFilter.GaussianBlur(radius)))


def sharpen(pixels: Pixels, radius: float = 1.0, percent: int = 100, threshold: int = 0) -> Pixels:
    return np.asarray(Image.fromarray(pixels).filter(ImageFilter.UnsharpMask(radius, percent, threshold)))


def sharpen_with_kernel(pixels: Pixels) -> Pixels:
    return np.asarray(Image.fromarray(pixels).filter(ImageFilter.SHARPEN))


def scale_brightness(pixels: Pixels, factor: float) -> Pixels:
    return np.asarray(ImageEnhance.Brightness(Image.fromarray(pixels)).enhance(factor))


def scale_saturation(pixels: Pixels, factor: float) -> Pixels:
    return np.asarray(ImageEnhance.Color(Image.fromarray(pixels)).enhance(factor))


def convert_to_grey(pixels: Pixels) -> Pixels:
    return np.asarray(Image.fromarray(pixels).convert("L").convert("RGB"))


def dither_to_mode(pixels: Pixels, mode: str = "P") -> Pixels:
    """Pillow's Floyd-Steinberg conversion: mode "P" is the 216-colour web palette, and "1" is black and white."""
    return np.asarray(Image.fromarray(pixels).convert(mode).convert("RGB"))


def quantize_colours(pixels: Pixels, colour_count: int, dither: bool, method: int = Image.Quantize.MEDIANCUT) -> Pixels:
    image = Image.fromarray(pixels)
    indexed = image.quantize(colour_count, method)
    return np.asarray((image.quantize(palette=indexed) if dither else indexed).convert("RGB"))


def add_white_noise(pixels: Pixels, sigma: float, rng: np.random.Generator | None = None) -> Pixels:
    """Independent Gaussian noise in each channel. Without `rng`, the pixels seed it."""
    rng = rng or np.random.default_rng(int(pixels.sum()))
    return round_to_pixels(pixels + sigma * rng.standard_normal(pixels.shape, np.float32))


EDITS: dict[str, Callable[[Pixels], Pixels]] = {
    **{f"JPEG {quality}": partial(compress_jpeg, quality=quality) for quality in (50, 75, 85, 95)},
    "WebP 80": partial(recompress, format="WEBP", quality=80),
    **{f"Resized ×0.6, {name}": partial(rescale, factor=0.6, resizer=name) for name in RESIZERS},
    "Resized ×1.5": partial(rescale, factor=1.5),
    **{f"Thumbnail, {side} pixels": partial(make_thumbnail, longest_side=side) for side in (32, 64, 128)},
    "Blurred": partial(blur, radius=1.0),
    "Grey": convert_to_grey,
    "Sharpened": sharpen,
    "Brightened ×1.3": partial(scale_brightness, factor=1.3),
    "Web palette, dithered": dither_to_mode,
    "256 colours": partial(quantize_colours, colour_count=256, dither=False),
    "64 colours, dithered": partial(quantize_colours, colour_count=64, dither=True),
    "White noise, σ = 1": partial(add_white_noise, sigma=1.0),
    "White noise, σ = 3": partial(add_white_noise, sigma=3.0),
}
