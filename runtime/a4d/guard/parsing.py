"""Parses an untrusted JSON body in bounded time and memory."""

from typing import Any

import jiter

from a4d.errors import A4dError, format_error

MAX_VALUE_COUNT = 500_000
CHUNK_BYTES = 1 << 20  # other threads can run between two chunks


class RequestError(A4dError):
    """The body is not a chat request, or exceeds a limit. It must not reach the model."""


def parse_json(body: bytes) -> Any:
    """Duplicate keys are refused: the model's server could read the value that a4d did not."""
    if len(body) > MAX_VALUE_COUNT and _count_separators(body) > MAX_VALUE_COUNT:
        raise RequestError(f"the body exceeds the limit of {MAX_VALUE_COUNT} commas and opening brackets")
    try:
        return jiter.from_json(
            body.removeprefix(b"\xef\xbb\xbf"), allow_inf_nan=False, catch_duplicate_keys=True, cache_mode="keys"
        )
    except ValueError as error:
        raise RequestError(f"cannot parse the body as JSON: {format_error(error)}") from None


def _count_separators(body: bytes) -> int:
    """Every value but the first follows one of these characters, so their count bounds the parser's memory."""
    starts = range(0, len(body), CHUNK_BYTES)
    return sum(body.count(character, start, start + CHUNK_BYTES) for start in starts for character in b",[{")
