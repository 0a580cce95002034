"""Maps the residual network's logits back onto the frame, for `a4d.explain`."""

from collections.abc import Mapping

import numpy as np
from PIL import Image

from a4d.image.crops import CROP_SIZE, CROPS_PER_STRIP, count_tiles
from a4d.image.resize import SIZE
from a4d.image.views import View
from a4d.model.metadata import CLIP_HEADS, Metadata

MAP_SIZE = 112
# A faint perturbation flags a view although no single tile reaches the threshold. The map then shows the tiles that
# are within this many logits of the highest.
MIN_SHOWN_RANGE = 2.0
# RGBA at each distance from the threshold: transparent below it, yellow at it, and red far above it.
COLOUR_STOPS = {-0.01: (255, 220, 60, 0), 0: (255, 220, 60, 120), 4: (245, 120, 30, 180), 16: (200, 20, 20, 210)}


def compute_excess_map(metadata: Metadata, view: View, outputs: Mapping[str, np.ndarray]) -> np.ndarray:
    """Return a square float32 map over the whole frame, which is positive where the residual network raised an alarm.

    `outputs` holds the view's `heads` and `residual_map`.
    """
    heads, logits = outputs["heads"][[name not in CLIP_HEADS for name in metadata.heads]], outputs["residual_map"]
    if metadata.has_crops:
        # Format 2 has two logits for each 8×8 cell of a tile, and format 3 one for each head.
        tiles = logits.mean((2, 3)).max(1) if metadata.format_version == 2 else logits[:, heads.argmax()]
        resized, crops = tiles[: count_tiles(SIZE)].reshape(-1, CROPS_PER_STRIP), tiles[count_tiles(SIZE) :]
        scores = _project_resized_view(resized, view, metadata.resize)
        scores = np.maximum(scores, crops[_find_nearest_crops(view)]) if view.crop_origins else scores
    else:
        scores = _project_resized_view(logits.max(0), view, metadata.resize)
    if (excess := heads.max() - metadata.threshold) <= 0:
        return (scores - scores.max() + excess).astype(np.float32)
    return (scores - min(metadata.threshold, scores.max() - MIN_SHOWN_RANGE)).astype(np.float32)


def colourize_excess(excess: np.ndarray) -> Image.Image:
    """Return the RGBA overlay for a map of scores minus the threshold."""
    channels = [np.interp(excess, list(COLOUR_STOPS), values) for values in zip(*COLOUR_STOPS.values())]
    return Image.fromarray(np.dstack(channels).astype(np.uint8))


def _project_resized_view(scores: np.ndarray, view: View, resize_mode: str) -> np.ndarray:
    """In `crop` mode the view covers only the frame's central square; the rest gets the lowest score."""
    extents = [side if resize_mode == "squash" else min(view.frame_size) for side in view.frame_size]
    width, height = (max(round(MAP_SIZE * extent / side), 1) for extent, side in zip(extents, view.frame_size))
    covered = Image.fromarray(scores.astype(np.float32)).resize((width, height), Image.Resampling.BILINEAR)
    projected = Image.new("F", (MAP_SIZE, MAP_SIZE), float(scores.min()))
    projected.paste(covered, ((MAP_SIZE - width) // 2, (MAP_SIZE - height) // 2))
    return np.asarray(projected)


def _find_nearest_crops(view: View) -> np.ndarray:
    """Return the index of the nearest crop for each map pixel."""
    positions = (np.arange(MAP_SIZE, dtype=np.float32)[:, None] + 0.5) / MAP_SIZE
    centres = np.array(view.crop_origins, np.float32).T + CROP_SIZE / 2
    across, down = (np.square(positions * side - axis) for side, axis in zip(view.frame_size, centres))
    return (down[:, None] + across).argmin(2)
