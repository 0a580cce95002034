"""What the GPU backends share: pinned buffers allocated once, padding, and one launcher for each input shape."""

import math
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any

import numpy as np

from a4d.backends import BackendConfig, infer_in_chunks, run_self_test
from a4d.backends.gpu.cuda_runtime import Buffer, Stream
from a4d.backends.gpu.frames import FramePreprocessor, ViewLauncher
from a4d.backends.gpu.shapes import InputShape, list_shapes, round_up_shape
from a4d.image.arrays import Pixels
from a4d.image.crops import count_tiles
from a4d.image.limits import Admission

Launcher = Callable[[], None]
INPUT_NAME = "image"
UPLOAD_CHUNK_SIZE = 8  # one chunk is transferred to the GPU while the next is copied to pinned memory
SELF_TEST_RUNS = 3  # TensorRT-RTX warms up, then captures a CUDA graph, then replays it
UPLOAD_SLOT_COUNT = 2  # one thread uploads while the GPU runs another's batch


@dataclass(frozen=True)
class TensorSpec:
    """An input or output of the graph. `dimensions` excludes the batch, and holds None for a dynamic dimension."""

    name: str
    dimensions: Sequence[int | None]
    dtype: np.dtype

    def resolve_shape(self, shape: InputShape) -> tuple[int, ...]:
        dynamic = shape.height if self.name == INPUT_NAME else count_tiles(shape.height)
        return (shape.batch_size, *(dynamic if size is None else size for size in self.dimensions))


class GpuBackend(ABC):
    """`batch_limits` maps each padded view height to its largest batch."""

    name: str

    def __init__(
        self, config: BackendConfig, stream: Stream, tensors: Sequence[TensorSpec], batch_limits: Mapping[int, int]
    ) -> None:
        self._stream, self._batch_limits = stream, batch_limits
        self.batch_size = max(batch_limits.values())
        self._tensors = {tensor.name: tensor for tensor in tensors}
        shapes = list_shapes(batch_limits)
        self._buffers = {
            tensor.name: stream.allocate(max(math.prod(tensor.resolve_shape(shape)) for shape in shapes), tensor.dtype)
            for tensor in tensors
        }
        views = self._buffers[INPUT_NAME]
        self._upload_slots: SimpleQueue[tuple[Stream, Buffer]] = SimpleQueue()
        for _ in range(UPLOAD_SLOT_COUNT):
            self._upload_slots.put((stream.create_child(), stream.allocate(views.host.size, views.host.dtype)))
        self._frames: FramePreprocessor | None = None
        if config.metadata.has_crops:  # other files need Pillow's exact resize
            self._frames = FramePreprocessor(stream, views, config.metadata.preprocessing, self._compile_view_graph)
        # Capture every graph now: a host that synchronized the GPU during a capture would fail, and invalidate it.
        self._launchers = {shape: self._build_launcher(shape) for shape in shapes}
        self._lock = threading.Lock()
        for shape in shapes:  # each has its own kernels
            for _ in range(SELF_TEST_RUNS):
                run_self_test(self.name, self.infer, config, *shape)

    @abstractmethod
    def _compile_view_graph(self, model: bytes, frames: tuple[int, ...], views: tuple[int, ...]) -> ViewLauncher:
        """Return a call that enqueues `model` on the stream. `frames` and `views` are its input and output shapes."""

    @abstractmethod
    def _build_launcher(self, shape: InputShape) -> Launcher:
        """Return a call that enqueues the model on the stream, for an input of `shape` in the buffers."""

    @abstractmethod
    def _release_model(self) -> None:
        """Release the model, while its stream still exists."""

    def infer(self, images: Pixels, outputs: Sequence[str]) -> list[np.ndarray]:
        with self._stream.select_device():
            chunk_size = round_up_shape(self._batch_limits, *images.shape[:2]).batch_size
            return infer_in_chunks(self._infer_chunk, images, outputs, chunk_size)

    def infer_frames(
        self, frames: Any, bgr: bool, admission: Admission, outputs: Sequence[str]
    ) -> list[np.ndarray] | None:
        """Make the views of a batch of frames on the GPU, and run them. Return None if the host must make them."""
        if self._frames is None:
            return None
        with self._stream.select_device():
            if (batch := self._frames.admit_frames(frames, bgr, admission)) is None:
                return None
            height, parts = batch.layout.view_height, []
            largest = round_up_shape(self._batch_limits, batch.layout.frame_count, height)
            for chunk in batch.split_into_chunks(largest.batch_size):
                with self._lock:
                    if not self._frames.enqueue_views(chunk, largest.height):
                        return None
                    parts.append(self._run_model(chunk.layout.frame_count, height, outputs))
        return [np.concatenate(values) for values in zip(*parts)]

    def _infer_chunk(self, images: Pixels, outputs: Sequence[str]) -> list[np.ndarray]:
        count, height = images.shape[:2]
        shape = (count, round_up_shape(self._batch_limits, count, height).height, *images.shape[2:])
        upload_stream, buffer = slot = self._upload_slots.get()
        try:
            staged = buffer.host[: math.prod(shape)].reshape(shape)
            for start in range(0, count, UPLOAD_CHUNK_SIZE):
                chunk = staged[start : start + UPLOAD_CHUNK_SIZE]
                chunk[:, :height], chunk[:, height:] = images[start : start + UPLOAD_CHUNK_SIZE], 0
                upload_stream.upload(buffer, chunk)
            upload_stream.synchronize()
            with self._lock:
                self._stream.copy_on_device(self._buffers[INPUT_NAME].device, buffer.device, staged.nbytes)
                return self._run_model(count, height, outputs)
        finally:
            self._upload_slots.put(slot)

    def _run_model(self, count: int, height: int, outputs: Sequence[str]) -> list[np.ndarray]:
        """Run `count` views of `height` rows, which are padded in the input buffer."""
        shape = round_up_shape(self._batch_limits, count, height)
        self._launchers[shape]()
        results = {name: self._get_host_array(name, shape)[:count] for name in outputs}
        for name, result in results.items():
            self._stream.download(self._buffers[name], result)
        self._stream.synchronize()
        unpadded_shapes = {name: self._tensors[name].resolve_shape(InputShape(count, height)) for name in outputs}
        return [results[name][tuple(map(slice, unpadded_shapes[name]))].copy() for name in outputs]

    def _get_host_array(self, name: str, shape: InputShape) -> np.ndarray:
        dimensions = self._tensors[name].resolve_shape(shape)
        return self._buffers[name].host[: math.prod(dimensions)].reshape(dimensions)

    def close(self) -> None:
        with self._lock:
            self._launchers.clear()
            self._buffers.clear()
            self._frames = None
            self._release_model()
            self._stream.close()

    def __del__(self) -> None:
        if hasattr(self, "_lock"):  # __init__ completed
            self.close()
