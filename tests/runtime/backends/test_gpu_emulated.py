"""The GPU backends' buffers, batching, padding and frame graphs, with host memory as the device."""

import ctypes
import itertools
import math
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import numpy as np
import pytest

import a4d
from a4d import backends
from a4d.backends.gpu.base import GpuBackend, TensorSpec
from a4d.backends.gpu.cuda_runtime import Buffer
from a4d.backends.gpu.shapes import plan_batch_limits
from a4d.backends.onnx_runtime import open_session
from support import add_binary_noise, load_sample_photo, mark_soak

TENSORS = [
    TensorSpec("image", [None, 224, 3], np.dtype(np.uint8)),
    TensorSpec("heads", [2], np.dtype(np.float32)),
    TensorSpec("residual_map", [None, 2], np.dtype(np.float32)),
    TensorSpec("score", [], np.dtype(np.float32)),
    TensorSpec("p_value", [], np.dtype(np.float32)),
    TensorSpec("adversarial", [], np.dtype(bool)),
]


def map_memory(address, shape, dtype=np.uint8):
    size = math.prod(shape) * np.dtype(dtype).itemsize
    return np.asarray((ctypes.c_byte * size).from_address(address)).view(dtype).reshape(shape)


class HostStream:
    device, handle = 0, 7

    def __init__(self):
        self.memories = []

    def allocate(self, element_count, dtype):
        self.memories.append(np.full(element_count, 77, dtype))
        return Buffer(np.full(element_count, 99, dtype), self.memories[-1].ctypes.data)

    def upload(self, buffer, region):
        ctypes.memmove(buffer.get_device_address(region), region.ctypes.data, region.nbytes)

    def download(self, buffer, region):
        ctypes.memmove(region.ctypes.data, buffer.get_device_address(region), region.nbytes)

    copy_on_device = staticmethod(ctypes.memmove)
    create_child = staticmethod(lambda: HostStream())
    select_device = staticmethod(nullcontext)
    synchronize = close = lambda self: None


class HostBackend(GpuBackend):
    """Runs the model and the frame graphs on ONNX Runtime's CPU provider."""

    name, lowered_precision = "cuda", None

    def __init__(self, config):
        self._session, self.frame_shapes = open_session(config.content, 1), []
        super().__init__(config, HostStream(), TENSORS, plan_batch_limits(4, has_crops=True))

    def _build_launcher(self, shape):
        image, *outputs = (map_memory(self._buffers[t.name].device, t.resolve_shape(shape), t.dtype) for t in TENSORS)

        def launch():
            for output, values in zip(outputs, self._session.run([t.name for t in TENSORS[1:]], {"image": image})):
                output[:] = values

        return launch

    def _compile_view_graph(self, model, frames, views):
        session = open_session(model, 1)

        def launch(frames_address, views_address):
            self.frame_shapes.append(frames)
            map_memory(views_address, views)[:] = session.run(None, {"frames": map_memory(frames_address, frames)})[0]

        return launch

    def _release_model(self):
        self._session = None


class FakeDeviceTensor:
    """Host memory that claims to be on GPU 0, and can be read only through DLPack."""

    def __init__(self, array):
        self._array, self.shape, self.dtype = array, array.shape, array.dtype

    def __getitem__(self, index):
        return FakeDeviceTensor(self._array[index])

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, stream):
        assert stream == HostStream.handle
        return self._array.__dlpack__()


@pytest.fixture
def open_emulated(model, monkeypatch):
    def open_detector(resize="squash"):
        opened = []
        monkeypatch.setattr(
            backends, "_open_and_self_test", lambda _, config: opened.append(HostBackend(config)) or opened[0]
        )
        return a4d.Detector(model(resize=resize), "cuda"), opened[0]

    return open_detector


def test_padded_shapes_give_the_unpadded_outputs(fast, open_emulated):
    (detector, _), outputs = open_emulated(), ["heads", "residual_map"]
    assert detector.batch_size == 4
    for size, count in [((1920, 1080), 2), ((224, 224), 7), ((500, 375), 3), ((32, 32), 1), ((1024, 768), 1)]:
        image = load_sample_photo("coffee", size)
        views = np.stack([fast.load_image(image // (index + 1)).view.pixels for index in range(count)])
        for actual, expected in zip(detector.infer(views, outputs), fast.infer(views, outputs)):
            assert actual.shape == expected.shape and np.allclose(actual, expected, atol=1e-3)


@pytest.mark.parametrize(
    ("size", "resize"),
    [((224, 224), "squash"), ((40, 30), "squash"), ((500, 375), "crop"), mark_soak((1280, 720), "squash")],
)
def test_device_tensors_are_scored_in_place_in_every_layout(model, open_emulated, caplog, size, resize):
    images = np.stack([add_binary_noise(load_sample_photo(name, size), 2) for name in ("coffee", "chelsea", "rocket")])
    expected = a4d.Detector(model(resize=resize), "cpu").score_batch(images).score
    detector, _ = open_emulated(resize)
    planar = np.ascontiguousarray(images.transpose(0, 3, 1, 2))
    for batch, order in [(planar, "rgb"), (images.transpose(0, 3, 1, 2), "rgb"), (images[..., ::-1].copy(), "bgr")]:
        assert detector.score_batch(FakeDeviceTensor(batch), channel_order=order).score == pytest.approx(
            expected, abs=0.05
        )
    assert detector.score(FakeDeviceTensor(planar[1])).score == pytest.approx(expected[1], abs=0.05)
    assert not caplog.records


def test_recurring_host_frames_are_resized_on_the_device(fast, open_emulated):
    (detector, backend), frame = open_emulated(), load_sample_photo("coffee", (800, 600))
    scores = [result.score for result in detector.score_many([frame] * 5)]
    assert scores == pytest.approx([fast.score(frame).score] * 5, abs=0.05)
    assert backend.frame_shapes == [(1, 600, 800, 3)] * 4  # the self-test, then from the third frame


def test_wrong_frame_graph_is_reported_and_not_used(fast, open_emulated, monkeypatch, caplog):
    monkeypatch.setattr(HostBackend, "_compile_view_graph", lambda *_: lambda *_: None)
    (detector, _), frame = open_emulated(), load_sample_photo("coffee", (800, 600))
    assert [detector.score(frame).score for _ in range(4)] == pytest.approx([fast.score(frame).score] * 4, abs=1e-3)
    assert "self-test failed" in caplog.text


def test_upload_proceeds_while_another_batch_runs(open_emulated, photos, monkeypatch):
    (detector, backend), uploads = open_emulated(), threading.Barrier(2, timeout=20)
    monkeypatch.setattr(HostStream, "synchronize", lambda stream: stream.memories or uploads.wait())
    with ThreadPoolExecutor(1) as pool, backend._lock:  # as if the GPU were busy
        pending = pool.submit(detector.infer, photos[:2])
        uploads.wait()
    assert len(pending.result()[0]) == 2


def test_self_test_covers_the_replay_of_a_captured_graph(open_emulated, monkeypatch):
    build_launcher = HostBackend._build_launcher

    def build_faulty_launcher(backend, shape):
        launch, run_numbers = build_launcher(backend, shape), itertools.count(1)
        return lambda: (
            launch() if next(run_numbers) < 3 else map_memory(backend._buffers["score"].device, (4,)).fill(70)
        )

    monkeypatch.setattr(HostBackend, "_build_launcher", build_faulty_launcher)
    with pytest.raises(a4d.BackendError, match="self-test failed"):
        open_emulated()


def test_gpu_detector_raises_at_once_after_a_fork(open_emulated, photos):
    detector, _ = open_emulated()
    detector._executor._value = None  # as in a forked child
    with pytest.raises(a4d.BackendError, match="after a fork"):
        detector.score(photos[0])
