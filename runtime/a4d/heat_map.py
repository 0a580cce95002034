"""Maps the residual network's logits back onto the frame, for `a4d.explain`."""

from collections.abc import Mapping

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image

from a4d.image.crops import CROP_SIZE, CROPS_PER_STRIP, count_tiles
from a4d.image.resize import SIZE
from a4d.image.views import View
from a4d.model.metadata import Metadata

MAP_SIZE = 112
SMOOTHING_CELLS = 5  # single cells are noisy; the network is trained on their means
# RGBA at each distance from the threshold: transparent below it, yellow at it, and red far above it.
COLOUR_STOPS = {-2: (255, 220, 60, 0), 0: (255, 220, 60, 120), 4: (245, 120, 30, 180), 16: (200, 20, 20, 210)}


def list_map_outputs(metadata: Metadata) -> list[str]:
    """Return the graph outputs that `compute_excess_map` reads, besides `heads`."""
    return ["residual_map"] * metadata.has_residual + ["head_offsets"] * metadata.has_crops


def compute_excess_map(metadata: Metadata, view: View, outputs: Mapping[str, np.ndarray]) -> np.ndarray:
    """Return a square float32 map over the whole frame: each region's score minus the threshold."""
    residual_heads = slice(int(metadata.has_clip), None)
    heads, maps = outputs["heads"][residual_heads], outputs["residual_map"]
    scales = metadata.head_parameters["unit"][residual_heads]
    if metadata.has_crops:
        offsets = outputs["head_offsets"][residual_heads]
        tiles = maps[: count_tiles(SIZE)].reshape(CROPS_PER_STRIP, CROPS_PER_STRIP, *maps.shape[1:])
        cells = np.concatenate(np.concatenate(tiles, axis=2), axis=2)
    else:  # format 1: 25×25 overlapping cells, whose centres lie inside a border of 1.5 cells
        offsets = np.array(metadata.head_parameters["centre"])[residual_heads]
        cells = np.pad(maps, [(0, 0), (1, 2), (1, 2)], "edge")
    head = int(heads[:2].argmax())
    scores = _project_resized_view((_smooth_cells(cells[head]) - offsets[head]) / scales[head], view, metadata.resize)
    if view.crop_origins:
        crop_logits = maps[count_tiles(SIZE) :][: len(view.crop_origins)].mean((2, 3))
        head = int(heads[2:].argmax())
        crop_scores = (crop_logits[:, head] - offsets[2 + head]) / scales[2 + head]
        scores = np.maximum(scores, crop_scores[_find_nearest_crops(view)])
    return (scores - metadata.threshold).astype(np.float32)


def colourize_excess(excess: np.ndarray) -> Image.Image:
    """Return the RGBA overlay for a map of scores minus the threshold."""
    channels = [np.interp(excess, list(COLOUR_STOPS), values) for values in zip(*COLOUR_STOPS.values())]
    return Image.fromarray(np.dstack(channels).astype(np.uint8))


def _smooth_cells(cells: np.ndarray) -> np.ndarray:
    padded = np.pad(cells, SMOOTHING_CELLS // 2, "symmetric")
    return sliding_window_view(padded, (SMOOTHING_CELLS, SMOOTHING_CELLS)).mean((2, 3))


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
