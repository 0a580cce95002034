"""Scores images with a detector file."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np

from a4d.backends import GPU_BACKENDS, BackendConfig, open_backend
from a4d.backends.handle import BackendHandle
from a4d.cores import count_available_cores
from a4d.errors import DetectorFileError, ImageError
from a4d.image.arrays import Pixels, check_channel_order, is_array, to_pixel_batch, to_rgb_array
from a4d.image.decode import Source, is_stream, read_stream
from a4d.image.limits import Admission, Limits
from a4d.image.resize import MapStrips
from a4d.image.video import read_video_frames
from a4d.image.views import View, read_views
from a4d.model.bundled import BUNDLED_DETECTOR, resolve_detector_path
from a4d.model.false_alarm import override_false_alarm
from a4d.model.metadata import Metadata, read_metadata
from a4d.pipeline.batcher import Batcher, Request
from a4d.pipeline.prefetch import load_batches
from a4d.pipeline.scorer import VERDICT_OUTPUTS, LoadedImage, Scorer
from a4d.pipeline.thread_pool import ThreadPool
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
        self._preprocessing = self.metadata.preprocessing
        self._admission, self._cheap_admission = Admission(self.limits), Admission(self.limits, cheap_only=True)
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
        self._on_gpu = self.backend in GPU_BACKENDS

        build_scorer = partial(Scorer, metadata=self.metadata, overrides_rate=false_alarm is not None)
        self._scorer = build_scorer(BackendHandle(self.backend, config, opened))
        # On a CPU, the residual network is fastest when each thread scores the image that it decoded.
        self._thread_scorer = None
        if not (self._on_gpu or self.metadata.has_clip):
            self._thread_scorer = build_scorer(BackendHandle(self.backend, replace(config, concurrent=True)))
        self._resize_pool = ThreadPool(self.threads, "a4d-resize")
        score_loaded = self._scorer.score_loaded
        self._batcher = Batcher(self._load_request, score_loaded, self.threads, self.batch_size, max_wait, max_queue)

    def score(self, image: Source, *, channel_order: str = "rgb") -> Result:
        """Score one image.

        Args:
            image: A path, encoded bytes, a binary file object, a PIL image, or a uint8 H×W×3 array or DLPack tensor,
                at its own size. A tensor may also be 3×H×W, and is scored in place if it is on the detector's GPU.
            channel_order: `rgb` or `bgr`: the order of an array's channels.

        Returns:
            The image's verdict.

        Raises:
            ImageError: The image is unreadable, or exceeds a limit.
            BackendError: Inference failed.
        """
        return self._scorer.score_loaded([self._prepare_image(image, channel_order)])[0].raise_on_error()

    def score_many(self, images: Iterable[Source], *, channel_order: str = "rgb") -> Iterator[Result]:
        """Score a stream of images in batches, decoding ahead on other threads.

        Args:
            images: Any iterable of what `score` takes. A live source gets each result without waiting for a full
                batch. If it raises, the earlier results are yielded first.
            channel_order: `rgb` or `bgr`: the order of an array's channels.

        Returns:
            One result for each image, in order. An unreadable image gets a result whose `error` is set.

        Raises:
            ImageError: `images` is a single image.
            BackendError: Inference failed.
        """
        check_channel_order(channel_order)
        is_encoded = isinstance(images, str | bytes | os.PathLike) or hasattr(images, "read")
        if is_encoded or len(getattr(images, "shape", ())) == 3:
            raise ImageError("score_many takes many images; pass a single one to score")
        is_single = isinstance(images, Sized) and len(images) == 1
        scorer = None if is_single else self._thread_scorer
        load = partial(self._prepare_image, channel_order=channel_order, scorer=scorer)
        finish = (lambda loaded: scorer.score_loaded([loaded])[0]) if scorer else None
        batches = (
            [Result(error=str(item)) if isinstance(item, ImageError) else item for item in batch]
            for batch in load_batches(images, load, self.batch_size, self.threads, finish)
        )
        if self._on_gpu and isinstance(images, list | tuple | np.ndarray):  # these neither wait nor raise
            return self._score_overlapping_batches(batches)
        return (result for batch in batches for result in self._scorer.score_loaded(batch))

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
        results = None
        if self._on_gpu and is_array(batch):
            results = self._scorer.score_frames_on_gpu(batch, channel_order, self._admission)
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

        def generate_pixels() -> Iterator[Pixels]:
            for frame in read_video_frames(path, frame_step, self._admission):
                positions.append((frame.index, frame.timestamp))
                yield frame.pixels

        return (FrameResult(*positions.popleft(), result) for result in self.score_many(generate_pixels()))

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
        return (await self.score_with_pixels_async(_apply_channel_order(image, channel_order)))[0]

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
        import asyncio  # slow to import, and only services need it

        result, loaded = await asyncio.wrap_future(self._batcher.submit(image))
        return result.raise_on_error(), loaded.view.resized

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
        return self._load_views(_apply_channel_order(image, channel_order), self._scorer)

    def infer(self, pixels: Pixels, outputs: Sequence[str] = VERDICT_OUTPUTS) -> list[np.ndarray]:
        """Return the named graph outputs for uint8 N×H×224×3 `pixels`, where H is 224 plus any strips of crops."""
        return self._scorer.infer(pixels, outputs)

    def infer_views(self, views: Sequence[View], outputs: Sequence[str] = VERDICT_OUTPUTS) -> list[np.ndarray]:
        """Return the named outputs, with one row for each view. Views of equal height run as one batch."""
        return self._scorer.infer_views(views, outputs)

    def _load_views(
        self,
        image: Source,
        scorer: Scorer,
        admission: Admission | None = None,
        wrap_views: Callable[[Iterator[View]], Iterator[View]] = iter,
    ) -> LoadedImage:
        # An image that gets every thread for its inference also gets them for its resize.
        map_strips: MapStrips = map if scorer is self._thread_scorer or self.threads == 1 else self._resize_pool.map
        with closing(read_views(image, self._preprocessing, admission or self._admission, map_strips)) as views:
            return scorer.select_view(wrap_views(views))

    def _prepare_image(self, image: Any, channel_order: str, scorer: Scorer | None = None) -> LoadedImage | Result:
        """Return the image's view or, if the GPU can resize and crop it, its result."""
        check_channel_order(channel_order)
        is_gpu_candidate = self._on_gpu and is_array(image) and str(getattr(image, "dtype", "")).endswith("uint8")
        if is_gpu_candidate and (
            results := self._scorer.score_frames_on_gpu(image[None], channel_order, self._admission)
        ):
            return results[0]
        return self._load_views(_apply_channel_order(image, channel_order), scorer or self._scorer)

    def _score_overlapping_batches(self, batches: Iterable[Sequence[LoadedImage | Result]]) -> Iterator[Result]:
        """Upload each batch while the GPU runs the one before."""
        pending: deque[Future[list[Result]]] = deque()
        with ThreadPoolExecutor(2, "a4d-score") as pool:
            for batch in batches:
                pending.append(pool.submit(self._scorer.score_loaded, batch))
                if len(pending) == 2:
                    yield from pending.popleft().result()
            for future in pending:
                yield from future.result()

    def _load_request(self, request: Request) -> tuple[Result | None, LoadedImage]:
        """Expensive images use another backend instance than cheap ones, where there are two."""
        if is_stream(request.source):  # an expensive image is read twice
            request.source = read_stream(request.source, self.limits.max_bytes)
        scorer = self._scorer if request.is_expensive else self._thread_scorer or self._scorer
        admission = self._admission if request.is_expensive else self._cheap_admission
        loaded = self._load_views(request.source, scorer, admission, request.iterate_until_cancelled)
        return scorer.score_loaded([loaded])[0] if self._thread_scorer else loaded.result, loaded

    def close(self) -> None:
        """Finish running inferences and accepted `score_async` requests, then release the backend."""
        self._batcher.close()
        for scorer in filter(None, (self._scorer, self._thread_scorer)):
            scorer.handle.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopen_detector, (self._arguments, self.metadata)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _apply_channel_order(image: Source, channel_order: str) -> Source:
    check_channel_order(channel_order)
    return to_rgb_array(image, channel_order) if channel_order != "rgb" and is_array(image) else image


def _reopen_detector(arguments: dict[str, Any], metadata: Metadata) -> Detector:
    detector = Detector(**arguments)
    if detector.metadata != metadata:
        raise DetectorFileError(f"{detector.path}: the file changed after the detector was pickled")
    return detector
