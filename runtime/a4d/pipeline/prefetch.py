"""Keeps a bounded number of images in progress, and yields their outcomes in order."""

import contextvars
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import closing
from itertools import islice
from queue import SimpleQueue
from typing import Any, TypeVar

from a4d.errors import ImageError, detach_image_error, translate_memory_error
from a4d.image.sources import Source, mark_borrowed

Outcome = TypeVar("Outcome")
# An iterator that takes longer to yield is a live source. A faster one never runs at the same time as its consumer.
LIVE_SOURCE_SECONDS = 0.01
CLOSE_TIMEOUT_SECONDS = 0.2  # for a read in progress, so that the caller can then release a camera


def collect_in_order(
    futures: Iterator[Future[Outcome]], window: int, may_block: bool = False
) -> Generator[Outcome | ImageError, None, None]:
    """Yield each future's result or `ImageError`, while advancing `futures` at most `window` items ahead.

    With `may_block`, another thread advances `futures`, so that no outcome waits for a later item. If `futures` raises,
    the earlier outcomes are yielded first.
    """
    requests: SimpleQueue[Future[Any] | None] = SimpleQueue()
    pending: deque[Future[Future[Outcome] | None]] = deque()

    def advance(request: Future[Any]) -> None:
        if request.set_running_or_notify_cancel():
            _resolve_future(request, next, futures, None)

    def serve_requests() -> None:
        while request := requests.get():
            advance(request)

    def request_item() -> None:
        request: Future[Any] = Future()
        pending.append(request)
        (requests.put if may_block else advance)(request)

    if may_block:  # A daemon, since the iterator may never return.
        context = contextvars.copy_context()
        threading.Thread(target=context.run, args=[serve_requests], name="a4d-source", daemon=True).start()
    try:
        for _ in range(window):
            request_item()
        is_live = False
        while future := pending[0].result():
            error = future.exception()
            pending.popleft()
            if pending and not pending[-1].done():
                is_live = bool(wait([pending[-1]], 0 if is_live else LIVE_SOURCE_SECONDS).not_done)
            yield error if isinstance(error, ImageError) else future.result()
            request_item()
    finally:
        requests.put(None)
        for request in reversed(pending):
            request.cancel()
            request.add_done_callback(_cancel_item)
        if may_block:
            wait([request for request in pending if request.running()], CLOSE_TIMEOUT_SECONDS)


def load_batches(
    sources: Iterable[Source], load: Callable[[Source], Outcome], batch_size: int, threads: int
) -> Generator[list[Outcome | ImageError], None, None]:
    """Yield batches of `load` results, with an ImageError for each unreadable image. The next batch loads meanwhile."""

    def submit_source(source: Source, is_borrowed: bool) -> Future[Outcome]:
        future: Future[Outcome] = Future()
        if is_borrowed:
            _resolve_future(future, load_source, source)
        return future if is_borrowed else pool.submit(load_source, source)

    load_source, pool = translate_memory_error()(load), ThreadPoolExecutor(threads, "a4d-decode")
    futures = (submit_source(*entry) for entry in mark_borrowed(sources))
    with pool, closing(collect_in_order(futures, max(batch_size, 2 * threads))) as outcomes:
        while batch := list(islice(outcomes, batch_size)):
            yield batch


def _resolve_future(future: Future[Any], function: Callable[..., Any], *arguments: Any) -> None:
    try:
        future.set_result(function(*arguments))
    except KeyboardInterrupt as error:
        future.set_exception(error)
        if threading.current_thread() is threading.main_thread():
            raise
    except BaseException as error:
        future.set_exception(detach_image_error(error))


def _cancel_item(request: Future[Any]) -> None:
    if not request.cancelled() and not request.exception() and request.result():
        request.result().cancel()
