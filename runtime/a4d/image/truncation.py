"""Detects truncated files whose missing data Pillow would silently fill in.

It does so for some JPEGs by default, and for most formats once a host sets `ImageFile.LOAD_TRUNCATED_IMAGES`.
"""

import io
from typing import IO, Any

from PIL import Image, JpegImagePlugin

from a4d.errors import ImageError
from a4d.image.metadata import TRUNCATED

END_OF_JPEG = b"\xff\xd9"
PADDING_LEVELS = {127, 128}  # libjpeg fills missing blocks with middle grey


def load_untruncated(image: Any) -> None:
    """Load the current frame, or raise. `split_png_metadata` has already checked a PNG."""
    if not getattr(image, "tile", None):  # already decoded, or by a library that is strict
        image.load()
    elif image.format in ("JPEG", "MPO"):
        _load_jpeg(image, image.fp)
    elif image.format in ("BMP", "TIFF"):
        _load_rows(image, image.fp)
    else:
        image.load()


def _load_rows(image: Any, file: IO[bytes]) -> None:
    def read_or_raise(count: int) -> bytes:
        if not (data := file.read(count)):
            raise ImageError(TRUNCATED)
        return data

    image.load_read = read_or_raise
    try:
        image.load()
    finally:
        del image.load_read


def _load_jpeg(image: Image.Image, file: IO[bytes]) -> None:
    file.seek(0)
    content = file.read()  # Read it now: loading may close the file
    if not content.endswith(END_OF_JPEG):
        _find_end_marker(content)
    image.load()
    corner = image.crop((image.width - 1, image.height - 1, *image.size))
    if PADDING_LEVELS.issuperset(corner.tobytes()):
        # A complete image ignores extra data before its end marker. A truncated one decodes it.
        end = _find_end_marker(content)
        plain, padded = (_decode_draft(content[:end] + padding + END_OF_JPEG) for padding in (b"", bytes(4096)))
        if plain != padded:
            raise ImageError(TRUNCATED)


def _find_end_marker(content: bytes) -> int:
    JpegImagePlugin.JpegImageFile(file := io.BytesIO(content))  # reads past the header, and any thumbnail in it
    if (end := content.find(END_OF_JPEG, file.tell())) < 0:
        raise ImageError(TRUNCATED)
    return end


def _decode_draft(content: bytes) -> bytes:
    image = JpegImagePlugin.JpegImageFile(io.BytesIO(content))
    image.draft(None, (1, 1))
    return image.tobytes()
