"""Reads every part of a multipart form into memory, whether or not it has a file name."""

from collections.abc import AsyncIterator

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header

from a4d.errors import ImageError

MAX_PART_COUNT = 64


class _FormReader:
    """python-multipart's callbacks. Starlette's own would decode a part without a file name as text."""

    def __init__(self) -> None:
        self.parts: list[tuple[str, list[bytes]]] = []
        self.is_complete = False
        self._header_name, self._header_value, self._disposition = bytearray(), bytearray(), b""

    def on_header_field(self, data: bytes, start: int, end: int) -> None:
        self._header_name += data[start:end]

    def on_header_value(self, data: bytes, start: int, end: int) -> None:
        self._header_value += data[start:end]

    def on_header_end(self) -> None:
        if self._header_name.lower() == b"content-disposition":
            self._disposition = bytes(self._header_value)
        self._header_name.clear()
        self._header_value.clear()

    def on_headers_finished(self) -> None:
        if len(self.parts) == MAX_PART_COUNT:
            raise ImageError(f"the form exceeds the limit of {MAX_PART_COUNT} parts")
        options, self._disposition = parse_options_header(self._disposition)[1], b""
        self.parts.append(((options.get(b"filename") or options.get(b"name", b"")).decode(errors="replace"), []))

    def on_part_data(self, data: bytes, start: int, end: int) -> None:
        self.parts[-1][1].append(data[start:end])

    def on_end(self) -> None:
        self.is_complete = True


async def read_form(content_type: str, chunks: AsyncIterator[bytes]) -> list[tuple[str, bytes]]:
    """Return each part's file name, or else its field name, with its content."""
    if not (boundary := parse_options_header(content_type)[1].get(b"boundary")):
        raise ImageError("cannot read the form: its Content-Type has no boundary")
    reader = _FormReader()
    callbacks = {name: getattr(reader, name) for name in dir(reader) if name.startswith("on_")}
    try:
        parser = MultipartParser(boundary, callbacks)  # type: ignore[arg-type]
        async for chunk in chunks:
            parser.write(chunk)
    except FormParserError:
        raise ImageError("cannot read the form: it is not valid multipart data") from None
    if not reader.is_complete or not reader.parts:
        raise ImageError("the form is truncated, or has no file; attach images as curl's -F file=@photo.jpg does")
    return [(name, b"".join(pieces)) for name, pieces in reader.parts]
