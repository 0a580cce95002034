"""The types of input that hold an image, and how each is reduced to a path, bytes, a PIL image or an array."""

import io
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import IO, Any, Protocol

import numpy as np
from PIL import Image

from a4d.errors import ImageError, format_error
from a4d.image.arrays import Pixels
from a4d.image.limits import Limits


class DLPackArray(Protocol):
    def __dlpack__(self) -> Any: ...


DatasetCell = Mapping[str, Any]  # {"bytes": ..., "path": ...}, as Hugging Face datasets store an image
EncodedSource = str | os.PathLike[str] | bytes | bytearray | memoryview | IO[bytes] | DatasetCell
Source = EncodedSource | Image.Image | Pixels | DLPackArray
STREAM_CHUNK_BYTES = 1 << 20


def resolve_source(source: Any, max_bytes: int) -> Any:
    """Replace a dataset cell by its content, and a data URL or a stream by its bytes."""
    if is_dataset_cell(source):
        source = source.get("path") if source.get("bytes") is None else source["bytes"]
        if source is None:
            raise ImageError("the dataset cell has neither 'bytes' nor 'path'")
    if isinstance(source, str) and source[:5].lower() == "data:" and "," in source:
        from a4d.image.data_url import decode_data_url  # its base64 library is slow to import

        return decode_data_url(source)
    return read_stream(source, max_bytes) if is_stream(source) else source


def read_stream(stream: IO[bytes], max_bytes: int = Limits().max_bytes) -> bytes:
    """Read to the end, or until `max_bytes` is exceeded. A seekable stream is read from its start, and restored."""
    if isinstance(stream, io.TextIOBase):
        raise ImageError("the file object is in text mode; open it with 'rb'")
    try:
        position, content = None, io.BytesIO()
        with suppress(AttributeError, NotImplementedError):  # a streamed tar member's `seekable` raises
            position = stream.tell() if stream.seekable() else None
        if position:
            stream.seek(0)
        while content.tell() <= max_bytes and (chunk := stream.read(STREAM_CHUNK_BYTES)):
            content.write(chunk)
        if position is not None:
            stream.seek(position)
    except Exception as error:  # each type of stream has its own exception types
        raise ImageError(f"cannot read it: {format_error(error)}") from error
    return content.getvalue()


def is_stream(source: object) -> bool:
    return hasattr(source, "read") and not isinstance(source, os.PathLike)


def is_dataset_cell(source: object) -> bool:
    return isinstance(source, Mapping) and ("bytes" in source or "path" in source)


def is_single_image(source: object) -> bool:
    """Whether `source` is one image, although it may be iterable."""
    is_encoded = isinstance(source, str | bytes | os.PathLike) or is_stream(source) or is_dataset_cell(source)
    return is_encoded or len(getattr(source, "shape", ())) == 3


def mark_borrowed(sources: Iterable[Source]) -> Iterator[tuple[Source, bool]]:
    """Yield each source, and whether its owner may overwrite or close it once the iterator advances."""
    is_container = isinstance(sources, list | tuple | np.ndarray)
    for source in sources:
        if isinstance(source, dict) and isinstance(source.get("bytes"), bytes | None):
            yield dict(source), False
        else:
            is_stable = isinstance(source, str | bytes | os.PathLike) or (
                is_container and isinstance(source, np.ndarray)
            )
            yield source, not is_stable
