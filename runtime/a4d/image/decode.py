"""Decodes an image to upright 8-bit frames."""

import io
import math
import os
import re
import stat
import struct
import threading
import weakref
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, cast

import simplejpeg
from PIL import Image, UnidentifiedImageError

from a4d.errors import ImageError, format_error, format_install_hint, translate_memory_error
from a4d.fork import ProcessLocal
from a4d.image.arrays import Pixels, is_array, to_rgb_array
from a4d.image.frame_sizes import read_frame_sizes
from a4d.image.frames import DecodeOptions, apply_orientation, iterate_frames
from a4d.image.jpeg_bands import MapParts, decode_jpeg_in_bands
from a4d.image.limits import (
    DEFAULT_ADMISSION,
    MAX_CHEAP_BYTES,
    MAX_CHEAP_FRAMES,
    MAX_CHEAP_PIXELS,
    Admission,
    Limits,
    Size,
)
from a4d.image.metadata import JPEG_SIGNATURE, PNG_SIGNATURE, read_orientation, split_jpeg_metadata, split_png_metadata
from a4d.image.pdf import PDF_SIGNATURE, read_pdf_frames
from a4d.image.pillow_warnings import ignore_pillow_warnings
from a4d.image.sources import Source as Source
from a4d.image.sources import read_stream as read_stream
from a4d.image.sources import resolve_source

# Only these decoders ever run. Others, such as EPS, would start another program.
FORMATS = ("JPEG", "PNG", "GIF", "BMP", "WEBP", "AVIF", "TIFF")
HEIC_SIGNATURE = re.compile(rb"....ftyp(hei[cxms]|hev[cxms]|mif1|msf1)", re.DOTALL)


@dataclass(frozen=True)
class _OpenImage:
    """An image of which only the header has been read."""

    sizes: Sequence[Size] | None  # None for a PDF, whose reader applies the limits to each frame as it finds it
    frames: Generator[Pixels, None, None]


class _ImageLocks:
    """One lock for each PIL image being read, by id(). An entry disappears when no reader holds it."""

    def __init__(self) -> None:
        self._locks: weakref.WeakValueDictionary[int, threading.Lock] = weakref.WeakValueDictionary()
        self._guard = threading.Lock()

    def get_lock(self, image: Image.Image) -> threading.Lock:
        with self._guard:
            return self._locks.setdefault(id(image), threading.Lock())


_image_locks = ProcessLocal(_ImageLocks)


@contextmanager
def _translate_errors(admission: Admission) -> Iterator[None]:
    try:
        with ignore_pillow_warnings(), translate_memory_error():
            yield
    except ImageError:
        raise
    except UnidentifiedImageError:
        raise ImageError(f"not an image that a4d reads ({', '.join(FORMATS)}, PDF)") from None
    except Image.DecompressionBombError:
        pillow_limit, own_limit = 2 * (Image.MAX_IMAGE_PIXELS or 0), admission.limits.max_pixels
        limit = f"max_pixels={own_limit}" if own_limit <= pillow_limit else "2 * PIL.Image.MAX_IMAGE_PIXELS"
        raise ImageError(f"image size exceeds the limit {limit}") from None
    except Exception as error:  # Pillow's decoders raise nearly every type on corrupt input
        raise ImageError(f"cannot read it: {format_error(error)}") from error


def decode_frames(
    source: Source,
    keep_alpha: bool = False,
    admission: Admission = DEFAULT_ADMISSION,
    include_clipped: bool = False,
    map_parts: MapParts = map,
) -> Generator[Pixels, None, None]:
    """Yield each frame as H×W×3 RGB or, with `keep_alpha`, as H×W×4 RGBA if it has transparency data.

    A 16-bit grey frame is scaled to 8 bits. With `include_clipped` it is then yielded again as Pillow converts it,
    clipped at 255. A frame may be a strided view, and may share memory with `source`. Any failure is an `ImageError`.
    `map_parts` runs the parts of a JPEG that can be decoded independently.
    """
    if is_array(source):
        pixels = to_rgb_array(source)
        admission.check_frames([pixels.shape[1::-1]])
        yield pixels
        return
    with closing(_read_frames(source, DecodeOptions(keep_alpha, include_clipped, map_parts), admission)) as frames:
        while True:
            with _translate_errors(admission):
                if (frame := next(frames, None)) is None:
                    return
            yield frame


def is_expensive(source: Any, limits: Limits) -> bool:
    """Tell from its header whether an image may take more than tens of milliseconds. `source` is not a stream."""
    if is_array(source):
        return math.prod(getattr(source, "shape", ())) > 3 * MAX_CHEAP_PIXELS
    admission = Admission(limits)
    with _translate_errors(admission), ExitStack() as stack:
        if not isinstance(source, Image.Image):
            source = resolve_source(source, limits.max_bytes)
            if _count_bytes(source, admission) > MAX_CHEAP_BYTES:
                return True
        if (sizes := _open_image(source, DecodeOptions(), admission, stack, MAX_CHEAP_FRAMES).sizes) is None:
            return True
        admission.check_frames(sizes)
    return len(sizes) > MAX_CHEAP_FRAMES or sum(map(math.prod, sizes)) > MAX_CHEAP_PIXELS


def read_native_frame(source: Source) -> Pixels:
    """Return the first frame's RGB channels at their own size."""
    with closing(decode_frames(source)) as frames:
        return next(frames).copy()


def _read_frames(source: Any, options: DecodeOptions, admission: Admission) -> Generator[Pixels, None, None]:
    with ExitStack() as stack:
        image = _open_image(source, options, admission, stack, admission.limits.max_frames)
        with nullcontext() if image.sizes is None else admission.reserve_frames(image.sizes):
            yield from image.frames


def _open_image(
    source: Any, options: DecodeOptions, admission: Admission, stack: ExitStack, max_frames: int
) -> _OpenImage:
    """`stack` receives the files and locks to release. Counting stops one frame above `max_frames`."""

    def wrap_pil_image(image: Image.Image, orientation: int | None = None) -> _OpenImage:
        sizes = read_frame_sizes(image, max_frames)
        return _OpenImage(sizes, iterate_frames(image, len(sizes), options, orientation))

    if isinstance(source, Image.Image):
        # Reading changes the image's file position and current frame, so concurrent readers are serialized.
        stack.enter_context(_image_locks.get().get_lock(source))
        stack.enter_context(_restore_frame_position(source))
        if source.format != "PNG" or not getattr(source, "tile", None):
            return wrap_pil_image(source)
        admission.check_frames([source.size])
        source = cast(Any, source).fp  # it is not decoded yet, so its file is still open
    source = resolve_source(source, admission.limits.max_bytes)
    _count_bytes(source, admission)
    file = stack.enter_context(Path(source).open("rb")) if isinstance(source, str | os.PathLike) else io.BytesIO(source)  # noqa: SIM115
    header = file.read(24)
    file.seek(0)
    if header.startswith(JPEG_SIGNATURE):
        content, info = split_jpeg_metadata(file.read())
        with suppress(ValueError, KeyError):
            height, width, colour_space, _ = simplejpeg.decode_jpeg_header(content)
            if colour_space not in ("CMYK", "YCCK"):
                return _OpenImage([(width, height)], _decode_jpeg(content, read_orientation(info), options, admission))
        return wrap_pil_image(Image.open(io.BytesIO(content), formats=["JPEG"]), read_orientation(info))
    if header.startswith(PNG_SIGNATURE):
        # Pillow fills an animated PNG's canvas while opening it, before its size can be checked.
        if header[12:16] == b"IHDR" and len(header) == 24:
            admission.check_frames([struct.unpack(">II", header[16:])])
        content, info = split_png_metadata(file.read())
        return wrap_pil_image(Image.open(io.BytesIO(content), formats=["PNG"]), read_orientation(info))
    if header.startswith(PDF_SIGNATURE):
        return _OpenImage(None, read_pdf_frames(file.read(), options.keep_alpha, admission))
    return wrap_pil_image(_open_other_format(file, header))


@contextmanager
def _restore_frame_position(image: Image.Image) -> Iterator[None]:
    position = image.tell()
    try:
        yield
    finally:
        if image.tell() != position:
            image.seek(position)


def _decode_jpeg(
    content: bytes, orientation: int, options: DecodeOptions, admission: Admission
) -> Generator[Pixels, None, None]:
    """simplejpeg decodes straight into an array, to the same pixels as Pillow, but refuses any irregularity.

    Pillow reads irregular files, and `load_untruncated` then tells harmless irregularities from a truncation.
    """
    with suppress(ValueError):
        yield apply_orientation(decode_jpeg_in_bands(content, options.map_parts), orientation)
        return
    image = Image.open(io.BytesIO(content), formats=["JPEG"])
    admission.check_frames([image.size])
    yield from iterate_frames(image, 1, DecodeOptions(), orientation)


def _count_bytes(source: Any, admission: Admission) -> int:
    """Return the size of a buffer or a regular file, which is within `max_bytes`."""
    if isinstance(source, bytes | bytearray | memoryview):
        byte_count = len(source)
    elif isinstance(source, str | os.PathLike):
        status = Path(source).stat()
        if not stat.S_ISREG(status.st_mode):  # opening a pipe would block indefinitely
            raise ImageError("not a regular file")
        byte_count = status.st_size
    else:
        raise ImageError(f"cannot score a {type(source).__name__}; pass a path, bytes, a file, a PIL image or an array")
    admission.check_bytes(byte_count)
    return byte_count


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
