"""The CRC-32 at the end of a detector file."""

import os
import zlib
from typing import IO

CHECKSUM_KEY = "a4d.crc32"
CHECKSUM_DIGITS = 8
CHUNK_BYTES = 1 << 18


def compute_checksum(file: IO[bytes]) -> str:
    """Return the CRC-32, in hex, of all but the last CHECKSUM_DIGITS bytes, which store the checksum."""
    remaining = file.seek(0, os.SEEK_END) - CHECKSUM_DIGITS
    file.seek(0)
    crc = 0
    while chunk := file.read(min(remaining, CHUNK_BYTES)):
        crc = zlib.crc32(chunk, crc)
        remaining -= len(chunk)
    return f"{crc:08x}"
