"""Streams tar shards, plain or compressed, and copies them without some members."""

import bz2
import gzip
import lzma
import tarfile
from collections.abc import Callable, Generator, Iterator, Sequence, Set
from contextlib import contextmanager, nullcontext
from typing import IO, Any

from a4d.datasets.kinds import COMPRESSION_SIGNATURES, HEADER_BYTES, TAR_SIGNATURE, Kind, classify_name
from a4d.datasets.locations import BUFFER_BYTES, open_stream
from a4d.datasets.members import EMPTY_NAME, Member, TruncatedMemberError, read_member_content
from a4d.errors import format_error

EXTENDED_HEADER_TYPES = (b"L", b"K", b"x", b"g", b"X")  # GNU long names and pax, which tarfile reads whole
MAX_EXTENDED_HEADER_BYTES = 1 << 20
MAX_PADDING_BYTES = 4 << 20  # a longer run of zeros is the unwritten part of a download


def _open_zstandard(file: Any, mode: str) -> Any:
    import zstandard

    if mode == "rb":
        return zstandard.ZstdDecompressor().stream_reader(file, read_across_frames=True, closefd=False)
    return zstandard.open(file, mode, closefd=False)


CODECS: dict[str | None, Callable[[IO[bytes], str], Any]] = {
    None: lambda file, _: nullcontext(file),
    "gz": lambda file, mode: gzip.GzipFile("", mode, 6, file, mtime=0),
    "bz2": bz2.open,
    "xz": lzma.open,
    "zst": _open_zstandard,
}


class _ForwardReader:
    """The file object that tarfile reads. It seeks by reading, so the source can be any stream."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream, self._position = stream, 0

    def tell(self) -> int:
        return self._position

    def read(self, byte_count: int) -> bytes:
        content = self._stream.read(byte_count)
        self._position += len(content)
        return content

    def read_exactly(self, byte_count: int) -> bytes:
        if len(content := self.read(byte_count)) < byte_count:
            raise tarfile.ReadError("the tar is truncated")
        return content

    def read_until(self, position: int) -> Iterator[bytes]:
        while self._position < position:
            yield self.read_exactly(min(position - self._position, BUFFER_BYTES))

    def seek(self, position: int) -> None:
        for _ in self.read_until(position):
            pass


class _StrictTarInfo(tarfile.TarInfo):
    """tarfile treats a corrupt or missing header as the end of the archive. This class raises ReadError."""

    @classmethod
    def fromtarfile(cls, archive: Any) -> Any:
        padding_bytes = 0
        while padding_bytes <= MAX_PADDING_BYTES:
            try:
                return super().fromtarfile(archive)
            except tarfile.EOFHeaderError:  # type: ignore[attr-defined]
                padding_bytes += tarfile.BLOCKSIZE  # another archive may follow, as `cat` joins them
            except tarfile.HeaderError as error:
                is_at_end = isinstance(error, tarfile.EmptyHeaderError)  # type: ignore[attr-defined]
                if is_at_end and padding_bytes:
                    return None
                cause = "truncated" if is_at_end else f"truncated or corrupt: {error}"
                raise tarfile.ReadError(f"the tar is {cause}") from None
        raise tarfile.ReadError(f"the tar is truncated: over {MAX_PADDING_BYTES} zero bytes follow its last member")

    def _proc_member(self, archive: Any) -> Any:  # tarfile's hook for subclasses
        if self.size < 0 or (self.type in EXTENDED_HEADER_TYPES and self.size > MAX_EXTENDED_HEADER_BYTES):
            raise tarfile.ReadError(f"the tar is corrupt: a header has size {self.size}")
        return super()._proc_member(archive)  # type: ignore[misc]


def read_members(path: str, max_bytes: int) -> Generator[Member, None, None]:
    with _open_decompressed(path) as (reader, _), tarfile.TarFile(None, "r", reader, tarinfo=_StrictTarInfo) as archive:
        while info := archive.next():
            archive.members.clear()  # type: ignore[attr-defined]  # tarfile would keep every header
            try:
                content, error = _read_content(info, reader, max_bytes)
                reader.seek(archive.offset)
            except Exception as cause:  # each decompressor raises its own types
                raise TruncatedMemberError(info.name, format_error(cause)) from cause
            yield Member(info.name or EMPTY_NAME, content, error, span=(info.offset, archive.offset))


def _read_content(info: tarfile.TarInfo, reader: _ForwardReader, max_bytes: int) -> tuple[bytes | None, str | None]:
    if info.size < 0:
        raise tarfile.ReadError(f"the tar is corrupt: a member has size {info.size}")
    if info.issparse():
        return None, "not scored: it is a sparse file"
    if info.isreg() or info.type not in tarfile.SUPPORTED_TYPES:  # tarfile extracts unknown types as files
        return read_member_content(info.name, info.size, reader.read_exactly, max_bytes)
    if info.isdir() or classify_name(info.name) is Kind.OTHER:
        return None, None
    return None, "not scored: it is a link or a special file"


def write_shard(path: str, output: IO[bytes], members: Sequence[Member], dropped: Set[str | int]) -> None:
    """Copy the byte ranges of the `members` whose names are not in `dropped`, with the compression of `path`."""
    with _open_decompressed(path) as (reader, compression), CODECS[compression](output, "wb") as writer:
        byte_count = 0
        for member in members:
            start, end = member.span
            # The bytes between two members are a pax global header, or the padding between joined archives.
            between = b"".join(reader.read_until(start)).lstrip(b"\0")
            byte_count += writer.write(between)
            if member.name in dropped:
                reader.seek(end)
            else:
                byte_count += sum(map(writer.write, reader.read_until(end)))
        end_marker_bytes = 2 * tarfile.BLOCKSIZE
        writer.write(bytes(end_marker_bytes + -(byte_count + end_marker_bytes) % tarfile.RECORDSIZE))


@contextmanager
def _open_decompressed(path: str) -> Iterator[tuple[Any, str | None]]:
    with open_stream(path) as stream:
        header = stream.peek(HEADER_BYTES)
        matches = (name for name, signature in COMPRESSION_SIGNATURES.items() if header.startswith(signature))
        compression = None if TAR_SIGNATURE.match(header) else next(matches, None)
        with CODECS[compression](stream, "rb") as decompressed:
            yield _ForwardReader(decompressed), compression
