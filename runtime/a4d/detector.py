"""Scores images with a detector file."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence, Sized
from concurrent.futures import Future
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np

from a4d.backends import BackendConfig, open_backend
from a4d.cores import count_available_cores
from a4d.errors import A4dError, DetectorFileError, ImageError
from a4d.fork import ProcessLocal
from a4d.image.arrays import Pixels, check_channel_order, to_pixel_batch
from a4d.image.limits import Admission, Limits
from a4d.image.sources import Source, is_single_image, mark_borrowed
from a4d.image.video import read_video_frames
from a4d.image.views import View
from a4d.model.bundled import BUNDLED_DETECTOR, resolve_detector_path
from a4d.model.false_alarm import override_false_alarm
from a4d.model.metadata import Metadata, read_metadata
from a4d.pipeline.batch_executor import select_executor
from a4d.pipeline.executor import Executor, ExecutorConfig, Job, Queue
from a4d.pipeline.prefetch import collect_in_order
from a4d.pipeline.scorer import VERDICT_OUTPUTS, LoadedImage
from a4d.result import BatchResult, FrameResult, Result
from a4d.storage import StrPath


class Detector:
    """One detector file on one backend. Threads and event loops may share it, and it can be pickled.

    On a CPU backend it also works in a forked child.

    Args:
        path: The detector file. The default is the bundled `fast` detector.
        backend: `auto`, `cpu`, `openvino`, `cuda` or `tensorrt`. `auto` takes the fastest that works.
        threads: The number of threads for decoding and for CPU inference. The default is every available core.
        false_alarm: The fraction of clean images to flag. The default is the file's rate.
        device: The index of the GPU. With it, `auto` never takes a CPU backend. The default is the current GPU.
        limits: The largest image to score. The default is `Limits()`.
        engine: A TensorRT engine from `a4d compile`.
        batch_size: The largest number of images in one batch. The default is 16 on a CPU, and a GPU's largest.
        max_wait: Seconds that a `score_async` batch waits for images that are still being decoded.
        max_queue: The largest number of images that `score_async` holds at once. Large images are counted separately.

    Attributes:
        metadata: The file's `Metadata`.
        backend: The name of the backend that runs the file.
        concurrency: The number of images to keep in progress for the highest throughput.

    Raises:
        DetectorFileError: The file or engine is missing, corrupt or too new.
        BackendUnavailableError: The backend is not installed, or has no device.
        BackendError: The backend cannot run the file, or fails the self-test.
        A4dError: The file's calibration has too few images for `false_alarm`.
        ValueError: `threads`, `batch_size` or `max_queue` is below 1.
    """

    def __init__(
        self,
        path: StrPath | None = None,
        backend: str = "auto",
        threads: int | None = None,
        *,
        false_alarm: float | None = None,
        device: int | None = None,
        limits: Limits | None = None,
        engine: StrPath | None = None,
        batch_size: int | None = None,
        max_wait: float = 0.002,
        max_queue: int = 256,
    ) -> None:
        self.threads = count_available_cores() if threads is None else threads
        if min(self.threads, 1 if batch_size is None else batch_size, max_queue) < 1:
            raise ValueError(f"{threads=}, {batch_size=} and {max_queue=} must each be at least 1")
        self.path, self.limits = resolve_detector_path(path), limits or Limits()
        stored_metadata = read_metadata(self.path)
        self.metadata = stored_metadata
        if false_alarm is not None:
            self.metadata = override_false_alarm(self.path, stored_metadata, false_alarm)
        engine_path = Path(engine).absolute() if engine else None
        self._arguments = {
            "path": None if self.path == BUNDLED_DETECTOR else self.path.absolute(),
            "engine": engine_path,
            "backend": backend,
            "threads": threads,
            "false_alarm": false_alarm,
            "device": device,
            "limits": limits,
            "batch_size": batch_size,
            "max_wait": max_wait,
            "max_queue": max_queue,
        }
        content = None if self.metadata.has_clip else self.path.read_bytes()
        config = BackendConfig(self.path.absolute(), stored_metadata, self.threads, engine_path, device, content)
        self.backend, opened = open_backend(backend, config)
        self.batch_size = batch_size or opened.batch_size
        precision = self.metadata.precision
        self.arithmetic = precision if precision == "int8" else opened.lowered_precision or precision
        executor_config = ExecutorConfig(
            self.backend, config, self.metadata, self.limits, self.batch_size, max_wait, max_queue
        )
        create_executor = partial(select_executor(executor_config), executor_config)
        self._executor, self._is_closed = ProcessLocal(create_executor, create_executor(opened)), False
        self.concurrency = self._get_executor().concurrency

    def score(self, image: Source, *, channel_order: str = "rgb") -> Result:
        """Score one image.

        Args:
            image: A path, encoded bytes, a data URL, a binary file object, a Hugging Face `{"bytes", "path"}` cell, a
                PIL image, or a uint8 H×W×3 array or DLPack tensor, at its own size. A tensor may also be 3×H×W, and
                is scored in place if it is on the detector's GPU.
            channel_order: `rgb` or `bgr`: the order of an array's channels.

        Returns:
            The image's verdict.

        Raises:
            ImageError: The image is unreadable, or exceeds a limit.
            BackendError: Inference failed.
        """
        return self._get_executor().run(Job(image, channel_order))

    def submit(self, image: Source, *, channel_order: str = "rgb") -> Future[Result]:
        """Start to score one image on the detector's threads, in the queue that `score_async` uses.

        Args:
            image: What `score` takes. Do not modify or close it until the future is done.
            channel_order: `rgb` or `bgr`: the order of an array's channels.

        Returns:
            A `concurrent.futures.Future`, whose `result` returns or raises what `score` would.

        Raises:
            OverloadedError: `max_queue` images are already queued.
        """
        return self._get_executor().submit(Job(image, channel_order))

    def score_many(self, images: Iterable[Source], *, channel_order: str = "rgb") -> Iterator[Result]:
        """Score a stream of images in batches, decoding ahead on other threads.

        Args:
            images: Any iterable of what `score` takes. One that has no `len` is advanced on another thread, so that
                each result is yielded without waiting for the next image. If it raises, the earlier results are
                yielded first.
            channel_order: `rgb` or `bgr`: the order of an array's channels.

        Returns:
            One result for each image, in order. An unreadable image gets a result whose `error` is set.

        Raises:
            ImageError: `images` is a single image.
            BackendError: Inference failed.
        """
        check_channel_order(channel_order)
        if is_single_image(images):
            raise ImageError("score_many takes many images; pass a single one to score")
        return self._score_in_order(mark_borrowed(images), channel_order, may_block=not isinstance(images, Sized))

    def score_batch(self, batch: Any, *, channel_order: str = "rgb") -> BatchResult:
        """Score a batch as a DataLoader gives it.

        Args:
            batch: An array or DLPack tensor, N×3×H×W or N×H×W×3; one channel is also accepted. It is uint8, or
                floating point in [0, 1], which is rounded to 8 bits.
            channel_order: `rgb` or `bgr`.

        Returns:
            Arrays of length N.

        Raises:
            ImageError: The batch has another shape or type, or values outside [0, 1], as normalized input does.
            BackendError: Inference failed.
        """
        check_channel_order(channel_order)
        results = self._get_executor().score_frames(batch, channel_order)
        results = results or list(self.score_many(to_pixel_batch(batch), channel_order=channel_order))
        types = zip(VERDICT_OUTPUTS, (float, float, bool))
        return BatchResult(*(np.array([getattr(result, name) for result in results], dtype) for name, dtype in types))

    def score_video(self, path: StrPath, frame_step: int = 1) -> Iterator[FrameResult]:
        """Score the frames of a local video file. It needs the `video` extra.

        Args:
            path: An MP4, MOV, Matroska, WebM or AVI file.
            frame_step: Score every `frame_step`-th frame, from the first.

        Returns:
            One result for each scored frame. The false-alarm rate applies to each frame.

        Raises:
            ImageError: The file is not such a video, or is corrupt. The earlier frames' results are yielded first.
            ValueError: `frame_step` is below 1.
        """
        if frame_step < 1:
            raise ValueError(f"{frame_step=} must be at least 1")
        positions: deque[tuple[int, float | None]] = deque()

        def generate_sources() -> Iterator[tuple[Source, bool]]:
            for frame in read_video_frames(path, frame_step, Admission(self.limits)):
                positions.append((frame.index, frame.timestamp))
                yield frame.pixels, True  # borrowed, so that only one frame at a time is in memory

        return (FrameResult(*positions.popleft(), result) for result in self._score_in_order(generate_sources()))

    async def score_async(self, image: Source, *, channel_order: str = "rgb") -> Result:
        """Score one image off the event loop, in a batch with concurrent calls.

        Args:
            image: What `score` takes. Do not modify an array until the call returns.
            channel_order: `rgb` or `bgr`: the order of an array's channels.

        Returns:
            The image's verdict.

        Raises:
            ImageError: The image is unreadable, or exceeds a limit.
            OverloadedError: `max_queue` images are already queued.
        """
        return await self._submit_async(Job(image, channel_order))

    async def score_with_pixels_async(self, image: Source) -> tuple[Result, Pixels]:
        """Score one image as `score_async` does, and return its resized pixels for a classifier.

        Args:
            image: What `score` takes.

        Returns:
            The verdict, and the array that `pixels` returns.

        Raises:
            ImageError: The image is unreadable, or exceeds a limit.
            OverloadedError: `max_queue` images are already queued.
        """
        result = await self._submit_async(job := Job(image, needs_view=True))
        assert job.loaded is not None
        return result, job.loaded.view.resized

    def pixels(self, image: Source) -> Pixels:
        """Return the resized view that is scored, to pass to a classifier.

        Args:
            image: What `score` takes.

        Returns:
            A uint8 224×224×3 array. Of several frames or composites, it is the most suspicious.

        Raises:
            ImageError: The image is unreadable, or exceeds a limit.
        """
        return self.load_image(image).view.resized

    def load_image(self, image: Source, channel_order: str = "rgb") -> LoadedImage:
        """Decode `image`. If it has several views, score them one batch at a time and keep the highest."""
        return self._get_executor().load(Job(image, channel_order))

    def infer(self, pixels: Pixels, outputs: Sequence[str] = VERDICT_OUTPUTS) -> list[np.ndarray]:
        """Return the named graph outputs for uint8 N×H×224×3 `pixels`, where H is 224 plus any strips of crops."""
        with self._get_executor().borrow_scorer() as scorer:
            return scorer.infer(pixels, outputs)

    def infer_views(self, views: Sequence[View], outputs: Sequence[str] = VERDICT_OUTPUTS) -> list[np.ndarray]:
        """Return the named outputs, with one row for each view. Views of equal height run as one batch."""
        with self._get_executor().borrow_scorer() as scorer:
            return scorer.infer_views(views, outputs)

    def close(self) -> None:
        """Finish the images that are in progress or queued, then release the backend."""
        self._is_closed = True
        self._executor.get().close()

    def _get_executor(self) -> Executor:
        if self._is_closed:  # a forked child would get a new executor
            raise A4dError("the detector is closed")
        return self._executor.get()

    async def _submit_async(self, job: Job) -> Result:
        import asyncio  # slow to import, and only services need it

        return await asyncio.wrap_future(self._get_executor().submit(job))

    def _score_in_order(
        self, sources: Iterable[tuple[Source, bool]], channel_order: str = "rgb", may_block: bool = False
    ) -> Iterator[Result]:
        submit = self._get_executor().submit
        futures = (submit(Job(source, channel_order, Queue.BULK, is_borrowed)) for source, is_borrowed in sources)
        # A wider window keeps the threads busy behind a large image, but would let a live source's frames grow stale.
        window = self.concurrency if may_block else max(self.concurrency, 2 * self.batch_size)
        with closing(collect_in_order(futures, window, may_block)) as outcomes:
            for outcome in outcomes:
                yield Result(error=str(outcome)) if isinstance(outcome, ImageError) else outcome

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopen_detector, (self._arguments, self.metadata)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _reopen_detector(arguments: dict[str, Any], metadata: Metadata) -> Detector:
    detector = Detector(**arguments)
    if detector.metadata != metadata:
        raise DetectorFileError(f"{detector.path}: the file changed after the detector was pickled")
    return detector
