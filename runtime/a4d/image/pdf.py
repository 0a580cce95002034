"""Reads a PDF's frames: each page as rendered, and each embedded image at its own resolution.

PDFium is not thread-safe and cannot be interrupted, so it runs in worker processes, which `pdf_worker.py` implements.
"""

import atexit
import json
import os
import subprocess
import sys
from collections import defaultdict
from collections.abc import Generator, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from a4d.errors import ImageError, format_install_hint
from a4d.image.arrays import Pixels
from a4d.image.limits import Admission, Limits, Size

PDF_SIGNATURE, END_MARKER = b"%PDF-", b"%%EOF"
END_MARKER_RANGE = 1024  # the bytes at the end of a file in which viewers accept the marker
SCORING_DPI = 100
WORKER_SCRIPT = Path(__file__).with_name("pdf_worker.py")
TIMEOUT_EXIT_STATUS = 1  # of faulthandler's watchdog


class _Worker:
    """One PDFium process. Each message in either direction is a line of JSON, followed by any binary payload."""

    def __init__(self) -> None:
        self.has_job = False
        command = [sys.executable, "-P", str(WORKER_SCRIPT)]
        self._process: Any = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, start_new_session=True
        )

    def is_running(self) -> bool:
        return self._process.poll() is None

    def send_job(self, content: bytes, limits: Limits, options: dict[str, Any]) -> None:
        self._limits, self.has_job = limits, True
        with suppress(BrokenPipeError):  # the next read reports the worker's exit
            header = json.dumps(asdict(limits) | options | {"byte_count": len(content)})
            self._process.stdin.writelines([header.encode(), b"\n", content])
            self._process.stdin.flush()

    def read_message(self) -> dict[str, Any]:
        if not (line := self._process.stdout.readline()):
            raise self._build_exit_error()
        message = json.loads(line)
        self.has_job = bool(message) and "error" not in message
        if "error" in message:
            raise ImageError(message["error"])
        return message

    def read_pixels(self, size: Size, channel_count: int) -> Pixels:
        pixels = np.empty((size[1], size[0], channel_count), np.uint8)
        if self._process.stdout.readinto(pixels.data.cast("B")) != pixels.size:
            raise self._build_exit_error()
        return pixels

    def stop(self) -> None:
        with suppress(BrokenPipeError), self._process:
            self._process.kill()

    def _build_exit_error(self) -> ImageError:
        if (status := self._process.wait()) == TIMEOUT_EXIT_STATUS:
            return ImageError(f"rendering the PDF exceeds the limit max_pdf_seconds={self._limits.max_pdf_seconds}")
        return ImageError(f"the PDF is malformed, or needs too much memory: PDFium exited with status {status}")


# By process id, so that a forked child never uses its parent's workers.
_idle_workers: defaultdict[int, list[_Worker]] = defaultdict(list)


def read_pdf_frames(
    content: bytes, keep_alpha: bool, admission: Admission, *, dpi: int = SCORING_DPI, pages_only: bool = False
) -> Generator[Pixels, None, None]:
    """Yield each page at `dpi`, followed by the images that first appear on it. Any failure is an `ImageError`."""
    if find_spec("pypdfium2") is None:
        raise ImageError(f"it is a PDF, which needs pypdfium2; {format_install_hint('pdf')}")
    if END_MARKER not in content.rstrip(b"\0 \r\n")[-END_MARKER_RANGE:]:  # PDFium would render what remains
        raise ImageError("the PDF is truncated or malformed: it does not end with %%EOF")
    with _borrow_worker() as worker:
        worker.send_job(content, admission.limits, {"dpi": dpi, "keep_alpha": keep_alpha, "pages_only": pages_only})
        sizes = [(width, height) for width, height in worker.read_message()["page_sizes"]]
        admission.check_frames(sizes)
        while frame := worker.read_message():
            size = frame["width"], frame["height"]
            if not frame["is_page"]:
                sizes.append(size)
                admission.check_frames(sizes)
            with admission.reserve_frames([size]):
                yield worker.read_pixels(size, frame["channel_count"])


@contextmanager
def _borrow_worker() -> Iterator[_Worker]:
    """A worker is reused only if its job ended, with the last frame or with an error message."""
    idle = _idle_workers[os.getpid()]
    try:
        while not (worker := idle.pop()).is_running():
            worker.stop()
    except IndexError:
        worker = _Worker()
    try:
        yield worker
    finally:
        if worker.has_job:
            worker.stop()
        else:
            idle.append(worker)


@atexit.register
def _stop_idle_workers() -> None:
    for worker in _idle_workers.pop(os.getpid(), []):
        worker.stop()
