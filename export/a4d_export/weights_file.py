"""A weights file: one trained residual network with all that a detector needs of it. Reading it needs no torch.

It is an .npz of the network's state_dict, `recipe` (the training configuration as JSON), `graph` (the exported ONNX
model), `clean_logits` (each head on the built-in calibration's images) and `range.*` (for the INT8 scales).
"""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from zipfile import BadZipFile

import numpy as np
import onnx

from a4d.errors import A4dError, format_error

DATA_DIRECTORY = Path(__file__).with_name("builtin_data")
WEIGHTS_FILE = DATA_DIRECTORY / "residual-network.npz"


def read_weights_file(path: Path, required_keys: Sequence[str]) -> dict[str, np.ndarray]:
    try:
        with np.load(path) as stored:
            arrays = dict(stored)
    except (OSError, ValueError, TypeError, EOFError, BadZipFile) as error:
        raise A4dError(f"{path}: not a residual weights file: {format_error(error)}") from error
    if missing := [key for key in required_keys if key not in arrays]:
        raise A4dError(f"{path}: not a residual weights file of format 3: it has no {missing[0]!r}; train a new one")
    return arrays


def load_residual_graph(path: Path = WEIGHTS_FILE) -> onnx.ModelProto:
    return onnx.load_model_from_string(read_weights_file(path, ["graph"])["graph"].tobytes())


def compute_graph_digest(graph: onnx.ModelProto) -> str:
    return hashlib.sha256(graph.SerializeToString()).hexdigest()[:12]
