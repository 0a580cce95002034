"""Separates a file's metadata from its pixels, so that malformed or oversized metadata cannot fail the decoder.

Only the orientation is read from it.
"""

import io
import re
import struct
import zlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from PIL import Image

from a4d.errors import ImageError

ORIENTATION_TAG = 274
TRUNCATED = "the image is truncated"
XMP_ORIENTATION = re.compile(rb'tiff:Orientation(?:="|>)([0-9])')

JPEG_SIGNATURE, PNG_SIGNATURE = b"\xff\xd8\xff", b"\x89PNG\r\n\x1a\n"
JPEG_MARKER = re.compile(rb"\xff([^\x00\xff\x01\xd0-\xd8])")  # one that has a length
START_OF_SCAN, APP0, APP1, APP14, COMMENT = 0xDA, 0xE0, 0xE1, 0xEE, 0xFE
PROGRESSIVE_FRAMES = (b"\xff\xc2", b"\xff\xca")
EXIF_PREFIX, XMP_PREFIX = b"Exif\0\0", b"http://ns.adobe.com/xap/1.0/"
# These segments select the colour transform. libjpeg ignores one that is shorter than the stated length.
COLOUR_SEGMENTS = {APP0: (b"JFIF\0", 14), APP14: (b"Adobe", 12)}

PNG_PIXEL_CHUNKS = frozenset([b"tRNS", b"acTL", b"fcTL", b"fdAT"])  # besides the critical chunks
PNG_TEXT_KEYS = {b"XML:com.adobe.xmp": "xmp", b"Raw profile type exif": "exif_profile"}
MAX_TEXT_BYTES = 8_000_000  # as in libpng
MAX_HEADER_SEGMENTS = 20_000
MAX_SCANS = 500  # each takes a pass over the whole image, however few its bytes; encoders write about ten

Info = dict[str, bytes]


def split_jpeg_metadata(content: bytes) -> tuple[bytes, Info]:
    """Return the file without its application segments and comments, and its `exif` and `xmp`."""
    view = memoryview(content)
    parts, info, offset = [view[:2]], {"exif": b""}, 2
    for _ in range(MAX_HEADER_SEGMENTS):
        if not (match := JPEG_MARKER.search(content, offset)):
            raise ImageError(TRUNCATED)
        if (marker := match[1][0]) == START_OF_SCAN:
            if any(part[:2] in PROGRESSIVE_FRAMES for part in parts):
                _check_scan_count(content, match.start())
            return b"".join([*parts, view[match.start() :]]), info
        offset = match.end() + max(int.from_bytes(view[match.end() : match.end() + 2]), 2)
        payload = content[match.end() + 2 : offset]
        prefix, min_length = COLOUR_SEGMENTS.get(marker, (None, 0))
        is_metadata = APP0 <= marker <= APP0 + 15 or marker == COMMENT
        if not is_metadata or (prefix and payload.startswith(prefix) and len(payload) >= min_length):
            parts.append(view[match.start() : offset])
        elif marker == APP1 and payload.startswith(EXIF_PREFIX) and len(info["exif"]) < 1 << 18:
            info["exif"] += payload[len(EXIF_PREFIX) :]
        elif marker == APP1 and payload.startswith(XMP_PREFIX):
            info["xmp"] = payload
    raise ImageError(f"its header has more than {MAX_HEADER_SEGMENTS} segments")


def split_png_metadata(content: bytes) -> tuple[bytes, Info]:
    """Return the file with only the chunks that affect its pixels, and its `exif` and `xmp`.

    Raises:
        ImageError: The file is truncated, or one of those chunks is corrupt.
    """
    kept, texts = io.BytesIO(), {}
    kept.write(PNG_SIGNATURE)
    info: Info = {}
    for kind, chunk in _iterate_png_chunks(content):
        data, is_intact = chunk[8:-4], zlib.crc32(chunk[4:-4]) == int.from_bytes(chunk[-4:])
        if kind[:1].isupper() or kind in PNG_PIXEL_CHUNKS:
            if not is_intact and kind != b"IEND":
                raise ImageError(f"its {kind.decode('latin-1')!r} chunk is corrupt")
            kept.write(chunk)
        elif is_intact and kind == b"eXIf":
            info["exif"] = bytes(data)
        elif is_intact and kind in (b"tEXt", b"zTXt", b"iTXt"):
            key, _, value = bytes(data).partition(b"\0")
            if key in PNG_TEXT_KEYS:
                texts[PNG_TEXT_KEYS[key]] = kind, value
    for name, (kind, value) in texts.items():
        with suppress(zlib.error, ValueError):
            text = _decode_png_text(kind, value)
            if name == "xmp":
                info[name] = text
            else:  # ImageMagick's form: three lines of heading, then hexadecimal digits
                info.setdefault("exif", bytes.fromhex(text.split(b"\n", 3)[-1].decode("ascii")))
    return kept.getvalue(), info


def read_orientation(info: Mapping[Any, Any]) -> int:
    """Return the EXIF orientation, or else the XMP orientation. Where neither is readable, it is 1."""
    if info.get("exif"):
        with suppress(Exception):  # Pillow's parser raises nearly every type on malformed tags
            (exif := Image.Exif()).load(info["exif"])
            if isinstance(orientation := exif.get(ORIENTATION_TAG), int):
                return orientation
    xmp = info.get("xmp")
    return int(match[1]) if isinstance(xmp, bytes) and (match := XMP_ORIENTATION.search(xmp)) else 1


def _check_scan_count(content: bytes, start: int) -> None:
    end = content.find(b"\xff\xd9", start)  # a video may follow the image
    if content.count(b"\xff\xda", start, end) > MAX_SCANS:
        raise ImageError(f"its scan count exceeds the limit of {MAX_SCANS}")


def _iterate_png_chunks(content: bytes) -> Iterator[tuple[bytes, memoryview]]:
    view, offset, kind = memoryview(content), len(PNG_SIGNATURE), b""
    while kind != b"IEND":
        if offset + 8 > len(content):
            raise ImageError(TRUNCATED)
        length, kind = struct.unpack_from(">I4s", content, offset)
        yield kind, view[offset : (offset := offset + length + 12)]


def _decode_png_text(kind: bytes, value: bytes) -> bytes:
    if kind == b"iTXt":
        is_compressed, text = value[:1] != b"\0", value[2:].split(b"\0", 2)[-1]
    else:
        is_compressed, text = kind == b"zTXt", value[kind == b"zTXt" :]
    return zlib.decompressobj().decompress(text, MAX_TEXT_BYTES) if is_compressed else text
