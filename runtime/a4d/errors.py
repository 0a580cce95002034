"""The logger and the exception types. Each message is one line that names the cause and any remedy."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

logger = logging.getLogger("a4d")


class A4dError(Exception):
    """The base class of a4d's own exceptions. An invalid argument raises the built-in `ValueError` instead."""


class ImageError(A4dError):
    """An image could not be scored. It must not be treated as clean."""


class DetectorFileError(A4dError):
    """A detector file or engine is missing, corrupt, not made by a4d, or too new."""


class BackendError(A4dError):
    """A backend cannot run the detector file, or computes wrong results."""


class BackendUnavailableError(BackendError):
    """A backend's packages are not installed, or the machine has no device for it."""


class OverloadedError(A4dError):
    """The queue of `score_async` already holds `max_queue` images."""


@contextmanager
def translate_memory_error() -> Iterator[None]:
    """Fail only the image that needs the memory, so that a scan continues with the next."""
    try:
        yield
    except MemoryError:
        raise ImageError("not enough memory to score it; use fewer threads, or a smaller image") from None


def detach_image_error(error: BaseException) -> BaseException:
    """Return an `ImageError` without its traceback, which would keep the decoded image alive."""
    return ImageError(str(error)) if isinstance(error, ImageError) else error


def format_error(error: BaseException) -> str:
    """Return another library's error message as one line of at most 300 characters."""
    if isinstance(error, OSError) and error.strerror:
        return error.strerror.lower()
    return " ".join(str(error).split())[:300] or type(error).__name__


def format_install_hint(extra: str) -> str:
    return f'run `pip install ".[{extra}]"` in a clone of a4d'
