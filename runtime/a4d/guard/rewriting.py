"""Replaces the media in a request with sanitized copies."""

import io
from collections.abc import Mapping
from contextlib import closing
from copy import deepcopy
from functools import reduce
from operator import getitem
from typing import Any

from PIL import Image

from a4d.guard.media import PDF_TYPE, Media
from a4d.image.data_url import encode_base64, encode_data_url
from a4d.image.limits import Admission
from a4d.image.metadata import JPEG_SIGNATURE
from a4d.image.pdf import PDF_SIGNATURE, read_pdf_frames
from a4d.image.sanitize import sanitize, sanitize_frames

JPEG_QUALITY, PDF_DPI = 90, 150


def sanitize_file(content: bytes, admission: Admission) -> tuple[bytes, str]:
    """Return a sanitized file and its media type. A JPEG stays one, to keep its size, and other images become PNG."""
    output = io.BytesIO()
    if content.startswith(PDF_SIGNATURE):
        with closing(read_pdf_frames(content, False, admission, dpi=PDF_DPI, pages_only=True)) as pages:
            for index, page in enumerate(pages):
                image = Image.fromarray(sanitize(page))
                image.save(output, "PDF", append=index > 0, resolution=PDF_DPI, quality=JPEG_QUALITY)
        return output.getvalue(), PDF_TYPE
    with closing(sanitize_frames(content, admission=admission)) as frames:
        image = Image.fromarray(next(frames))
    if content.startswith(JPEG_SIGNATURE):
        image.save(output, "JPEG", quality=JPEG_QUALITY)
        return output.getvalue(), "image/jpeg"
    image.save(output, "PNG", compress_level=3)
    return output.getvalue(), "image/png"


def replace_media(request: Mapping[str, Any], replacements: list[tuple[Media, bytes, str]]) -> dict[str, Any]:
    """Return a copy of `request` in which each `Media` has the given content and media type."""
    rewritten: Any = deepcopy(dict(request))
    for media, content, media_type in replacements:
        parent = reduce(getitem, media.path[:-1], rewritten)
        parent[media.path[-1]] = encode_data_url(content, media_type) if media.is_data_url else encode_base64(content)
        if not isinstance(parent, dict):
            continue
        if "media_type" in parent:
            parent["media_type"] = media_type
        if parent.get("format"):  # LiteLLM prefers it to the data URL's type
            parent["format"] = media_type
    return rewritten
