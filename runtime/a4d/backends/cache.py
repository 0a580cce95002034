"""The disk cache of compiled engines and kernels. Each entry is checksummed, and the cache's size is bounded."""

import hashlib
import os
from contextlib import suppress

from a4d.errors import A4dError, logger
from a4d.storage import get_cache_directory, write_atomically

DIRECTORY_NAME = "engines"
MAX_CACHE_BYTES = 1_000_000_000
DIGEST_BYTES = 32


def load_entry(name: str) -> bytes | None:
    """Return the entry, or None if it is absent or damaged."""
    try:
        stored = (path := get_cache_directory(DIRECTORY_NAME) / name).read_bytes()
    except OSError:
        return None
    content = stored[DIGEST_BYTES:]
    if _compute_digest(name, content) != stored[:DIGEST_BYTES]:
        logger.warning("%s: checksum mismatch; rebuilding it", path)
        return None
    with suppress(OSError):
        os.utime(path)  # marks it as recently used
    return content


def store_entry(name: str, content: bytes) -> None:
    """Save the entry, and delete the least recently used others that exceed the bound. A failure is only logged."""
    try:
        directory = get_cache_directory(DIRECTORY_NAME)
        write_atomically(directory / name, _compute_digest(name, content), content)
        total = len(content)
        for path in sorted(directory.iterdir(), key=lambda path: path.stat().st_mtime, reverse=True):
            if path.name != name and (total := total + path.stat().st_size) > MAX_CACHE_BYTES:
                path.unlink()
    except (A4dError, OSError) as error:
        logger.warning("cannot cache %s: %s", name, error)


def delete_entry(name: str) -> None:
    with suppress(OSError):
        (get_cache_directory(DIRECTORY_NAME) / name).unlink()


def _compute_digest(name: str, content: bytes) -> bytes:
    (digest := hashlib.sha256(name.encode())).update(content)
    return digest.digest()
