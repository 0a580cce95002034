"""Scores files on a Ray cluster, for scans that are too large for one machine."""

import logging
import math
import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from a4d.backends import GPU_BACKENDS
from a4d.detector import Detector
from a4d.errors import BackendError, BackendUnavailableError, format_error
from a4d.model.bundled import resolve_detector_path
from a4d.model.false_alarm import check_calibration_count
from a4d.model.metadata import read_metadata
from a4d.result import Result
from a4d.storage import StrPath

# Ray reads these as it is imported.
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
os.environ.setdefault("RAY_DEDUP_LOGS", "0")  # otherwise it buffers messages, and prints them among the rows at exit
ADDRESS = os.environ.get("RAY_ADDRESS") or "local"
if ADDRESS == "local":  # despite its name, this keeps Ray's ports on loopback on any system
    os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")

import ray  # noqa: E402

FILES_PER_TASK, TASKS_PER_WORKER = 256, 4
SPLIT_COUNT = 16  # the parts into which a task is divided after its worker died
MAX_ATTEMPTS = 2  # for a single file
WORKER_DEATHS = (ray.exceptions.WorkerCrashedError, ray.exceptions.OutOfMemoryError, ray.exceptions.NodeDiedError)


@dataclass(frozen=True)
class WorkerSettings:
    model: Any  # a reference to the file's bytes in the object store
    backend: str
    threads: int
    batch_size: int | None
    false_alarm: float | None


@dataclass(frozen=True)
class Task:
    paths: Sequence[str]
    attempt: int
    results: Any  # a reference


def score_on_ray(
    model: StrPath | None,
    paths: Sequence[str],
    backend: str = "auto",
    threads: int = 1,
    batch_size: int | None = None,
    false_alarm: float | None = None,
) -> Iterator[Result]:
    """Score files on the Ray cluster that RAY_ADDRESS names, or on a new local one.

    Args:
        model: The detector file, or None for the bundled detector.
        paths: Image files. Every node must see them at the same absolute paths.
        backend: Each worker's backend.
        threads: The cores for each worker.
        batch_size: The largest number of images in one batch. The default is the backend's.
        false_alarm: The fraction of clean images to flag. The default is the file's rate.

    Returns:
        One result for each path, in order. A file that kills its worker gets a result whose `error` is set.

    Raises:
        DetectorFileError: `model` is missing, corrupt or too new.
        BackendError: The cluster has no GPU for a GPU backend, or the scan failed.
    """
    model = resolve_detector_path(model)
    metadata = read_metadata(model)
    if false_alarm is not None:
        check_calibration_count(metadata.calibration_count, false_alarm)
    if not ray.is_initialized():
        ray.init(ADDRESS, include_dashboard=False, log_to_driver=False, logging_level=logging.ERROR)
    resources, on_gpu = ray.cluster_resources(), backend in GPU_BACKENDS
    if on_gpu and not resources.get("GPU"):
        raise BackendUnavailableError(f"backend {backend!r} needs an NVIDIA GPU, and the Ray cluster has none")
    cores = min(threads, int(resources.get("CPU", threads)))
    settings = WorkerSettings(ray.put(model.read_bytes()), backend, threads, batch_size, false_alarm)
    # max_calls=0 keeps a GPU worker, and so its detector, from one task to the next.
    remote = ray.remote(num_cpus=cores, num_gpus=int(on_gpu), max_retries=0, max_calls=0)(score_files)

    def submit_task(task_paths: Sequence[str], attempt: int = 1) -> Task:
        return Task(task_paths, attempt, remote.remote(settings, task_paths))

    def count_task_slots() -> int:
        """The surplus tasks make a cluster that autoscales grow."""
        current = ray.cluster_resources()
        return TASKS_PER_WORKER * max(1, int(current.get("GPU", 1) if on_gpu else current.get("CPU", 1) // cores))

    try:
        task_size = max(min(FILES_PER_TASK, math.ceil(len(paths) / count_task_slots())), 1)
        pending: deque[Task] = deque()
        for start in range(0, len(paths), task_size):
            pending.append(submit_task([str(Path(path).absolute()) for path in paths[start : start + task_size]]))
            if len(pending) >= count_task_slots():
                yield from _collect_results(pending.popleft(), submit_task)
        for task in pending:
            yield from _collect_results(task, submit_task)
    except ray.exceptions.RayError as error:
        raise BackendError(f"the Ray scan failed: {format_error(getattr(error, 'cause', error))}") from error


def score_files(settings: WorkerSettings, paths: Sequence[str]) -> list[Result]:
    """The task that a worker runs."""
    return list(_open_worker_detector(settings)[0].score_many(paths))


@lru_cache(1)
def _open_worker_detector(settings: WorkerSettings) -> tuple[Detector, TemporaryDirectory[str]]:
    path = Path((directory := TemporaryDirectory()).name, "detector.onnx")
    path.write_bytes(ray.get(settings.model))
    options: dict[str, Any] = {"batch_size": settings.batch_size, "false_alarm": settings.false_alarm}
    return Detector(path, settings.backend, settings.threads, **options), directory


def _collect_results(task: Task, submit_task: Callable[..., Task]) -> list[Result]:
    """If the worker died, divide the task until the file that kills it is alone."""
    try:
        return ray.get(task.results)
    except WORKER_DEATHS:
        if task.attempt == MAX_ATTEMPTS:
            return [Result(error=f"its worker process died in each of {MAX_ATTEMPTS} attempts to score it")]
    size, attempt = math.ceil(len(task.paths) / SPLIT_COUNT), task.attempt + (len(task.paths) == 1)
    parts = [submit_task(task.paths[start : start + size], attempt) for start in range(0, len(task.paths), size)]
    return [result for part in parts for result in _collect_results(part, submit_task)]
