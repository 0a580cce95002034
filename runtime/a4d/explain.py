"""Draws why an image got its verdict: where the perturbation is, each head's value, and each prompt's share."""

import io
import textwrap
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from a4d.detector import Detector
from a4d.heat_map import colourize_excess, compute_excess_map, list_map_outputs
from a4d.image.decode import Source
from a4d.image.limits import Admission
from a4d.image.resize import SIZE
from a4d.image.views import read_views
from a4d.pipeline.scorer import VERDICT_OUTPUTS, LoadedImage
from a4d.result import Result
from a4d.storage import derive_file_name, write_atomically

PANEL_SIZE, MARGIN, LINE_HEIGHT = 2 * SIZE, 16, 20
RED, BLUE, TEXT_COLOUR = (200, 40, 40), (70, 110, 170), (30, 30, 30)
COLOUR_BAR_TICKS = (-4, 0, 4, 16)  # relative to the threshold
RANK_QUANTILES = (0.6, 0.8, 0.93)  # of the regions, from which each further tick's colour applies


def explain(detector: Detector, image: Source) -> Image.Image:
    """Draw the figure that `a4d score --explain` writes.

    Args:
        detector: An open detector.
        image: What `Detector.score` takes.

    Returns:
        An RGB figure: the image, a heat map over all of it, each head's value and each prompt's share.

    Raises:
        ImageError: The image is unreadable, or exceeds a limit.
    """
    metadata, loaded = detector.metadata, detector.load_image(image)
    outputs = _infer_outputs(detector, loaded)
    result = (loaded.result or Result(tuple(outputs[name].item() for name in VERDICT_OUTPUTS))).raise_on_error()
    preview = _make_preview(detector, image, loaded)
    height = preview.height

    top, right = 2 * MARGIN + LINE_HEIGHT, PANEL_SIZE + 2 * MARGIN
    bars_top = top + height + 3 * LINE_HEIGHT + MARGIN
    row_count = 1 + max(len(metadata.heads), len(metadata.prompts))
    figure = Image.new("RGB", (2 * PANEL_SIZE + 3 * MARGIN, bars_top + row_count * LINE_HEIGHT + MARGIN), "white")
    draw = ImageDraw.Draw(figure)
    draw.font = ImageFont.load_default(14)
    highest_head = metadata.heads[int(outputs["heads"].argmax())]
    verdict = f"ADVERSARIAL, by the {highest_head} head" if result.adversarial else "Clean"
    heading = f"{verdict}. Score {result.score:.2f}, p-value {result.p_value:.4f}"
    draw.text((MARGIN, MARGIN), heading, RED if result.adversarial else TEXT_COLOUR)
    figure.paste(preview, (MARGIN, top))
    if metadata.has_residual:
        figure.paste(_overlay_map(preview, compute_excess_map(metadata, loaded.view, outputs)), (right, top))
        _draw_colour_bar(figure, draw, (right, top + height + MARGIN), metadata.threshold)
    else:
        draw.text((right, top), "The paper method has no heat map: it scores the image as a whole.", TEXT_COLOUR)
    _draw_bars(draw, (MARGIN, bars_top), "Heads: the score is the highest", metadata.heads, outputs["heads"])
    if metadata.has_clip:
        title = "Each prompt's share of the paper's score"
        _draw_bars(draw, (right, bars_top), title, metadata.prompts, outputs["prompt_shares"])
    return figure


def draw_ranked_heat_map(detector: Detector, image: Source) -> Image.Image:
    """Shade the regions of a flagged image by their rank, which does not reveal how far they exceed the threshold."""
    loaded = detector.load_image(image)
    outputs, preview = _infer_outputs(detector, loaded), _make_preview(detector, image, loaded)
    if not (
        detector.metadata.has_residual and (loaded.result.adversarial if loaded.result else outputs["adversarial"])
    ):
        return preview
    excess = compute_excess_map(detector.metadata, loaded.view, outputs)
    ranks = np.searchsorted(np.quantile(excess, RANK_QUANTILES), excess, "right")
    return _overlay_map(preview, np.array(COLOUR_BAR_TICKS, np.float32)[ranks])


def _infer_outputs(detector: Detector, loaded: LoadedImage) -> dict[str, np.ndarray]:
    metadata = detector.metadata
    names = [*VERDICT_OUTPUTS, "heads", *["prompt_shares"] * metadata.has_clip, *list_map_outputs(metadata)]
    return {name: values[0] for name, values in zip(names, detector.infer_views([loaded.view], names))}


def _make_preview(detector: Detector, image: Source, loaded: LoadedImage) -> Image.Image:
    pixels = loaded.view.resized
    if detector.metadata.resize != "squash":  # the scored view omits the frame's edges
        preprocessing = replace(detector.metadata.preprocessing, resize="squash")
        with closing(read_views(image, preprocessing, Admission(detector.limits))) as views:
            pixels = next(islice(views, loaded.view_index, None)).resized
    width, height = (max(round(PANEL_SIZE * side / max(loaded.view.frame_size)), 1) for side in loaded.view.frame_size)
    return Image.fromarray(pixels).resize((width, height), Image.Resampling.BICUBIC)


def _overlay_map(preview: Image.Image, excess: np.ndarray) -> Image.Image:
    overlay = colourize_excess(np.asarray(Image.fromarray(excess).resize(preview.size, Image.Resampling.BILINEAR)))
    return Image.alpha_composite(preview.convert("L").convert("RGBA"), overlay)


def write_explanation(detector: Detector, image: Source, name: str, output_directory: Path) -> None:
    """Save the figure for `image` under a file name derived from `name`."""
    explain(detector, image).save(buffer := io.BytesIO(), "PNG", compress_level=1)
    write_atomically(output_directory / derive_file_name(name, ".png"), buffer.getbuffer())


def _draw_colour_bar(figure: Image.Image, draw: ImageDraw.ImageDraw, corner: tuple[int, int], threshold: float) -> None:
    left, top = corner
    excess = np.linspace(COLOUR_BAR_TICKS[0] - 1, COLOUR_BAR_TICKS[-1] + 1, PANEL_SIZE)
    bar = colourize_excess(np.tile(excess, (12, 1)))
    figure.paste(Image.alpha_composite(Image.new("RGBA", bar.size, "grey"), bar), corner)
    for tick in COLOUR_BAR_TICKS:
        x = left + int(np.searchsorted(excess, tick))
        draw.line((x, top if tick == 0 else top + 12, x, top + 16), TEXT_COLOUR, 2)
        label = f"threshold {threshold:.1f}" if tick == 0 else f"{threshold + tick:.1f}"
        draw.text((x, top + 18), label, TEXT_COLOUR, anchor="ma")


def _draw_bars(
    draw: ImageDraw.ImageDraw, corner: tuple[int, int], title: str, labels: Sequence[str], values: np.ndarray
) -> None:
    left, top = corner
    draw.text(corner, title, TEXT_COLOUR)
    origin, scale = left + PANEL_SIZE - 100, 50 / max(float(np.abs(values).max()), 1.0)
    for row, (label, value) in enumerate(zip(labels, values.tolist()), 1):
        y = top + row * LINE_HEIGHT
        draw.text((left, y), textwrap.shorten(label, 44, placeholder="..."), TEXT_COLOUR)
        start, end = sorted((origin, origin + value * scale))
        draw.rectangle((start, y + 3, end, y + LINE_HEIGHT - 5), RED if value > 0 else BLUE)
        draw.text((left + PANEL_SIZE, y), f"{value:+.1f}", TEXT_COLOUR, anchor="ra")
