"""Results of slow steps, stored on disk under a hash of their inputs and of the code that computes them."""

import hashlib
import inspect
import io
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from a4d.storage import get_cache_directory, write_atomically

Arrays = dict[str, np.ndarray]
CHUNK_SIZE = 8


def compute_digest(*parts: object) -> str:
    hashed = hashlib.sha256()
    for part in parts:
        if isinstance(part, np.ndarray):
            hashed.update(np.ascontiguousarray(part).data)
            part = (part.shape, part.dtype.str)
        hashed.update(repr(part).encode())
    return hashed.hexdigest()[:32]


def compute_code_digest(function: Callable[..., Any]) -> str:
    """Hash the name of `function` and its whole source file, so that an edit to a helper also changes the result."""
    while isinstance(function, partial):
        function = function.func
    return compute_digest(function.__qualname__, Path(inspect.getfile(inspect.unwrap(function))).read_bytes())


def compute_cached(compute: Callable[[], Arrays], *key: object) -> Arrays:
    """Return the stored result for `key` and the code of `compute`, or compute and store it."""
    path = get_cache_directory("eval") / f"{compute_digest(compute_code_digest(compute), *key)}.npz"
    if not path.exists():
        buffer = io.BytesIO()
        np.savez(buffer, allow_pickle=False, **compute())
        write_atomically(path, buffer.getbuffer())
    with np.load(path) as stored:
        return dict(stored)


def compute_cached_in_chunks(compute: Callable[[np.ndarray], Arrays], pixels: np.ndarray, *key: object) -> Arrays:
    """Apply `compute` to CHUNK_SIZE images at a time, so that an interrupted run resumes at its last chunk."""
    chunks = (pixels[start : start + CHUNK_SIZE] for start in range(0, len(pixels), CHUNK_SIZE))
    return concatenate_chunks([compute_cached(partial(compute, chunk), chunk, *key) for chunk in chunks])


def concatenate_chunks(chunks: list[Arrays]) -> Arrays:
    return {name: np.concatenate([chunk[name] for chunk in chunks]) for name in chunks[0]}
