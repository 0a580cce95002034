"""Decodes a path, bytes, a file object, a PIL image or an array to upright 8-bit frames."""

import io
import os
import re
import stat
import struct
import threading
import weakref
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import IO, Any, Protocol

import simplejpeg
from PIL import Image, UnidentifiedImageError

from a4d.errors import ImageError, format_error, format_install_hint
from a4d.fork import register_for_fork
from a4d.image.arrays import Pixels, is_array, to_rgb_array
from a4d.image.frames import apply_orientation, iterate_frames
from a4d.image.limits import DEFAULT_ADMISSION, Admission, ExpensiveImageError
from a4d.image.metadata import JPEG_SIGNATURE, PNG_SIGNATURE, read_orientation, split_jpeg_metadata, split_png_metadata
from a4d.image.pillow_warnings import ignore_pillow_warnings


class DLPackArray(Protocol):
    def __dlpack__(self) -> Any: ...


Source = str | os.PathLike[str] | bytes | bytearray | memoryview | IO[bytes] | Image.Image | Pixels | DLPackArray

# Only these decoders ever run. Others, such as EPS, would start another program.
FORMATS = ("JPEG", "PNG", "GIF", "BMP", "WEBP", "AVIF", "TIFF")
HEIC_SIGNATURE = re.compile(rb"....ftyp(hei[cxms]|hev[cxms]|mif1|msf1)", re.DOTALL)
STREAM_CHUNK_BYTES = 1 << 20


class _ImageLocks:
    """One lock for each PIL image being read, by id(). An entry disappears when no reader holds it."""

    def __init__(self) -> None:
        self.reset_after_fork()
        register_for_fork(self)

    def reset_after_fork(self) -> None:
        self._locks: weakref.WeakValueDictionary[int, threading.Lock] = weakref.WeakValueDictionary()
        self._guard = threading.Lock()

    def get_lock(self, image: Image.Image) -> threading.Lock:
        with self._guard:
            return self._locks.setdefault(id(image), threading.Lock())


_image_locks = _ImageLocks()


@contextmanager
def _translate_errors(admission: Admission) -> Iterator[None]:
    try:
        yield
    except (ImageError, ExpensiveImageError):
        raise
    except UnidentifiedImageError:
        raise ImageError(f"not an image that a4d reads ({', '.join(FORMATS)})") from None
    except Image.DecompressionBombError:
        pillow_limit, own_limit = 2 * (Image.MAX_IMAGE_PIXELS or 0), admission.limits.max_pixels
        limit = f"max_pixels={own_limit}" if own_limit <= pillow_limit else "2 * PIL.Image.MAX_IMAGE_PIXELS"
        raise ImageError(f"image size exceeds the limit {limit}") from None
    except Exception as error:  # Pillow's decoders raise nearly every type on corrupt input
        raise ImageError(f"cannot read it: {format_error(error)}") from error


def decode_frames(
    source: Source, keep_alpha: bool = False, admission: Admission = DEFAULT_ADMISSION
) -> Generator[Pixels, None, None]:
    """Yield each frame as H×W×3 RGB or, with `keep_alpha`, as H×W×4 RGBA if it has transparency data.

    A frame may be a strided view, and may share memory with `source`. Any failure is an `ImageError`.
    """
    if is_array(source):
        pixels = to_rgb_array(source)
        admission.check_frames([pixels.shape[1::-1]])
        yield pixels
        return
    read = _read_pil_image if isinstance(source, Image.Image) else _read_encoded_image
    with closing(read(source, keep_alpha, admission)) as frames:
        while True:
            with ignore_pillow_warnings(), _translate_errors(admission):
                if (frame := next(frames, None)) is None:
                    return
            yield frame


def read_native_frame(source: Source) -> Pixels:
    """Return the first frame's RGB channels at their own size."""
    with closing(decode_frames(source)) as frames:
        return next(frames).copy()


@_translate_errors(DEFAULT_ADMISSION)
def read_stream(stream: IO[bytes], max_bytes: int = DEFAULT_ADMISSION.limits.max_bytes) -> bytes:
    """Read to the end, or until `max_bytes` is exceeded. A seekable stream is read from its start, and restored."""
    if isinstance(stream, io.TextIOBase):
        raise ImageError("the file object is in text mode; open it with 'rb'")
    position = stream.tell() if getattr(stream, "seekable", bool)() else None
    if position:
        stream.seek(0)
    content = io.BytesIO()
    while content.tell() <= max_bytes and (chunk := stream.read(STREAM_CHUNK_BYTES)):
        content.write(chunk)
    if position is not None:
        stream.seek(position)
    return content.getvalue()


def is_stream(source: object) -> bool:
    return hasattr(source, "read") and not isinstance(source, os.PathLike)


def _read_pil_image(image: Any, keep_alpha: bool, admission: Admission) -> Generator[Pixels, None, None]:
    # Reading changes the image's file position and current frame, so concurrent readers are serialized.
    with _image_locks.get_lock(image), _restore_frame_position(image):
        if image.format == "PNG" and getattr(image, "tile", None):  # not decoded yet, so its file is still open
            admission.check_frames([image.size])
            yield from _read_encoded_image(image.fp, keep_alpha, admission)
        else:
            yield from iterate_frames(image, keep_alpha, admission)


@contextmanager
def _restore_frame_position(image: Image.Image) -> Iterator[None]:
    position = image.tell()
    try:
        yield
    finally:
        if image.tell() != position:
            image.seek(position)


def _read_encoded_image(source: Any, keep_alpha: bool, admission: Admission) -> Generator[Pixels, None, None]:
    with _open_source(source, admission) as file:
        header = file.read(24)
        file.seek(0)
        if header.startswith(JPEG_SIGNATURE):
            yield from _read_jpeg(file.read(), admission)
        elif header.startswith(PNG_SIGNATURE):
            # Pillow fills an animated PNG's canvas while opening it, before its size can be checked.
            if header[12:16] == b"IHDR" and len(header) == 24:
                admission.check_frames([struct.unpack(">II", header[16:])])
            content, info = split_png_metadata(file.read())
            image = Image.open(io.BytesIO(content), formats=["PNG"])
            yield from iterate_frames(image, keep_alpha, admission, read_orientation(info))
        else:
            yield from iterate_frames(_open_other_format(file, header), keep_alpha, admission)


def _read_jpeg(content: bytes, admission: Admission) -> Iterator[Pixels]:
    """simplejpeg decodes straight into an array, to the same pixels as Pillow, but refuses any irregularity.

    Pillow reads CMYK and irregular files, and `load_untruncated` then tells harmless irregularities from a truncation.
    """
    content, info = split_jpeg_metadata(content)
    with suppress(ValueError, KeyError):
        height, width, colour_space, _ = simplejpeg.decode_jpeg_header(content)
        if colour_space not in ("CMYK", "YCCK"):
            with admission.reserve_frames([(width, height)]):
                yield apply_orientation(simplejpeg.decode_jpeg(content), read_orientation(info))
            return
    yield from iterate_frames(
        Image.open(io.BytesIO(content), formats=["JPEG"]), False, admission, read_orientation(info)
    )


@contextmanager
def _open_source(source: Any, admission: Admission) -> Iterator[IO[bytes]]:
    if is_stream(source):
        source = read_stream(source, admission.limits.max_bytes)
    if isinstance(source, bytes | bytearray | memoryview):
        admission.check_bytes(len(source))
        yield io.BytesIO(source)
    elif isinstance(source, str | os.PathLike):
        status = Path(source).stat()
        if not stat.S_ISREG(status.st_mode):  # opening a pipe would block indefinitely
            raise ImageError("not a regular file")
        admission.check_bytes(status.st_size)
        with Path(source).open("rb") as file:
            yield file
    else:
        raise ImageError(f"cannot score a {type(source).__name__}; pass a path, bytes, a file, a PIL image or an array")


def _open_other_format(file: IO[bytes], header: bytes) -> Image.Image:
    try:
        return Image.open(file, formats=FORMATS)
    except UnidentifiedImageError:
        if not HEIC_SIGNATURE.match(header):
            raise
    try:
        from pillow_heif import HeifImageFile
    except ImportError:
        raise ImageError(f"it is a HEIC image, which needs pillow-heif; {format_install_hint('heic')}") from None
    file.seek(0)
    return HeifImageFile(file)  # not registered with Pillow, which would change the host's Image.open
