"""Reads parts of an ONNX model without the onnx package, and without loading its weights."""

import os
from collections.abc import Iterator
from typing import IO, NamedTuple

MODEL_GRAPH, MODEL_METADATA = 7, 14
GRAPH_INITIALIZER, TENSOR_RAW_DATA = 5, 9
ENTRY_KEY, ENTRY_VALUE = 1, 2
WIRE_TYPE_VARINT, WIRE_TYPE_LENGTH_DELIMITED = 0, 2


class Span(NamedTuple):
    """A range of file offsets."""

    start: int
    end: int


def read_properties(file: IO[bytes]) -> dict[str, str]:
    """Return `metadata_props`. Raise ValueError if `file` is not a complete ONNX model."""
    properties = {}
    for entry in _find_fields(file, None, MODEL_METADATA):
        key, value = (
            b"".join(_read_span(file, span) for span in _find_fields(file, entry, number)).decode()
            for number in (ENTRY_KEY, ENTRY_VALUE)
        )
        properties[key] = value
    return properties


def read_last_initializer(file: IO[bytes], byte_count: int) -> bytes:
    """Return the raw data of the graph's last initializer that has exactly `byte_count` bytes."""
    (graph,) = _find_fields(file, None, MODEL_GRAPH)
    tensors = _find_fields(file, graph, GRAPH_INITIALIZER)
    spans = [span for tensor in tensors for span in _find_fields(file, tensor, TENSOR_RAW_DATA)]
    return _read_span(file, [span for span in spans if span.end - span.start == byte_count][-1])


def _find_fields(file: IO[bytes], message: Span | None, field_number: int) -> Iterator[Span]:
    """Yield each length-delimited field with `field_number` in `message`, or in the whole file."""
    offset, end = message or (0, file.seek(0, os.SEEK_END))
    while offset < end:
        file.seek(offset)
        number, wire_type = divmod(_read_varint(file), 8)
        length, offset = _read_varint(file), file.tell()
        if number and wire_type == WIRE_TYPE_VARINT:
            continue
        if wire_type != WIRE_TYPE_LENGTH_DELIMITED or length > end - offset:
            raise ValueError("not an ONNX model")
        if number == field_number:
            yield Span(offset, offset + length)
        offset += length


def _read_span(file: IO[bytes], span: Span) -> bytes:
    file.seek(span.start)
    return file.read(span.end - span.start)


def _read_varint(file: IO[bytes]) -> int:
    value = 0
    for shift in range(0, 70, 7):
        (byte,) = file.read(1)
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value
    raise ValueError("not a varint")
