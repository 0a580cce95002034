"""Scores files, shards and videos, and yields one row for each image."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, groupby, islice
from pathlib import Path
from typing import TypeVar

from a4d.datasets.images import NamedImage, read_images
from a4d.datasets.inputs import InputFile
from a4d.datasets.kinds import SHARD_KINDS
from a4d.datasets.rows import Row
from a4d.detector import Detector
from a4d.errors import ImageError
from a4d.result import Result
from a4d.scan import is_url

T = TypeVar("T")
MAX_PENDING_BYTES = 256 << 20  # of members that were read and not yet scored


def score_files(
    detector: Detector,
    files: Iterable[InputFile],
    frame_step: int = 1,
    figure_directory: Path | None = None,
    skip_count: int = 0,
) -> Iterator[Row]:
    """Score every image of a data set.

    Args:
        detector: An open detector.
        files: What `list_files` returns.
        frame_step: Score every `frame_step`-th frame of a video.
        figure_directory: If set, a figure that explains each still image is written there.
        skip_count: The number of leading rows of the first file to omit, because an earlier scan produced them.

    Returns:
        The rows, in order. Whatever may hold an image and was not scored gets a row whose result has an `error`.

    Raises:
        BackendError: Inference failed.
    """
    for (is_video, is_streamed), group in groupby((file for file in files if file.has_rows), _get_reading_mode):
        if is_video:
            rows = chain.from_iterable(_score_video(detector, file.path, frame_step) for file in group)
            yield from _skip_leading(rows, skip_count, lambda row: row.frame is not None)
        else:
            images = read_images(group, detector.limits.max_bytes)
            images = _skip_leading(images, skip_count, lambda image: image.member is not None)
            for image, result in (_score_stream if is_streamed else _score_list)(detector, images):
                yield _build_row(detector, image, result, figure_directory)
        skip_count = 0


def _get_reading_mode(file: InputFile) -> tuple[bool, bool]:
    """Return whether `file` is scored as a video, and whether its images arrive as a stream of bytes."""
    return file.is_scored_as_video, file.kind in SHARD_KINDS or is_url(file.path)


def _skip_leading(items: Iterator[T], skip_count: int, is_readable: Callable[[T], bool]) -> Iterator[T]:
    """If the first file now fails before `skip_count` items, its error is kept and no other file loses a row."""
    for item in islice(items, skip_count):
        if not is_readable(item):
            yield item
            break
    yield from items


def _score_list(detector: Detector, images: Iterator[NamedImage]) -> Iterator[tuple[NamedImage, Result]]:
    """`score_many` takes a list without the reader thread that a stream needs."""
    listed = list(images)
    return zip(listed, detector.score_many([image.source for image in listed]), strict=True)


def _score_stream(detector: Detector, images: Iterator[NamedImage]) -> Iterator[tuple[NamedImage, Result]]:
    """`score_many` bounds the number of images that it reads ahead. Restarting it bounds their bytes too."""
    pending: deque[NamedImage] = deque()
    read_bytes = scored_bytes = 0  # two counters, because `generate_sources` runs on another thread

    def generate_sources(first: NamedImage) -> Iterator[str | bytes]:
        nonlocal read_bytes
        for image in chain([first], images):
            pending.append(image)
            read_bytes += len(image.source)
            yield image.source
            if read_bytes - scored_bytes > MAX_PENDING_BYTES:
                return

    for first in images:
        for result in detector.score_many(generate_sources(first)):
            scored_bytes += len(pending[0].source)
            yield pending.popleft(), result


def _build_row(detector: Detector, image: NamedImage, result: Result, figure_directory: Path | None) -> Row:
    if image.error is not None:
        result = Result(error=image.error)
    figure = str(_write_figure(detector, image, figure_directory)) if figure_directory and not result.error else None
    return Row(image.path, result, image.member, image.column, image.checksum, figure=figure)


def _write_figure(detector: Detector, image: NamedImage, figure_directory: Path) -> Path:
    from a4d.explain import write_explanation  # slow to import

    # The checksum separates members that have the same name.
    name = image.path if image.member is None else f"{image.path}/{image.checksum}/{image.column}/{image.member}"
    return write_explanation(detector, image.source, name, figure_directory)


def _score_video(detector: Detector, path: str, frame_step: int) -> Iterator[Row]:
    try:
        for frame in detector.score_video(path, frame_step):
            yield Row(path, frame.result, frame=frame.index, timestamp=frame.timestamp)
    except ImageError as error:
        yield Row(path, Result(error=str(error)))
