"""How the GPU backends call their libraries, as far as that shows without a GPU."""

import logging
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
import tensorrt_rtx

import a4d
from a4d.backends.gpu import cuda, cuda_runtime
from a4d.backends.gpu.tensorrt_builder import build_plan, get_logger

STATUS = cuda_runtime.cudart.cudaError_t


def test_old_driver_is_a_failure_and_not_a_missing_gpu(monkeypatch):
    monkeypatch.setattr(cuda_runtime.cudart, "cudaGetDeviceCount", lambda: (STATUS.cudaErrorInsufficientDriver, None))
    monkeypatch.setattr(cuda_runtime.cudart, "cudaDriverGetVersion", lambda: (STATUS.cudaSuccess, 12060))
    with pytest.raises(a4d.BackendError, match=r"CUDA 12\.6.*cuda-bindings==12") as raised:
        cuda_runtime.resolve_device("tensorrt", None)
    assert not isinstance(raised.value, a4d.BackendUnavailableError)  # `auto` would skip it without a warning


def test_selecting_a_device_creates_no_context_on_another(monkeypatch):
    devices, contexts = [], []
    monkeypatch.setattr(
        cuda_runtime.cudart, "cudaSetDevice", lambda index: devices.append(index) or (STATUS.cudaSuccess,)
    )
    driver = SimpleNamespace(cuCtxGetCurrent=lambda: (0, "previous"), cuCtxSetCurrent=contexts.append)
    monkeypatch.setattr(cuda_runtime, "driver", driver)
    with cuda_runtime.select_device(1):
        assert not contexts
    assert (devices, contexts) == ([1], ["previous"])


def test_onnx_runtime_prints_nothing_on_standard_output(monkeypatch, capsys, caplog):
    monkeypatch.setattr(cuda.onnxruntime, "get_available_providers", lambda: [cuda.PROVIDER])
    monkeypatch.setattr(cuda.onnxruntime, "preload_dlls", lambda: print("Failed to load libcudnn.so.9"))
    with pytest.raises(a4d.BackendUnavailableError):
        a4d.Detector(backend="cuda", device=99)
    assert not capsys.readouterr().out and "libcudnn" in caplog.text


def test_failed_tensorrt_build_names_its_cause_and_prints_nothing(capfd, caplog):
    model = onnx.parser.parse_model(
        '<ir_version: 9, opset_import: ["": 17]> graph (float[N] x) => (float[N] y) { y = Relu(x) }'
    )
    with pytest.raises(a4d.BackendError, match="could not build an engine: .*profile"):
        build_plan(tensorrt_rtx, model.SerializeToString(), "test", "sm89")  # a dynamic shape needs a profile
    assert not capfd.readouterr().out
    assert ("a4d", logging.WARNING, f"TensorRT: {get_logger(tensorrt_rtx).last_error}") in caplog.record_tuples


def test_pinned_host_tensor_is_read_without_a_device_copy(fast, photos):
    class PinnedTensor:
        def __dlpack_device__(self):
            return 3, 0

        def __dlpack__(self, stream=None):  # numpy below 2.1 passes nothing else
            return np.array(photos[0]).__dlpack__()

    assert fast.score(PinnedTensor()) == fast.score(photos[0])
