"""Scores files and shards on a Ray cluster, for scans that are too large for one machine."""

import logging
import math
import os
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import groupby, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from a4d.backends import GPU_BACKENDS
from a4d.datasets import scoring
from a4d.datasets.inputs import InputFile
from a4d.datasets.kinds import SHARD_KINDS, Kind
from a4d.datasets.locations import resolve_path
from a4d.datasets.rows import Row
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
# Ray copies a result under 100 kB into the driver. A full chunk is larger, so it waits in the object store.
ROWS_PER_CHUNK = 2048
SPLIT_COUNT = 16  # the parts into which a task of loose files is divided after its worker died
MAX_ATTEMPTS = 2  # for a single file or shard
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
    files: Sequence[InputFile]  # one shard, or up to FILES_PER_TASK loose files
    skip_count: int
    attempt: int
    chunks: Any  # a generator of references to lists of rows


@dataclass(frozen=True)
class Cluster:
    """A Ray cluster that scores with one detector. `connect_to_cluster` returns it.

    Attributes:
        false_alarm: The fraction of clean images that the workers flag.
    """

    false_alarm: float
    _settings: WorkerSettings
    _remote: Any
    _cores: int

    def score_files(self, files: Sequence[InputFile], skip_count: int = 0) -> Iterator[Row]:
        """Score every image of a data set. Each shard is read by one worker.

        Args:
            files: What `list_files` returns. Every node must see them at the same absolute paths or URLs.
            skip_count: The number of leading rows of the first file to omit, because an earlier scan produced them.

        Returns:
            The rows of a local scan, in the same order. A file or shard that kills its worker gets an error row.

        Raises:
            BackendError: The scan failed.
        """
        try:
            pending: deque[Task] = deque()
            for task_files in self._group_files([file for file in files if file.has_rows]):
                pending.append(self._submit_task(task_files, skip_count))
                skip_count = 0
                if len(pending) >= self._count_task_slots():
                    yield from self._collect_rows(pending.popleft())
            while pending:
                yield from self._collect_rows(pending.popleft())
        except ray.exceptions.RayError as error:
            raise BackendError(f"the Ray scan failed: {format_error(getattr(error, 'cause', error))}") from error

    def _group_files(self, files: Sequence[InputFile]) -> Iterator[list[InputFile]]:
        loose_count = min(FILES_PER_TASK, math.ceil(len(files) / self._count_task_slots()))
        for is_shard, group in groupby(files, lambda file: file.kind in SHARD_KINDS):
            while task_files := list(islice(group, 1 if is_shard else loose_count)):
                yield task_files

    def _count_task_slots(self) -> int:
        """The surplus tasks make a cluster that autoscales grow."""
        resources, on_gpu = ray.cluster_resources(), self._settings.backend in GPU_BACKENDS
        worker_count = resources.get("GPU", 1) if on_gpu else resources.get("CPU", 1) // self._cores
        return TASKS_PER_WORKER * max(1, int(worker_count))

    def _submit_task(self, files: Sequence[InputFile], skip_count: int = 0, attempt: int = 1) -> Task:
        chunks = self._remote.remote(self._settings, files, str(Path.cwd()), skip_count)
        return Task(files, skip_count, attempt, chunks)

    def _collect_rows(self, task: Task) -> Iterator[Row]:
        """If the worker died, retry a shard from its next row, and divide loose files until the fatal one is alone."""
        row_count = task.skip_count
        try:
            for chunk in task.chunks:
                for row in ray.get(chunk):
                    yield row
                    row_count += 1
            return
        except WORKER_DEATHS:
            pass
        first = task.files[0]
        if first.kind in SHARD_KINDS:
            remaining, skip_count = task.files, row_count
        else:
            remaining, skip_count = task.files[row_count:], 0
        if remaining and task.attempt == MAX_ATTEMPTS:
            yield Row(
                first.path, Result(error=f"its worker process died in each of {MAX_ATTEMPTS} attempts to score it")
            )
        elif remaining:
            size, attempt = math.ceil(len(remaining) / SPLIT_COUNT), task.attempt + (len(task.files) == 1)
            parts = [remaining[start : start + size] for start in range(0, len(remaining), size)]
            for retry in [self._submit_task(part, skip_count, attempt) for part in parts]:
                yield from self._collect_rows(retry)


def connect_to_cluster(
    model: StrPath | None = None,
    backend: str = "auto",
    threads: int = 1,
    batch_size: int | None = None,
    false_alarm: float | None = None,
) -> Cluster:
    """Connect to the Ray cluster that RAY_ADDRESS names, or start a local one.

    Args:
        model: The detector file, or None for the bundled detector.
        backend: Each worker's backend. Only `cuda` and `tensorrt` give a worker a GPU.
        threads: The cores for each worker.
        batch_size: The largest number of images in one batch. The default is the backend's.
        false_alarm: The fraction of clean images to flag. The default is the file's rate.

    Returns:
        The cluster, with the detector in its object store.

    Raises:
        DetectorFileError: `model` is missing, corrupt or too new.
        BackendError: Ray did not start, or the cluster has no GPU for a GPU backend.
    """
    model = resolve_detector_path(model)
    metadata = read_metadata(model)
    if false_alarm is not None:
        check_calibration_count(metadata.calibration_count, false_alarm)
    if not ray.is_initialized():
        try:
            ray.init(ADDRESS, include_dashboard=False, log_to_driver=False, logging_level=logging.ERROR)
        except Exception as error:  # Ray raises the base class if a node does not start
            raise BackendError(f"cannot start or reach Ray at {ADDRESS!r}: {format_error(error)}") from error
    resources, on_gpu = ray.cluster_resources(), backend in GPU_BACKENDS
    if on_gpu and not resources.get("GPU"):
        raise BackendUnavailableError(f"backend {backend!r} needs an NVIDIA GPU, and the Ray cluster has none")
    cores = min(threads, int(resources.get("CPU", threads)))
    settings = WorkerSettings(ray.put(model.read_bytes()), backend, threads, batch_size, false_alarm)
    # Ray leaves every GPU visible to a task that reserves none, and `auto` would then open GPU 0 in each worker.
    runtime_env = {} if on_gpu else {"env_vars": {"CUDA_VISIBLE_DEVICES": "-1"}}
    # max_calls=0 keeps a GPU worker, and so its detector, from one task to the next.
    decorate = ray.remote(num_cpus=cores, num_gpus=int(on_gpu), max_retries=0, max_calls=0, runtime_env=runtime_env)
    return Cluster(false_alarm or metadata.false_alarm, settings, decorate(score_task_files), cores)


def score_on_ray(
    model: StrPath | None,
    paths: Sequence[str],
    backend: str = "auto",
    threads: int = 1,
    batch_size: int | None = None,
    false_alarm: float | None = None,
) -> Iterator[Result]:
    """Score image files on the Ray cluster that RAY_ADDRESS names, or on a new local one.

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
    cluster = connect_to_cluster(model, backend, threads, batch_size, false_alarm)
    for row in cluster.score_files([InputFile(os.fspath(path), Kind.IMAGE) for path in paths]):
        yield row.result


def score_task_files(
    settings: WorkerSettings, files: Sequence[InputFile], working_directory: str, skip_count: int
) -> Iterator[list[Row]]:
    """The task that a worker runs. Relative paths start from the driver's `working_directory`."""
    located = [replace(file, path=resolve_path(file.path, working_directory)) for file in files]
    names = {absolute.path: file.path for absolute, file in zip(located, files)}
    rows = scoring.score_files(_open_worker_detector(settings)[0], located, skip_count=skip_count)
    while chunk := [replace(row, path=names[row.path]) for row in islice(rows, ROWS_PER_CHUNK)]:
        yield chunk


@lru_cache(1)
def _open_worker_detector(settings: WorkerSettings) -> tuple[Detector, TemporaryDirectory[str]]:
    path = Path((directory := TemporaryDirectory()).name, "detector.onnx")
    path.write_bytes(ray.get(settings.model))
    options: dict[str, Any] = {"batch_size": settings.batch_size, "false_alarm": settings.false_alarm}
    return Detector(path, settings.backend, settings.threads, **options), directory
