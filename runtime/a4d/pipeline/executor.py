"""Schedules images: it decodes each on a thread pool, and scores it on that thread."""

import threading
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import partial
from typing import Any

from a4d.backends import Backend, BackendConfig
from a4d.backends.handle import BackendHandle
from a4d.errors import A4dError, ImageError, OverloadedError, detach_image_error, translate_memory_error
from a4d.image.arrays import check_channel_order, is_array, to_rgb_array
from a4d.image.decode import is_expensive
from a4d.image.limits import Admission, Limits
from a4d.image.sources import resolve_source
from a4d.image.views import View, read_views
from a4d.model.metadata import Metadata
from a4d.pipeline.parallel_map import map_in_parallel
from a4d.pipeline.scorer import LoadedImage, Scorer
from a4d.result import Result


@dataclass(frozen=True)
class ExecutorConfig:
    backend_name: str
    backend_config: BackendConfig
    metadata: Metadata  # with the caller's false-alarm rate
    limits: Limits
    batch_size: int
    max_wait: float
    max_queue: int


class Queue(Enum):
    """Where an image is counted. `max_queue` bounds the first two, and a job's header decides between them."""

    CHEAP = auto()
    EXPENSIVE = auto()
    BULK = auto()  # of `score_many`, which bounds its own images
    CALLER = auto()  # on the calling thread


@dataclass(eq=False)
class Job:
    """One image. Its future stays pending until it is done, so that it can be cancelled between two views."""

    source: Any
    channel_order: str = "rgb"
    queue: Queue = Queue.CHEAP
    is_borrowed: bool = False  # whether the caller may overwrite or close `source` once `submit` returns
    needs_view: bool = False  # whether the caller reads `loaded`, which a GPU's own preprocessing does not set
    loaded: LoadedImage | None = None
    future: Future[Result] = field(default_factory=Future)

    def __post_init__(self) -> None:
        check_channel_order(self.channel_order)

    def raise_if_cancelled(self) -> None:
        if self.future.cancelled():
            raise CancelledError


class Executor:
    """All of a detector's threads and backend instances in one process. Without `backend`, it opens one on first use.

    Cheap images have their own threads, so they never wait for expensive ones.
    """

    def __init__(self, config: ExecutorConfig, backend: Backend | None = None) -> None:
        self._config, self._admission, threads = config, Admission(config.limits), config.backend_config.threads
        self._condition, self._is_closed = threading.Condition(), False
        self._queue_lengths: Counter[Queue] = Counter()
        # One more than the cores, which stay busy while a thread waits for the interpreter or for a file.
        self._cheap_pool = ThreadPoolExecutor(threads + 1, "a4d-cheap")
        self._bulk_pool = ThreadPoolExecutor(threads, "a4d-bulk")
        self._pools = [self._cheap_pool, self._bulk_pool]
        self._parallel_scorer = self._serial_scorer = self._build_scorer(config.backend_config, backend)
        if threads > 1:
            self._pools.append(strip_pool := ThreadPoolExecutor(threads - 1, "a4d-strip"))
            self._parallel_scorer.map_strips = partial(map_in_parallel, strip_pool)
            self._serial_scorer = self._build_serial_scorer()

    @property
    def concurrency(self) -> int:
        """The number of images in progress that keeps every thread busy."""
        return 4 * self._config.backend_config.threads

    def submit(self, job: Job) -> Future[Result]:
        """Queue `job`. Its future raises `ImageError` if the image cannot be scored."""
        with self._condition:
            self._admit(job.queue)
            if job.queue is Queue.CHEAP:
                self._start_step(self._cheap_pool, self._route_job, job)
            elif not job.is_borrowed:
                self._start_step(self._bulk_pool, self._process_job, job)
        if job.is_borrowed:
            self._run_step(self._load_borrowed_job, job)
        return job.future

    def run(self, job: Job) -> Result:
        """Score `job` on the calling thread, which saves two thread switches."""
        with self.borrow_scorer() as scorer:
            return (self._load(job, scorer) or self._score_loaded(job, scorer)).raise_on_error()

    def load(self, job: Job) -> LoadedImage:
        """Decode `job` on the calling thread, and return its most suspicious view."""
        with self.borrow_scorer() as scorer:
            return self._select_view(job, scorer)

    def score_frames(self, frames: Any, channel_order: str) -> list[Result] | None:
        """Score a batch with the backend's own preprocessing, or return None if it has none for `frames`."""
        with self.borrow_scorer() as scorer:
            return scorer.score_frames_on_gpu(frames, channel_order, self._admission)

    @contextmanager
    def borrow_scorer(self) -> Iterator[Scorer]:
        """Yield the scorer for work on the calling thread."""
        with self._condition:
            self._admit(Queue.CALLER)
        try:
            with translate_memory_error():
                yield self._select_scorer(Queue.CALLER)
        finally:
            self._release(Queue.CALLER)

    def close(self) -> None:
        """Finish every accepted job, then release the backend."""
        with self._condition:
            self._is_closed = True
            self._condition.wait_for(lambda: not self._queue_lengths.total())
        for pool in self._pools:
            pool.shutdown(wait=False)
        for scorer in (self._parallel_scorer, self._serial_scorer):
            scorer.handle.close()

    def _build_scorer(self, backend_config: BackendConfig, backend: Backend | None = None) -> Scorer:
        handle = BackendHandle(self._config.backend_name, backend_config, backend)
        return Scorer(handle, self._config.metadata, self._config.metadata != backend_config.metadata)

    def _build_serial_scorer(self) -> Scorer:
        """On a CPU, the residual network is fastest when each thread scores the image that it decoded."""
        return self._build_scorer(replace(self._config.backend_config, concurrent=True))

    def _select_scorer(self, queue: Queue) -> Scorer:
        """An image gets every thread if it is alone. So do expensive ones, which keeps them out of the others' way."""
        with self._condition:
            is_alone = self._queue_lengths.total() == 1
        return self._parallel_scorer if is_alone or queue is Queue.EXPENSIVE else self._serial_scorer

    def _admit(self, queue: Queue) -> None:
        if self._is_closed:
            raise A4dError("the detector is closed")
        self._reserve(queue)

    def _reserve(self, queue: Queue) -> None:
        if queue in (Queue.CHEAP, Queue.EXPENSIVE) and self._queue_lengths[queue] >= self._config.max_queue:
            raise OverloadedError(f"the queue is full (max_queue={self._config.max_queue}); try again later")
        self._queue_lengths[queue] += 1

    def _release(self, queue: Queue) -> None:
        with self._condition:
            self._queue_lengths[queue] -= 1
            self._condition.notify_all()

    def _start_step(self, pool: ThreadPoolExecutor, step: Callable[[Job], None], job: Job) -> None:
        try:
            pool.submit(self._run_step, step, job)
        except RuntimeError as error:  # the interpreter is shutting down
            self._complete_job(job, error)

    def _run_step(self, step: Callable[[Job], None], job: Job) -> None:
        """`step` either completes `job` or hands it on. If it raises, the exception completes the job."""
        try:
            job.raise_if_cancelled()
            with translate_memory_error():
                step(job)
        except BaseException as error:
            self._complete_job(job, error)
            if not isinstance(error, Exception):  # such as KeyboardInterrupt, on the calling thread
                raise

    def _route_job(self, job: Job) -> None:
        job.source = resolve_source(job.source, self._config.limits.max_bytes)
        if not is_expensive(job.source, self._config.limits):
            self._process_job(job)
            return
        with self._condition:
            self._reserve(Queue.EXPENSIVE)
            self._release(job.queue)
            job.queue = Queue.EXPENSIVE
        self._start_step(self._bulk_pool, self._process_job, job)

    def _process_job(self, job: Job) -> None:
        if result := self._load(job, self._select_scorer(job.queue)):
            self._complete_job(job, result)
        else:
            self._score_job(job)

    def _load_borrowed_job(self, job: Job) -> None:
        if result := self._load(job, self._select_scorer(job.queue)):
            self._complete_job(job, result)
        else:
            self._start_step(self._bulk_pool, self._score_job, job)

    def _score_job(self, job: Job) -> None:
        self._complete_job(job, self._score_loaded(job, self._select_scorer(job.queue)))

    def _load(self, job: Job, scorer: Scorer) -> Result | None:
        """Set `job.loaded`, unless the backend has its own preprocessing. Return the result if that computed it."""
        if not job.needs_view and (result := scorer.score_frame_on_gpu(job.source, job.channel_order, self._admission)):
            return result
        job.loaded, job.source = self._select_view(job, scorer), None
        return job.loaded.result

    def _select_view(self, job: Job, scorer: Scorer) -> LoadedImage:
        def iterate_until_cancelled(views: Iterator[View]) -> Iterator[View]:
            for view in views:
                job.raise_if_cancelled()
                yield view

        source = to_rgb_array(job.source, job.channel_order) if is_array(job.source) else job.source
        preprocessing = self._config.metadata.preprocessing
        with closing(read_views(source, preprocessing, self._admission, scorer.map_strips)) as views:
            return scorer.select_view(iterate_until_cancelled(views))

    @staticmethod
    def _score_loaded(job: Job, scorer: Scorer) -> Result:
        assert job.loaded is not None
        return scorer.score_views([job.loaded.view])[0]

    def _complete_job(self, job: Job, outcome: Result | BaseException) -> None:
        job.source = None
        self._release(job.queue)
        if not job.future.set_running_or_notify_cancel():
            return
        if isinstance(outcome, BaseException):
            job.future.set_exception(detach_image_error(outcome))
        elif outcome.error is not None:
            job.future.set_exception(ImageError(outcome.error))
        else:
            job.future.set_result(outcome)
