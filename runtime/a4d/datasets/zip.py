"""Streams zip shards, and copies them without some members.

`zipfile.ZipFile` keeps every directory entry in memory, and reads nothing from a truncated file. So this module walks
the records itself, as PKWARE's APPNOTE section 4.3 lays them out, and leaves the members' data to `zipfile`.
"""

import os
import shutil
import stat
import struct
import zlib
from collections.abc import Generator, Iterator, Sequence, Set
from copy import copy
from itertools import islice
from typing import IO, Any
from zipfile import ZIP_DEFLATED, ZIP_STORED, BadZipFile, ZipExtFile, ZipFile, ZipInfo

from a4d.datasets.captions import is_caption_table, remove_caption_rows
from a4d.datasets.kinds import Kind, classify_name
from a4d.datasets.locations import BUFFER_BYTES, open_file
from a4d.datasets.members import EMPTY_NAME, Member, TruncatedMemberError, read_member_content

LOCAL_SIGNATURE, DIRECTORY_SIGNATURE, DESCRIPTOR_SIGNATURE = b"PK\3\4", b"PK\1\2", b"PK\7\x08"
END_SIGNATURE, END64_SIGNATURE = b"PK\5\6", b"PK\6\6"
# Flags, method, time, date, CRC-32, compressed size, size, name length and extra length, which both headers hold.
COMMON_FIELDS = "4H3L2H"
LOCAL_HEADER = struct.Struct(f"<4s2x{COMMON_FIELDS}")
DIRECTORY_HEADER = struct.Struct(f"<4sxB2x{COMMON_FIELDS}H4x2L")  # also system; comment length, attributes, offset
END_RECORD = struct.Struct("<10xH2L2x")  # the directory's entry count, size and offset
END64_RECORD = struct.Struct("<32x3Q20x")  # the same, and then the locator
MAX_COMMENT_BYTES, ZIP64_MARKER, ZIP64_EXTRA_ID = 0xFFFF, 0xFFFFFFFF, 1
ENCRYPTED_FLAG, DESCRIPTOR_FLAG = 1, 8


def read_members(path: str, max_bytes: int) -> Generator[Member, None, None]:
    with open_file(path) as file:
        for info in _read_entries(path):
            try:
                if stat.S_ISLNK(info.external_attr >> 16) and classify_name(info.filename) is not Kind.OTHER:
                    member = Member(info.filename, error="not scored: it is a link")
                elif info.filename.endswith("/") and not info.file_size:
                    member = Member(info.filename)
                else:
                    read = _open_entry(file, info).read
                    member = Member(info.filename, *read_member_content(info.filename, info.file_size, read, max_bytes))
            except (BadZipFile, zlib.error, EOFError) as error:  # the other entries are independent of this one
                member = Member(info.filename, error=f"cannot read it: {str(error) or 'the zip is truncated'}")
            yield member


def write_shard(path: str, output: IO[bytes], members: Sequence[Member], dropped: Set[str | int]) -> None:
    """Copy the `members` whose names are not in `dropped`, each with its date, attributes and compression method."""
    with open_file(path) as file, ZipFile(output, "w") as archive:
        for info in islice(_read_entries(path), len(members)):
            if info.filename in dropped:
                continue
            source = _open_entry(file, info)
            with archive.open(copy(info), "w") as target:
                if is_caption_table(info.filename):
                    target.writelines(remove_caption_rows(info.filename, source, dropped))
                else:
                    shutil.copyfileobj(source, target)


def _open_entry(file: Any, info: ZipInfo) -> Any:
    if info.flag_bits & ENCRYPTED_FLAG:
        raise BadZipFile("it is encrypted")
    if info.compress_type not in (ZIP_STORED, ZIP_DEFLATED):  # zipfile inflates the others without a bound
        raise BadZipFile(f"compression method {info.compress_type} is not supported; use deflate or none")
    file.seek(info.header_offset)
    signature, *_, name_length, extra_length = _read_record(file, LOCAL_HEADER)
    if signature != LOCAL_SIGNATURE:
        raise BadZipFile("its header is corrupt")
    file.seek(name_length + extra_length, os.SEEK_CUR)
    return ZipExtFile(file, "r", info)


def _read_entries(path: str) -> Iterator[ZipInfo]:
    with open_file(path) as file:  # a second handle, so that the directory and the data each keep their buffer
        if (directory := _find_directory(file)) is None:
            yield from _recover_entries(file)
            raise BadZipFile("the zip is truncated or corrupt: it has no central directory")
        start, end, entry_count, prefix_bytes = directory
        file.seek(start)
        while file.tell() < end:
            signature, system, *fields, comment_length, attributes, offset = _read_record(file, DIRECTORY_HEADER)
            if signature != DIRECTORY_SIGNATURE:
                raise BadZipFile("the zip's central directory is corrupt")
            info = _read_entry_info(file, fields, offset)
            info.create_system, info.external_attr, info.comment = system, attributes, file.read(comment_length)
            info.header_offset += prefix_bytes
            yield info
            entry_count -= 1
        if entry_count > 0:  # without ZIP64, the count may have overflowed, and so be too low
            raise BadZipFile("the zip's central directory is corrupt")


def _find_directory(file: Any) -> tuple[int, int, int, int] | None:
    """Return the central directory's start, end and entry count, and the number of bytes that precede the archive."""
    tail_start = max(file.seek(0, os.SEEK_END) - MAX_COMMENT_BYTES - END_RECORD.size - END64_RECORD.size, 0)
    file.seek(tail_start)
    tail = file.read()
    if (end := tail.rfind(END_SIGNATURE, 0, max(len(tail) - END_RECORD.size + len(END_SIGNATURE), 0))) < 0:
        return None
    entry_count, size, offset = END_RECORD.unpack_from(tail, end)
    if end >= END64_RECORD.size and tail.startswith(END64_SIGNATURE, end - END64_RECORD.size):
        end -= END64_RECORD.size
        entry_count, size, offset = END64_RECORD.unpack_from(tail, end)
    start = tail_start + end - size
    file.seek(0)
    if start < offset or (start > offset and file.read(4) == LOCAL_SIGNATURE):  # the record is an inner zip's
        return None
    return start, start + size, entry_count, start - offset


def _recover_entries(file: Any) -> Iterator[ZipInfo]:
    """Yield the entries of a file without a central directory, from their local headers."""
    file_size = file.seek(0, os.SEEK_END)
    file.seek(0)
    while len(header := file.read(LOCAL_HEADER.size)) == LOCAL_HEADER.size and header.startswith(LOCAL_SIGNATURE):
        info = _read_entry_info(file, LOCAL_HEADER.unpack(header)[1:], file.tell() - LOCAL_HEADER.size)
        if info.flag_bits & DESCRIPTOR_FLAG:
            is_intact = info.compress_type == ZIP_DEFLATED and _read_descriptor(file, info)
        else:
            is_intact = file.seek(info.compress_size, os.SEEK_CUR) <= file_size
        if not is_intact:
            raise TruncatedMemberError(info.filename, "the zip is truncated")
        yield info


def _read_descriptor(file: Any, info: ZipInfo) -> bool:
    """Fill in the sizes and CRC-32 that a streaming writer stores after the data. Return whether they are intact."""
    start, inflater, info.file_size = file.tell(), zlib.decompressobj(-zlib.MAX_WBITS), 0
    while not inflater.eof:
        if not (chunk := inflater.unconsumed_tail or file.read(1 << 14)):
            return False
        info.file_size += len(inflater.decompress(chunk, BUFFER_BYTES))
    info.compress_size = file.seek(-len(inflater.unused_data), os.SEEK_CUR) - start
    descriptor = file.read(28)
    info.CRC = int.from_bytes(descriptor.removeprefix(DESCRIPTOR_SIGNATURE)[:4], "little")
    file.seek(start + info.compress_size + max(descriptor.find(LOCAL_SIGNATURE, 12), 0))
    return len(descriptor) >= 12


def _read_entry_info(file: Any, fields: Sequence[int], offset: int) -> ZipInfo:
    flags, method, time, date, crc, compressed_size, size, name_length, extra_length = fields
    encoded_name, extra = file.read(name_length), file.read(extra_length)
    try:
        name = encoded_name.decode()
    except UnicodeDecodeError:
        name = encoded_name.decode("cp437")
    while len(extra) >= 4 and int.from_bytes(extra[:2], "little") != ZIP64_EXTRA_ID:
        extra = extra[4 + int.from_bytes(extra[2:4], "little") :]
    wide_values = (int.from_bytes(extra[start : start + 8], "little") for start in (4, 12, 20))
    info = ZipInfo(name, ((date >> 9) + 1980, date >> 5 & 15, date & 31, time >> 11, time >> 5 & 63, (time & 31) * 2))
    info.filename = info.filename or EMPTY_NAME
    info.flag_bits, info.compress_type, info.CRC = flags, method, crc
    info.file_size, info.compress_size, info.header_offset = (
        next(wide_values) if value == ZIP64_MARKER else value for value in (size, compressed_size, offset)
    )
    return info


def _read_record(file: Any, layout: struct.Struct) -> tuple[Any, ...]:
    if len(content := file.read(layout.size)) < layout.size:
        raise BadZipFile("the zip is truncated")
    return layout.unpack(content)
