"""The images that a detector got wrong, by name and with thumbnails."""

import base64
import io
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from PIL import Image

from a4d.image.decode import Source, read_native_frame
from a4d_eval.reporting.serialization import NOT_STORED

MAX_THUMBNAIL_COUNT, THUMBNAIL_SIDE = 6, 160


@dataclass(frozen=True)
class Mistake:
    """`path` is the clean file from which the scored image was made, or the scored file itself."""

    path: str
    score: float
    thumbnail_base64: str | None = field(default=None, metadata=NOT_STORED)  # a JPEG, for the first few of a list


def list_mistakes(
    paths: Sequence[Path], images: Sequence[Source] | np.ndarray, scores: np.ndarray, is_wrong: np.ndarray
) -> list[Mistake]:
    return [
        Mistake(
            str(paths[index]),
            round(float(scores[index]), 2),
            _encode_thumbnail(images[index]) if rank < MAX_THUMBNAIL_COUNT else None,
        )
        for rank, index in enumerate(np.flatnonzero(is_wrong).tolist())
    ]


def _encode_thumbnail(source: Source) -> str:
    (image := Image.fromarray(read_native_frame(source))).thumbnail((THUMBNAIL_SIDE, THUMBNAIL_SIDE))
    image.save(buffer := io.BytesIO(), "JPEG", quality=80)
    return base64.b64encode(buffer.getvalue()).decode()
