"""What every shard reader yields."""

from collections.abc import Callable
from dataclasses import dataclass

from a4d.datasets.kinds import HEADER_BYTES, Kind, classify_content
from a4d.errors import ImageError

EMPTY_NAME = "."  # replaces an empty name, which a CSV could not tell from no member


@dataclass(frozen=True, slots=True)
class Member:
    """An archive entry or a Parquet cell. One with neither `content` nor `error` holds no image."""

    name: str | int  # for Parquet, the row index
    content: bytes | None = None
    error: str | None = None
    column: str | None = None  # set if a Parquet row can hold several images
    span: tuple[int, int] = (0, 0)  # the byte range of a tar entry, headers included, in the decompressed stream

    @property
    def has_row(self) -> bool:
        return self.content is not None or self.error is not None


class TruncatedMemberError(ImageError):
    """The shard is unreadable from within the member `name` on."""

    def __init__(self, name: str, cause: str) -> None:
        super().__init__(f"cannot read it from member {name!r} on: {cause}")
        self.name = name


def read_member_content(
    name: str, size: int, read: Callable[[int], bytes], max_bytes: int
) -> tuple[bytes | None, str | None]:
    """Return a member's `content` and `error`. Only an image within `max_bytes` is read beyond its header."""
    header = read(min(size, HEADER_BYTES))
    kind = classify_content(name, header)
    if kind is Kind.OTHER:
        return None, None
    if kind is not Kind.IMAGE:
        description = "a video" if kind is Kind.VIDEO else "a nested container"
        return None, f"not scored: it is {description} inside a shard; extract it and score it as a file"
    if size > max_bytes:
        return None, format_size_error(size, max_bytes)
    return header + read(size - len(header)), None


def format_size_error(size: int, max_bytes: int) -> str:
    return f"file size {size} exceeds the limit max_bytes={max_bytes}"
