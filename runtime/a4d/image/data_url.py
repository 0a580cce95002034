"""Reads and writes `data:` URLs that hold base64."""

import re

import pybase64

from a4d.errors import ImageError

DATA_URL_HEADER = re.compile(r"\s*data:(?P<media_type>[^;,]{0,255})(;[^,]{0,1024})?(?<=;base64),", re.IGNORECASE)


def is_data_url(source: object) -> bool:
    return isinstance(source, str) and source[:5].lower() == "data:"


def split_data_url(url: str) -> tuple[str, str]:
    """Return the media type, in lower case, and the base64 text."""
    if not (header := DATA_URL_HEADER.match(url)):
        raise ImageError("the data URL does not hold base64; expected data:image/png;base64,... or similar")
    return header["media_type"].strip().lower(), url[header.end() :]


def decode_base64(text: str) -> bytes:
    """Line breaks and missing padding are accepted. Other irregularities are not, since decoders disagree on them."""
    if "\n" in text:
        text = text.replace("\n", "").replace("\r", "")
    try:
        return pybase64.b64decode(text + "=" * (-len(text) % 4), validate=True)
    except ValueError:
        raise ImageError("its base64 is malformed; use the standard alphabet, without spaces") from None


def decode_data_url(url: str) -> bytes:
    return decode_base64(split_data_url(url)[1])


def encode_base64(content: bytes) -> str:
    return pybase64.b64encode_as_string(content)


def encode_data_url(content: bytes, media_type: str) -> str:
    return f"data:{media_type};base64,{encode_base64(content)}"
