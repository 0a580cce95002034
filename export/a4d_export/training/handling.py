"""What happens to an image after its author saves it: compression, rescaling, cropping, borders and pasting."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import cv2
import numpy as np

from a4d_export.training import edits
from a4d_export.training.corpus import Corpus
from a4d_export.training.edits import Pixels
from a4d_export.training.recipe import HandlingRecipe
from a4d_export.training.sampling import choose_weighted, sample_log_uniform, sample_region, sample_window

MAX_SIDE = 1300
FULL_HD = (1080, 1920)
STRONG_COMPRESSION_QUALITY, STRONG_REDUCTION = 72, 0.8


@dataclass(frozen=True)
class Step:
    """One step with its random choices made, so that it treats both images of a pair alike."""

    apply: Callable[[Pixels], Pixels]
    tags: tuple[str, ...]


def sample_chain(
    rng: np.random.Generator, shape: tuple[int, ...], corpus: Corpus, recipe: HandlingRecipe
) -> list[Step]:
    """Return the steps for an image of `shape`."""
    steps: list[Step] = []
    if rng.random() < recipe.untouched:
        return steps
    height, width = shape[:2]
    if rng.random() < recipe.first_compression:
        steps.append(sample_compression(rng, recipe))
    scale = rng.choice([2, 2, 2, 3]) if rng.random() < recipe.integer_scale else sample_log_uniform(rng, *recipe.scales)
    if rng.random() < recipe.rescale and max(height, width) * scale <= MAX_SIDE:
        height, width = max(round(height * scale), 1), max(round(width * scale), 1)
        resize = edits.RESIZERS[str(rng.choice(list(edits.RESIZERS)))]
        tags = ("rescaled", "reduced") if scale < STRONG_REDUCTION else ("rescaled",)
        steps.append(Step(partial(resize, size=(width, height)), tags))  # type: ignore[call-arg]
    if rng.random() < recipe.crop and min(height, width) > 24:
        height, width, before = height - int(rng.integers(1, 9)), width - int(rng.integers(1, 9)), (height, width)
        window = sample_window(rng, before, height, width)
        steps.append(Step(lambda pixels: np.ascontiguousarray(pixels[window]), ("cropped",)))
    framing = choose_weighted(rng, recipe.framings)
    if framing in ("border", "letterbox"):
        steps.append(_sample_border(rng, height, width, framing))
    elif framing != "none" and min(height, width) >= recipe.min_pasted_side:
        steps.append(_sample_paste(rng, height, width, framing, corpus, recipe))
    is_pasted = any("pasted" in step.tags for step in steps)
    if rng.random() < (recipe.pasted_compression if is_pasted else recipe.second_compression):
        steps.append(sample_compression(rng, recipe))
    return steps


def sample_compression(rng: np.random.Generator, recipe: HandlingRecipe) -> Step:
    quality = int(rng.integers(45, 75) if rng.random() < recipe.low_quality else rng.integers(75, 97))
    tags = ("compressed", "strongly_compressed") if quality < STRONG_COMPRESSION_QUALITY else ("compressed",)
    if rng.random() < recipe.webp:
        return Step(partial(edits.recompress, format="WEBP", quality=quality, method=0), (*tags, "webp"))
    subsampling = 0 if rng.random() < recipe.full_chroma else 2
    return Step(partial(edits.recompress, format="JPEG", quality=quality, subsampling=subsampling), tags)


def _sample_fill(rng: np.random.Generator) -> list[int]:
    fills = [[255] * 3, [255] * 3, [0] * 3, [int(rng.integers(256))] * 3, rng.integers(256, size=3).tolist()]
    return fills[rng.integers(len(fills))]


def _sample_border(rng: np.random.Generator, height: int, width: int, framing: str) -> Step:
    rows = columns = round(sample_log_uniform(rng, 2, max(min(height, width) / 4, 3)))
    if framing == "letterbox":
        rows, columns = (rng.permutation([0, rng.uniform(0.08, 0.4)]) * (height, width)).astype(int).tolist()
    fill = _sample_fill(rng)
    return Step(
        lambda pixels: cv2.copyMakeBorder(pixels, rows, rows, columns, columns, cv2.BORDER_CONSTANT, value=fill),
        (framing,),
    )


def _sample_paste(
    rng: np.random.Generator, height: int, width: int, framing: str, corpus: Corpus, recipe: HandlingRecipe
) -> Step:
    canvas_width = round(sample_log_uniform(rng, 500, 1400))
    extents = (round(canvas_width * rng.uniform(0.55, 0.8)), canvas_width)
    extents = FULL_HD if rng.random() < recipe.full_hd_canvas else extents
    rows, columns = max(extents[0], height + 40), max(extents[1], width + 40)
    if framing == "photo":
        photo = corpus.sample_image(rng)[1]
        canvas = sample_region(rng, photo, min(rows, len(photo)), min(columns, photo.shape[1]))
        canvas = cv2.resize(canvas, (columns, rows), interpolation=cv2.INTER_LINEAR)
    else:
        canvas = np.tile(np.array(_sample_fill(rng) * columns, np.uint8), rows).reshape(rows, columns, 3)
        for _ in range(rng.integers(4)):
            panel = corpus.sample_drawing(rng)[: rng.integers(20, rows), :columns]
            canvas[sample_window(rng, canvas.shape, *panel.shape[:2])] = panel
    window = sample_window(rng, canvas.shape, height, width)

    def paste_image(pixels: Pixels) -> Pixels:
        (pasted := canvas.copy())[window] = pixels
        return pasted

    return Step(paste_image, ("pasted", framing))
