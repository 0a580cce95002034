"""The executor for a GPU or for CLIP, which gathers decoded images into batches."""

from collections import deque
from concurrent.futures import CancelledError, ThreadPoolExecutor

from a4d.backends import GPU_BACKENDS, Backend
from a4d.errors import translate_memory_error
from a4d.pipeline.executor import Executor, ExecutorConfig, Job, Queue
from a4d.pipeline.scorer import Scorer
from a4d.result import Result

MAX_BULK_WAIT_SECONDS = 0.05  # `max_wait` for a batch of `score_many`, where throughput matters more than latency


class BatchExecutor(Executor):
    """A partial batch waits only while other images are being decoded."""

    def __init__(self, config: ExecutorConfig, backend: Backend | None = None) -> None:
        super().__init__(config, backend)
        # On a GPU, one batch is uploaded while another runs.
        self._batch_pool = ThreadPoolExecutor(2 if config.backend_name in GPU_BACKENDS else 1, "a4d-batch")
        self._pools.append(self._batch_pool)
        self._ready: deque[Job] = deque()
        self._loaded_jobs: set[Job] = set()  # ready, or in a running batch

    @property
    def concurrency(self) -> int:
        return self._config.batch_size + max(self._config.batch_size, super().concurrency)

    def _build_serial_scorer(self) -> Scorer:
        """The model is too large to load twice."""
        return Scorer(self._parallel_scorer.handle, self._config.metadata, self._parallel_scorer.overrides_rate)

    def _score_job(self, job: Job) -> None:
        with self._condition:
            self._batch_pool.submit(self._run_batch)
            self._ready.append(job)
            self._loaded_jobs.add(job)
            self._condition.notify_all()

    def _complete_job(self, job: Job, outcome: Result | BaseException) -> None:
        with self._condition:
            self._loaded_jobs.discard(job)
        super()._complete_job(job, outcome)

    def _is_batch_ready(self) -> bool:
        loaded_count = sum(job.queue is not Queue.EXPENSIVE for job in self._loaded_jobs)
        is_decoding = self._queue_lengths[Queue.CHEAP] + self._queue_lengths[Queue.BULK] > loaded_count
        return not 0 < len(self._ready) < self._config.batch_size or not is_decoding

    def _run_batch(self) -> None:
        with self._condition:
            is_bulk = all(job.queue is Queue.BULK for job in self._ready)
            self._condition.wait_for(self._is_batch_ready, MAX_BULK_WAIT_SECONDS if is_bulk else self._config.max_wait)
            jobs = [self._ready.popleft() for _ in range(min(self._config.batch_size, len(self._ready)))]
        views = {job: job.loaded.view for job in jobs if job.loaded and not job.future.cancelled()}
        outcomes: dict[Job, Result | Exception]
        try:
            with translate_memory_error():
                outcomes = dict(zip(views, self._parallel_scorer.score_views(list(views.values()))))
        except Exception as error:
            outcomes = dict.fromkeys(views, error)
        for job in jobs:
            self._complete_job(job, outcomes.get(job, CancelledError()))


def select_executor(config: ExecutorConfig) -> type[Executor]:
    """Return the executor that is fastest for the model and the backend."""
    return BatchExecutor if config.metadata.has_clip or config.backend_name in GPU_BACKENDS else Executor
