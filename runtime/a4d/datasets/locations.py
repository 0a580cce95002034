"""Opens local files, and URLs through fsspec."""

import io
import os
import stat
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from a4d.errors import ImageError, format_error, format_install_hint
from a4d.scan import is_url

BUFFER_BYTES = 1 << 20
REMOTE_BLOCK_BYTES = 8 << 20
# File systems name an object's content hash or modification time differently.
VERSION_KEYS = ("ETag", "etag", "blob_id", "Last-Modified", "mtime")


class _RemoteStream(io.RawIOBase):
    """Lets BufferedReader wrap an fsspec file, whose reads may be short."""

    def __init__(self, file: Any) -> None:
        self._file = file

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        content = self._file.read(len(buffer))
        buffer[: len(content)] = content
        return len(content)


@contextmanager
def open_file(path: str) -> Iterator[Any]:
    """Open `path` for random access. An HTTP server must support range requests."""
    if is_url(path):
        file_system, name = _resolve_url(path)
        with file_system.open(name, "rb", block_size=REMOTE_BLOCK_BYTES) as file:
            yield file
    elif not stat.S_ISREG(Path(path).stat().st_mode):  # opening a pipe would block indefinitely
        raise ImageError("not a regular file")
    else:
        with Path(path).open("rb", buffering=BUFFER_BYTES) as file:
            yield file


@contextmanager
def open_stream(path: str) -> Iterator[io.BufferedReader]:
    """Open `path` for sequential reading, which takes a single HTTP request."""
    if _is_http(path):
        file_system, name = _resolve_url(path)
        with file_system.open(name, "rb", block_size=0) as file:
            yield io.BufferedReader(_RemoteStream(file), BUFFER_BYTES)
    else:
        with open_file(path) as file:
            yield io.BufferedReader(_RemoteStream(file), BUFFER_BYTES) if is_url(path) else file


def read_prefix(path: str, byte_count: int) -> bytes:
    if is_url(path) and not _is_http(path):
        file_system, name = _resolve_url(path)
        with file_system.open(name, "rb", cache_type="none") as file:
            return file.read(byte_count)
    with open_stream(path) if is_url(path) else open(path, "rb") as file:  # noqa: PTH123 - faster for each small file
        return file.read(byte_count)


def list_url(url: str) -> list[tuple[str, str]]:
    """Return the URL and the version of each object that `url` names: one object, a prefix, or a `*` pattern."""
    file_system, name = _resolve_url(url)
    if _is_http(url):  # fsspec would list the links of a web page
        return [(url, read_version(url))]
    if "*" in name:
        objects = file_system.glob(name, detail=True)
    elif (info := file_system.info(name))["type"] == "directory":
        objects = file_system.find(name, detail=True)
    else:
        return [(url, _format_remote_version(info))]
    scheme = url.partition("://")[0]
    return [
        (f"{scheme}://{key}", _format_remote_version(info))
        for key, info in sorted(objects.items())
        if info["type"] != "directory" and not key.endswith("/")
    ]


def read_version(path: str) -> str:
    """Return a string that changes when the file does: its size, and its modification time or ETag."""
    if not is_url(path):
        return format_local_version(Path(path).stat())
    file_system, name = _resolve_url(path)
    return _format_remote_version(file_system.info(name))


def format_local_version(status: os.stat_result) -> str:
    return f"{status.st_size}:{status.st_mtime_ns}"


def get_file_path(path: str) -> str:
    """Return a local path unchanged, and a URL as `/host/path`, without its query."""
    if _is_http(path):
        parts = urlsplit(path)
        return f"/{parts.hostname}{unquote(parts.path)}"
    return "/" + path.partition("://")[2].lstrip("/") if is_url(path) else path


def resolve_path(path: str, working_directory: str) -> str:
    return path if is_url(path) else os.path.join(working_directory, path)  # noqa: PTH118 - keeps the spelling


def describe_read_error(error: Exception) -> str:
    if isinstance(error, ImageError):
        return str(error)
    if isinstance(error, ModuleNotFoundError):
        return f"reading it needs {error.name}; {format_install_hint('datasets')}"
    if isinstance(error, FileNotFoundError):  # fsspec's message is only the path, also if a connection failed
        return f"cannot read it: {format_error(error.__cause__) if error.__cause__ else 'no such file or directory'}"
    return f"cannot read it: {format_error(error)}"


def _resolve_url(url: str) -> tuple[Any, str]:
    from fsspec.core import url_to_fs

    if _is_http(url):
        from aiohttp import ClientTimeout

        # aiohttp's default timeout bounds the whole download, and a shard may stream for hours.
        return url_to_fs(url, client_kwargs={"timeout": ClientTimeout(sock_connect=30, sock_read=300)})
    return url_to_fs(url, use_listings_cache=False)


def _is_http(path: str) -> bool:
    return path.startswith(("http://", "https://"))


def _format_remote_version(info: Mapping[str, Any]) -> str:
    tag = next((str(info[key]) for key in VERSION_KEYS if info.get(key)), "")
    return f"{info.get('size')}:" + tag.strip('"')
