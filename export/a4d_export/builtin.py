"""Reads the built-in calibration: the encoders' features for a set of public clean images. No image ships.

The residual network's features are in its weights file. A CLIP model's file holds `range.*` for the INT8 scales and,
for the prefixes `float` and `int8`, `<prefix>.embedding` and optionally `<prefix>.consistency`.
"""

from pathlib import Path

import numpy as np

from a4d_calibrate.assemble import Calibration
from a4d_calibrate.head import Features
from a4d_export.graph.quantization import Ranges
from a4d_export.weights_file import DATA_DIRECTORY, read_weights_file

RANGE_PREFIX = "range."


def get_clip_data_path(clip: str) -> Path:
    return DATA_DIRECTORY / f"{clip}.npz"


def load_builtin_ranges(*paths: Path) -> Ranges:
    items = (item for path in paths for item in read_weights_file(path, ()).items())
    return {key.removeprefix(RANGE_PREFIX): values for key, values in items if key.startswith(RANGE_PREFIX)}


def load_builtin_calibration(
    clip: str, prompt_matrix: np.ndarray | None, weights_file: Path | None, int8: bool
) -> Calibration:
    """Whole embeddings are stored, so that they serve any prompts. Without a `weights_file` it is for `paper`."""
    features: Features = {}
    if prompt_matrix is not None:
        prefix = "int8" if int8 else "float"
        with np.load(get_clip_data_path(clip)) as stored:
            features["similarities"] = stored[f"{prefix}.embedding"].astype(np.float32) @ prompt_matrix.T
            if weights_file and f"{prefix}.consistency" in stored:
                features["consistency"] = stored[f"{prefix}.consistency"].astype(np.float32)
    if weights_file:
        features["residuals"] = read_weights_file(weights_file, ["clean_logits"])["clean_logits"]
    return Calibration(features, "cpu", "built-in")
