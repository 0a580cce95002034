"""Makes views from frames on the GPU. Each layout gets its own graph, which is checked against the host's views."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from a4d.backends.gpu.cuda_runtime import Buffer, Stream
from a4d.backends.gpu.dlpack import DeviceTensor, borrow_as_uint8
from a4d.backends.gpu.view_graph import FrameLayout, build_view_graph, infer_layout
from a4d.errors import BackendError, format_error, logger
from a4d.image.arrays import DLPACK_CUDA
from a4d.image.limits import Admission
from a4d.image.resize import SIZE
from a4d.image.views import Preprocessing, read_first_view

ViewLauncher = Callable[[int, int], None]  # enqueues the graph, given the addresses of the frames and of the views
MAX_SIDE, MAX_PIXELS = 4096, 4096 * 2160  # of one frame, and of one run of the graph
MIN_HOST_PIXELS = 640 * 480  # the host prepares a smaller frame as fast as it uploads it
# Building a graph takes up to seconds, so only a recurring size gets one.
MAX_GRAPH_COUNT, MIN_HOST_OCCURRENCES, MAX_COUNTED_LAYOUTS = 8, 3, 64
ALIGNMENT_BYTES = 256
MAX_LEVEL_ERROR = 2  # the host rounds its weights to 16 bits


class FrameBatch(NamedTuple):
    """The `layout.frame_count` frames of `tensor` from index `start`."""

    tensor: np.ndarray | DeviceTensor
    layout: FrameLayout
    start: int = 0

    def split_into_chunks(self, max_count: int) -> Iterator["FrameBatch"]:
        count = self.layout.frame_count
        chunk_size = min(max_count, MAX_PIXELS // (self.layout.width * self.layout.height))
        for start in range(0, count, chunk_size):
            yield FrameBatch(self.tensor, self.layout._replace(frame_count=min(chunk_size, count - start)), start)


class FramePreprocessor:
    """The caller serializes `enqueue_views`. Views are written to `views`, which is the model's input."""

    def __init__(
        self,
        stream: Stream,
        views: Buffer,
        preprocessing: Preprocessing,
        compile_graph: Callable[[bytes, tuple[int, ...], tuple[int, ...]], ViewLauncher],
    ) -> None:
        self._stream, self._views, self._preprocessing = stream, views, preprocessing
        self._compile_graph = compile_graph
        self._launchers: dict[FrameLayout, ViewLauncher | None] = {}
        self._occurrences: Counter[FrameLayout] = Counter()

    def admit_frames(self, frames: Any, bgr: bool, admission: Admission) -> FrameBatch | None:
        """Return None if the host must prepare `frames`, because of their device, type, layout or size."""
        if len(getattr(frames, "shape", ())) != 4 or not math.prod(frames.shape):
            return None
        tensor: np.ndarray | DeviceTensor | None = None
        if isinstance(frames, np.ndarray):
            if frames.dtype == np.uint8 and frames[0].size >= 3 * MIN_HOST_PIXELS:
                tensor = frames
        elif tuple(frames.__dlpack_device__()) == (DLPACK_CUDA, self._stream.device):
            tensor = borrow_as_uint8(frames, int(self._stream.handle))
        if tensor is None or not (layout := infer_layout(tensor.shape, tensor.strides, bgr)):
            return None
        admission.check_frames([size := (layout.width, layout.height)])
        return FrameBatch(tensor, layout) if math.prod(size) <= MAX_PIXELS and max(size) <= MAX_SIDE else None

    def enqueue_views(self, batch: FrameBatch, padded_height: int) -> bool:
        """Return False if the batch's layout has no graph."""
        tensor, layout, start = batch
        if (launch := self._find_launcher(layout, padded_height, isinstance(tensor, np.ndarray))) is None:
            return False
        if isinstance(tensor, np.ndarray):
            address = self._upload_frames(tensor[start : start + layout.frame_count])
        else:
            frame_bytes = math.prod(layout.shape[1:])
            address = self._align_frames(tensor.address + frame_bytes * start, frame_bytes * layout.frame_count)
        launch(address, self._views.device)
        return True

    def _find_launcher(self, layout: FrameLayout, padded_height: int, on_host: bool) -> ViewLauncher | None:
        if layout not in self._launchers and len(self._launchers) < MAX_GRAPH_COUNT:
            if len(self._occurrences) > MAX_COUNTED_LAYOUTS:
                self._occurrences.clear()
            self._occurrences[layout] += 1
            if not on_host or self._occurrences[layout] >= MIN_HOST_OCCURRENCES:
                try:
                    self._launchers[layout] = self._build_tested_launcher(layout, padded_height)
                except Exception as error:  # each library has its own exception types
                    logger.warning("frames of %s are resized on the host: %s", layout.shape, format_error(error))
                    self._launchers[layout] = None
        return self._launchers.get(layout)

    def _upload_frames(self, frames: np.ndarray) -> int:
        """Enqueue a copy of contiguous `frames`, and return its address on the device."""
        staged, values = self._staging.host[: frames.size], frames.ravel("K")
        for part, source in zip(np.array_split(staged, 4), np.array_split(values, 4)):
            part[:] = source  # while the part before is transferred
            self._stream.upload(self._staging, part)
        return self._staging.device

    def _align_frames(self, address: int, size: int) -> int:
        """Return `address`, or that of an aligned copy of the frames, as TensorRT requires."""
        if address % ALIGNMENT_BYTES == 0:
            return address
        self._stream.copy_on_device(self._staging.device, address, size)
        return self._staging.device

    @cached_property
    def _staging(self) -> Buffer:
        return self._stream.allocate(3 * MAX_PIXELS, np.dtype(np.uint8))

    def _build_tested_launcher(self, layout: FrameLayout, padded_height: int) -> ViewLauncher:
        shape = (layout.frame_count, padded_height, SIZE, 3)
        model = build_view_graph(layout, self._preprocessing, padded_height)
        launch = self._compile_graph(model, layout.shape, shape)
        frames = np.random.default_rng(0).integers(256, size=layout.shape, dtype=np.uint8)
        launch(self._upload_frames(frames), self._views.device)
        self._stream.download(self._views, views := self._views.host[: math.prod(shape)].reshape(shape))
        self._stream.synchronize()
        for view, frame in zip(views, layout.to_rgb_frames(frames)):
            expected = read_first_view(frame, self._preprocessing).pixels
            errors = np.abs(view[: len(expected)].astype(int) - expected)
            if errors.max() > MAX_LEVEL_ERROR or errors.mean() > 0.02 or view[len(expected) :].any():
                raise BackendError(f"self-test failed: the GPU's views differ by up to {errors.max()} levels")
        return launch
