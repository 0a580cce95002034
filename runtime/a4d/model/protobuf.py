"""Reads parts of an ONNX model without the onnx package, and without loading its weights."""

import os
from collections.abc import Iterator
from typing import IO, NamedTuple

MODEL_GRAPH, MODEL_METADATA = 7, 14
GRAPH_NODE, GRAPH_INITIALIZER = 1, 5
NODE_INPUT, NODE_NAME, NODE_OP_TYPE = 1, 3, 4
TENSOR_NAME, TENSOR_RAW_DATA = 8, 9
ENTRY_KEY, ENTRY_VALUE = 1, 2
WIRE_TYPE_VARINT, WIRE_TYPE_LENGTH_DELIMITED = 0, 2


class Span(NamedTuple):
    """A range of file offsets."""

    start: int
    end: int


def read_properties(file: IO[bytes]) -> dict[str, str]:
    """Return `metadata_props`. Raise ValueError if `file` is not a complete ONNX model."""
    entries = _find_fields(file, None, MODEL_METADATA)
    return {_read_text(file, entry, ENTRY_KEY): _read_text(file, entry, ENTRY_VALUE) for entry in entries}


def locate_initializers(file: IO[bytes]) -> dict[str, Span]:
    """Return the span of each initializer's raw data, by its name."""
    (graph,) = _find_fields(file, None, MODEL_GRAPH)
    return {
        _read_text(file, tensor, TENSOR_NAME): span
        for tensor in _find_fields(file, graph, GRAPH_INITIALIZER)
        for span in _find_fields(file, tensor, TENSOR_RAW_DATA)
    }


def read_first_operand(file: IO[bytes], name_prefix: str, op_type: str) -> str:
    """Return the first input of the first node of `op_type` whose name starts with `name_prefix`."""
    (graph,) = _find_fields(file, None, MODEL_GRAPH)
    return next(
        _read_text(file, node, NODE_INPUT)
        for node in _find_fields(file, graph, GRAPH_NODE)
        if _read_text(file, node, NODE_OP_TYPE) == op_type and _read_text(file, node, NODE_NAME).startswith(name_prefix)
    )


def read_span(file: IO[bytes], span: Span) -> bytes:
    file.seek(span.start)
    return file.read(span.end - span.start)


def _read_text(file: IO[bytes], message: Span, field_number: int) -> str:
    """Return the first string with `field_number`, or an empty one if there is none."""
    return read_span(file, next(_find_fields(file, message, field_number), Span(0, 0))).decode()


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


def _read_varint(file: IO[bytes]) -> int:
    value = 0
    for shift in range(0, 70, 7):
        (byte,) = file.read(1)
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value
    raise ValueError("not a varint")
