"""The backend interface, the table of backends, and how one is selected and self-tested."""

import importlib
import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Protocol

import numpy as np

from a4d.errors import A4dError, BackendError, BackendUnavailableError, format_error, logger
from a4d.image.arrays import Pixels
from a4d.model.metadata import Metadata
from a4d.model.reference_input import build_reference_image

Infer = Callable[[Pixels, Sequence[str]], list[np.ndarray]]
CPU_BATCH_SIZE = 16
CPU_INFO = Path("/proc/cpuinfo")


class Backend(Protocol):
    lowered_precision: str | None  # the type in which it runs a floating-point encoder, if not the file's
    batch_size: int  # the batch at which it is fastest

    def infer(self, images: Pixels, outputs: Sequence[str]) -> list[np.ndarray]:
        """Run the graph on N×H×224×3 pixels. It is thread-safe, and its memory use does not grow with N."""

    def close(self) -> None: ...


@dataclass(frozen=True)
class BackendConfig:
    path: Path
    metadata: Metadata
    threads: int
    engine: Path | None = None
    device: int | None = None
    content: bytes | None = None  # of a small file, so that it can be opened again after `path` is replaced
    concurrent: bool = False  # whether a CPU backend serves `threads` callers at once, each on one thread


# Each name's module and class. A module is imported only when its backend is tried.
BACKENDS = {
    "cpu": ("onnx_runtime", "CpuBackend"),
    "openvino": ("openvino", "OpenVinoBackend"),
    "cuda": ("gpu.cuda", "CudaBackend"),
    "tensorrt": ("gpu.tensorrt", "TensorRtBackend"),
}
GPU_BACKENDS = ("tensorrt", "cuda")


def open_backend(name: str, config: BackendConfig) -> tuple[str, Backend]:
    """Open the named backend or raise. `auto` takes the fastest that passes the self-test, and logs each failure."""
    if name != "auto" and name not in BACKENDS:
        raise BackendError(f"unknown backend {name!r}; choose from auto, {', '.join(BACKENDS)}")
    if config.engine and name not in ("auto", "tensorrt"):
        raise BackendError(f"engine={str(config.engine)!r} requires backend 'tensorrt', not {name!r}")
    if config.device is not None and name not in ("auto", *GPU_BACKENDS):
        raise BackendError(f"device={config.device} selects a GPU, which backend {name!r} does not use")
    *preferred, last = ["tensorrt"] if config.engine else _rank_backends(config) if name == "auto" else [name]
    for candidate in preferred:
        try:
            return candidate, _open_and_self_test(candidate, config)
        except BackendUnavailableError as error:
            logger.info("skipping backend %r: %s", candidate, error)
        except BackendError as error:
            logger.warning("backend %r is installed but failed, so a slower one is used: %s", candidate, error)
    return last, _open_and_self_test(last, config)


def run_self_test(name: str, infer: Infer, config: BackendConfig, count: int = 1, height: int = 0) -> None:
    """Run the file's reference input, and raise BackendError unless the outputs match those that it stores.

    The input is repeated `count` times and padded to `height` rows, to test the kernels for that shape.
    """
    metadata = config.metadata
    image = build_reference_image(metadata.reference_tile)
    images = np.pad(image, [(0, 0), (0, max(height - image.shape[1], 0)), (0, 0), (0, 0)]).repeat(count, 0)
    for actual in np.column_stack(infer(images, ["score", "heads"])):
        if not (np.abs(actual - metadata.reference_outputs) <= metadata.reference_tolerances).all():
            raise BackendError(
                f"{config.path}: self-test failed on backend {name!r}: expected "
                f"{np.round(metadata.reference_outputs, 2)} +/- {max(metadata.reference_tolerances):.2f}, "
                f"got {actual.round(2)}; use another backend or precision"
            )


def infer_in_chunks(infer: Infer, images: Pixels, outputs: Sequence[str], chunk_size: int) -> list[np.ndarray]:
    """Call `infer` on at most `chunk_size` images at a time, and concatenate each output."""
    if len(images) <= chunk_size:
        return infer(images, outputs)
    chunks = [infer(images[start : start + chunk_size], outputs) for start in range(0, len(images), chunk_size)]
    return [np.concatenate(values) for values in zip(*chunks)]


def _rank_backends(config: BackendConfig) -> list[str]:
    if config.device is not None:
        return list(GPU_BACKENDS)
    gpu_backends = GPU_BACKENDS if _has_nvidia_driver() else ()
    return [*gpu_backends, *(["openvino"] if _is_openvino_faster(config.metadata) else []), "cpu"]


def _is_openvino_faster(metadata: Metadata) -> bool:
    """On a CPU without bfloat16, ONNX Runtime is faster for the residual network, and for CLIP in INT8."""
    return bool(find_spec("openvino")) and ((metadata.has_clip and metadata.precision != "int8") or _has_bfloat16())


def _has_bfloat16() -> bool:
    """Asking OpenVINO would take longer than scoring an image. Only Linux lists the CPU's features in a file."""
    try:
        with CPU_INFO.open() as lines:
            return "avx512_bf16" in next((line for line in lines if line.startswith("flags")), "").split()
    except OSError:
        return False


def _has_nvidia_driver() -> bool:
    import ctypes

    try:
        ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
    except OSError:
        return False
    return True


def _open_and_self_test(name: str, config: BackendConfig) -> Backend:
    module, class_name = BACKENDS[name]
    try:
        with ExitStack() as cleanup_stack:
            backend: Backend = getattr(importlib.import_module(f"{__name__}.{module}"), class_name)(config)
            cleanup_stack.callback(backend.close)
            run_self_test(name, backend.infer, config)
            cleanup_stack.pop_all()
    except A4dError:
        raise
    except Exception as error:  # each library has its own exception types
        raise BackendError(f"{config.path}: backend {name!r} cannot run it: {format_error(error)}") from error
    return backend
