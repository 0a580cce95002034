"""The `cuda` backend: ONNX Runtime's CUDA provider, captured once for each input shape and replayed."""

import io
import logging
from contextlib import redirect_stdout
from functools import partial
from importlib.metadata import distributions
from typing import Any

import numpy as np
import onnxruntime

from a4d.backends import BackendConfig
from a4d.backends.gpu.shapes import InputShape, plan_batch_limits
from a4d.backends.onnx_runtime import open_session
from a4d.errors import BackendError, BackendUnavailableError, logger

PROVIDER = "CUDAExecutionProvider"
MAX_BATCH = 64
ATTENTION_KERNELS = 2 | 16  # memory-efficient, or else unfused; TensorRT's would accumulate in FP16
TYPES = {"tensor(uint8)": np.uint8, "tensor(float)": np.float32, "tensor(bool)": np.bool_}
INSTALL_GPU_HINT = (
    "run `pip uninstall -y onnxruntime onnxruntime-gpu && "
    'pip install "onnxruntime-gpu[cuda,cudnn]" "cuda-bindings==13.*" onnx`'
)
MISSING_PACKAGES_MESSAGE = f"backend 'cuda' needs an NVIDIA GPU and its packages; {INSTALL_GPU_HINT}"

try:
    from a4d.backends.gpu.base import INPUT_NAME, GpuBackend, Launcher, TensorSpec
    from a4d.backends.gpu.cuda_fusions import load_with_fused_kernels
    from a4d.backends.gpu.cuda_runtime import Stream, resolve_device, select_device
    from a4d.backends.gpu.frames import ViewLauncher
    from a4d.backends.gpu.view_graph import FRAMES_NAME, VIEWS_NAME
except ImportError:
    raise BackendUnavailableError(MISSING_PACKAGES_MESSAGE) from None


class CudaBackend(GpuBackend):
    name = "cuda"
    lowered_precision: str | None = None

    def __init__(self, config: BackendConfig) -> None:
        if all(any(distributions(name=name)) for name in ("onnxruntime", "onnxruntime-gpu")):
            raise BackendError(f"onnxruntime and onnxruntime-gpu overwrite each other; {INSTALL_GPU_HINT}")
        if PROVIDER not in onnxruntime.get_available_providers():
            raise BackendUnavailableError(MISSING_PACKAGES_MESSAGE)
        with redirect_stdout(messages := io.StringIO()):  # standard output holds the caller's rows
            onnxruntime.preload_dlls()
        for line in messages.getvalue().splitlines():
            logger.log(logging.WARNING if line.lower().startswith(("warning", "fail")) else logging.INFO, "%s", line)
        with select_device(device := resolve_device(self.name, config.device)):
            self._open_session(config, Stream(device))

    def _open_session(self, config: BackendConfig, stream: Stream) -> None:
        self._provider_options = {
            "device_id": str(stream.device),
            "user_compute_stream": str(int(stream.handle)),
            # TF32 would round the residual filters. Turning it off also rules out cuDNN's tensor-core convolutions;
            # if no other remains, ONNX Runtime logs an error and uses TF32, which the self-test then judges.
            "use_tf32": "0",
            "cudnn_conv_algo_search": "HEURISTIC",  # an exhaustive search would run again for each batch size
            "sdpa_kernel": str(ATTENTION_KERNELS),
        }
        is_fp16 = config.metadata.precision == "fp16"
        model = load_with_fused_kernels(config.path).SerializeToString() if is_fp16 else str(config.path)
        # Its INT8 rewrites make nodes that only the CPU can run.
        self._session = open_session(model, 1, [(PROVIDER, self._provider_options)], ["session.disable_quant_qdq"])
        if PROVIDER not in self._session.get_providers():  # ONNX Runtime drops a provider that fails to load
            raise BackendError("backend 'cuda' found a GPU, but ONNX Runtime could not load CUDA and cuDNN")
        tensors = [
            TensorSpec(
                tensor.name,
                [size if isinstance(size, int) else None for size in tensor.shape[1:]],
                np.dtype(TYPES[tensor.type]),
            )
            for tensor in [*self._session.get_inputs(), *self._session.get_outputs()]
        ]
        super().__init__(config, stream, tensors, plan_batch_limits(MAX_BATCH, config.metadata.has_crops))

    def _build_launcher(self, shape: InputShape) -> Launcher:
        binding = self._session.io_binding()
        for name, tensor in self._tensors.items():
            bind = binding.bind_input if name == INPUT_NAME else binding.bind_output
            bind(
                name,
                "cuda",
                self._stream.device,
                tensor.dtype.type,
                tensor.resolve_shape(shape),
                self._buffers[name].device,
            )
        enqueue = partial(self._session.run_with_iobinding, binding, _make_asynchronous_run_options())
        # Both of a shape's first runs allocate, which cannot be captured. The provider's own capture is not
        # used: it serves one thread, and fails the CUDA calls that a host's other threads make meanwhile.
        enqueue()
        enqueue()
        return self._stream.capture(enqueue)

    def _compile_view_graph(self, model: bytes, frames: tuple[int, ...], views: tuple[int, ...]) -> ViewLauncher:
        session = open_session(model, 1, [(PROVIDER, self._provider_options)], ["session.disable_cpu_ep_fallback"])
        binding, options, device = session.io_binding(), _make_asynchronous_run_options(), self._stream.device

        def launch(frames_address: int, views_address: int) -> None:
            binding.bind_input(FRAMES_NAME, "cuda", device, np.uint8, frames, frames_address)
            binding.bind_output(VIEWS_NAME, "cuda", device, np.uint8, views, views_address)
            session.run_with_iobinding(binding, options)

        return launch

    def _release_model(self) -> None:
        self._session = None


def _make_asynchronous_run_options() -> Any:
    options = onnxruntime.RunOptions()
    options.add_run_config_entry("disable_synchronize_execution_providers", "1")
    return options
