"""Loads images ahead of inference: in order, and in bounded memory."""

import os
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sized
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import numpy as np

from a4d.errors import ImageError
from a4d.image.decode import Source

Loaded = TypeVar("Loaded")
MAX_BATCH_DELAY_SECONDS = 0.01


def load_batches(
    sources: Iterable[Source],
    load: Callable[[Source], Loaded],
    batch_size: int,
    threads: int,
    finish: Callable[[Loaded], Loaded] | None = None,
) -> Generator[list[Loaded | ImageError], None, None]:
    """Yield batches of `load` results, with an ImageError for each unreadable image. The next batch loads meanwhile.

    `finish` is then applied to each result, on the same threads.

    A slow iterator, such as a camera, gets smaller batches, so that no image waits for later ones. If `sources` raises,
    the images before that are yielded first.
    """

    def try_load(source: Source) -> Loaded | ImageError:
        try:
            return load(source)
        except ImageError as error:
            return ImageError(str(error))  # the original's traceback would keep the decoded image alive

    def load_and_finish(source: Source) -> Loaded | ImageError:
        loaded = try_load(source)
        return loaded if finish is None or isinstance(loaded, ImageError) else finish(loaded)

    def submit_source(source: Source) -> Loaded | ImageError | Future[Loaded | ImageError]:
        # The caller may overwrite or close a source once the iterator advances, unless a container holds them all.
        if holds_arrays or isinstance(source, str | bytes | os.PathLike):
            return pool.submit(load_and_finish, source)
        loaded = try_load(source)
        return loaded if finish is None or isinstance(loaded, ImageError) else pool.submit(finish, loaded)

    def take_batch() -> list[Loaded | ImageError]:
        items = [pending.popleft() for _ in range(min(batch_size, len(pending)))]
        return [item.result() if isinstance(item, Future) else item for item in items]

    def drain_pending() -> Iterator[list[Loaded | ImageError]]:
        while pending:
            yield take_batch()

    pending: deque[Loaded | ImageError | Future[Loaded | ImageError]] = deque()
    iterator, may_be_live, delay = iter(sources), not isinstance(sources, Sized), 0.0
    holds_arrays = _is_array_container(sources)
    pool = ThreadPoolExecutor(threads, "a4d-decode")
    try:
        while True:
            start = time.monotonic()
            try:
                source = next(iterator)
            except Exception as error:
                yield from drain_pending()
                if isinstance(error, StopIteration):
                    return
                raise
            pending.append(submit_source(source))
            delay += time.monotonic() - start
            if may_be_live and delay >= MAX_BATCH_DELAY_SECONDS:
                delay = 0.0
                yield from drain_pending()
            elif len(pending) >= batch_size + max(batch_size, 2 * threads):
                delay = 0.0
                yield take_batch()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _is_array_container(sources: Iterable[Source]) -> bool:
    if isinstance(sources, list | tuple):
        return all(isinstance(source, np.ndarray) for source in sources)
    return isinstance(sources, np.ndarray)
