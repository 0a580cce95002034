"""Draws why an image got its verdict: the head that decided, and the evidence that it used."""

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
from a4d.heat_map import colourize_excess, compute_excess_map
from a4d.image.decode import Source
from a4d.image.limits import Admission
from a4d.image.resize import SIZE
from a4d.image.views import read_views
from a4d.model.metadata import Metadata
from a4d.pipeline.scorer import VERDICT_OUTPUTS, LoadedImage
from a4d.result import Result
from a4d.storage import derive_file_name, write_atomically

PANEL_SIZE, MARGIN, LINE_HEIGHT = 2 * SIZE, 16, 20
RED, BLUE, TEXT_COLOUR = (200, 40, 40), (70, 110, 170), (30, 30, 30)
COLOUR_BAR_TICKS = (0, 4, 16)  # relative to the threshold
FLAGGED_REGION_COLOUR = (200, 20, 20, 150)


def explain(detector: Detector, image: Source) -> Image.Image:
    """Draw the figure that `a4d score --explain` writes.

    Args:
        detector: An open detector.
        image: What `Detector.score` takes.

    Returns:
        An RGB figure: the image, the highest head's evidence beside it, and every head's distance from the threshold.

    Raises:
        ImageError: The image is unreadable, or exceeds a limit.
    """
    metadata, loaded = detector.metadata, detector.load_image(image)
    outputs = _infer_outputs(detector, loaded)
    result = (loaded.result or Result(tuple(outputs[name].item() for name in VERDICT_OUTPUTS))).raise_on_error()
    preview = _make_preview(detector, image, loaded)
    order = np.argsort(-outputs["heads"])
    head = metadata.heads[order[0]]
    row_count = 1 + len(metadata.prompts) * (head == "paper")
    top, right = 2 * MARGIN + LINE_HEIGHT, PANEL_SIZE + 2 * MARGIN
    bars_top = top + max(preview.height, row_count * LINE_HEIGHT, 4 * LINE_HEIGHT) + MARGIN
    height = bars_top + (2 + len(order)) * LINE_HEIGHT + MARGIN
    figure = Image.new("RGB", (2 * PANEL_SIZE + 3 * MARGIN, height), "white")
    draw = ImageDraw.Draw(figure)
    draw.font = ImageFont.load_default(14)
    verdict = f"ADVERSARIAL, by the {head} head" if result.adversarial else "Clean"
    heading = f"{verdict}. Score {result.score:.2f}, p-value {result.p_value:.4f}"
    draw.text((MARGIN, MARGIN), heading, RED if result.adversarial else TEXT_COLOUR)
    figure.paste(preview, (MARGIN, top))
    if head == "paper":
        title = "Each prompt's share of the paper head"
        _draw_bars(draw, (right, top), title, metadata.prompts, outputs["prompt_shares"], result.adversarial)
    elif head == "consistency":
        draw.text((right, top), _describe_consistency(metadata, outputs["consistency"].item()), TEXT_COLOUR)
    else:
        excess = _enlarge_map(compute_excess_map(metadata, loaded.view, outputs), preview)
        figure.paste(_overlay_preview(preview, colourize_excess(excess)), (right, top))
        _draw_colour_bar(figure, draw, (right, bars_top))
    labels, excesses = [metadata.heads[index] for index in order], outputs["heads"][order] - metadata.threshold
    _draw_bars(draw, (MARGIN, bars_top), "Each head minus the threshold", labels, excesses, result.adversarial)
    return figure


def compute_heat_map(detector: Detector, image: Source) -> np.ndarray | None:
    """Return a square map over the whole frame, positive in the flagged regions. The `paper` method has none."""
    if not detector.metadata.has_residual:
        return None
    loaded = detector.load_image(image)
    return compute_excess_map(detector.metadata, loaded.view, _infer_outputs(detector, loaded))


def draw_ranked_heat_map(detector: Detector, image: Source) -> Image.Image:
    """Shade the flagged regions in one colour, which does not reveal how far they exceed the threshold."""
    loaded = detector.load_image(image)
    outputs, preview = _infer_outputs(detector, loaded), _make_preview(detector, image, loaded)
    is_flagged = loaded.result.adversarial if loaded.result else outputs["adversarial"]
    if not (is_flagged and detector.metadata.has_residual):
        return preview
    excess = _enlarge_map(compute_excess_map(detector.metadata, loaded.view, outputs), preview)
    return _overlay_preview(
        preview, Image.fromarray((excess[..., None] > 0) * np.array(FLAGGED_REGION_COLOUR, np.uint8))
    )


def _infer_outputs(detector: Detector, loaded: LoadedImage) -> dict[str, np.ndarray]:
    metadata = detector.metadata
    names = [*VERDICT_OUTPUTS, "heads", *["prompt_shares"] * metadata.has_clip]
    names += ["residual_map"] * metadata.has_residual + ["consistency"] * ("consistency" in metadata.heads)
    return {name: values[0] for name, values in zip(names, detector.infer_views([loaded.view], names))}


def _describe_consistency(metadata: Metadata, consistency: float) -> str:
    offset, scale = (metadata.head_parameters[key][1] for key in ("offsets", "scales"))
    return (
        f"Reducing the image moves CLIP's embedding by {consistency:.3f} (1 - cosine).\n"
        f"The threshold is at {offset + scale * metadata.threshold:.3f}.\n"
        "This head scores the image as a whole, so it has no heat map."
    )


def _make_preview(detector: Detector, image: Source, loaded: LoadedImage) -> Image.Image:
    pixels = loaded.view.resized
    if detector.metadata.resize != "squash":  # the scored view omits the frame's edges
        preprocessing = replace(detector.metadata.preprocessing, resize="squash")
        with closing(read_views(image, preprocessing, Admission(detector.limits))) as views:
            pixels = next(islice(views, loaded.view_index, None)).resized
    width, height = (max(round(PANEL_SIZE * side / max(loaded.view.frame_size)), 1) for side in loaded.view.frame_size)
    return Image.fromarray(pixels).resize((width, height), Image.Resampling.BICUBIC)


def _enlarge_map(excess: np.ndarray, preview: Image.Image) -> np.ndarray:
    return np.asarray(Image.fromarray(excess).resize(preview.size, Image.Resampling.BILINEAR))


def _overlay_preview(preview: Image.Image, overlay: Image.Image) -> Image.Image:
    return Image.alpha_composite(preview.convert("L").convert("RGBA"), overlay)


def write_explanation(detector: Detector, image: Source, name: str, output_directory: Path) -> Path:
    """Save the figure for `image` under a file name derived from `name`, and return its path."""
    explain(detector, image).save(buffer := io.BytesIO(), "PNG", compress_level=1)
    write_atomically(path := output_directory / derive_file_name(name, ".png"), buffer.getbuffer())
    return path


def _draw_colour_bar(figure: Image.Image, draw: ImageDraw.ImageDraw, corner: tuple[int, int]) -> None:
    left, top = corner
    excess = np.linspace(COLOUR_BAR_TICKS[0] - 4, COLOUR_BAR_TICKS[-1] + 1, PANEL_SIZE)
    bar = colourize_excess(np.tile(excess, (12, 1)))
    figure.paste(Image.alpha_composite(Image.new("RGBA", bar.size, "grey"), bar), corner)
    for tick in COLOUR_BAR_TICKS:
        x = left + int(np.searchsorted(excess, tick))
        draw.line((x, top if tick == 0 else top + 12, x, top + 16), TEXT_COLOUR, 2)
        label = f"+{tick}" if tick else "flagged"
        draw.text((x, top + 18), label, TEXT_COLOUR, anchor="ma")


def _draw_bars(
    draw: ImageDraw.ImageDraw,
    corner: tuple[int, int],
    title: str,
    labels: Sequence[str],
    values: np.ndarray,
    is_flagged: bool,
) -> None:
    left, top = corner
    draw.text(corner, title, TEXT_COLOUR)
    origin, scale = left + PANEL_SIZE - 100, 50 / max(float(np.abs(values).max()), 1.0)
    for row, (label, value) in enumerate(zip(labels, values.tolist()), 1):
        y = top + row * LINE_HEIGHT
        draw.text((left, y), textwrap.shorten(label, 44, placeholder="..."), TEXT_COLOUR)
        start, end = sorted((origin, origin + value * scale))
        draw.rectangle((start, y + 3, end, y + LINE_HEIGHT - 5), RED if is_flagged and value > 0 else BLUE)
        draw.text((left + PANEL_SIZE, y), f"{value:+.1f}", TEXT_COLOUR, anchor="ra")
