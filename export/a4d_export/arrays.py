"""Writes `.npz` files atomically."""

import io
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from a4d.storage import write_atomically


def save_arrays(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    buffer = io.BytesIO()
    np.savez_compressed(buffer, allow_pickle=False, **arrays)
    write_atomically(path, buffer.getbuffer())
