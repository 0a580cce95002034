"""Compiles a detector file into a TensorRT FP16 engine."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import onnx

from a4d.backends.gpu.engine_file import build_engine_tag, import_tensorrt
from a4d.backends.gpu.shapes import plan_batch_limits
from a4d.backends.gpu.tensorrt_builder import build_plan, is_rtx
from a4d.errors import BackendError
from a4d.image.resize import SIZE
from a4d.model.bundled import resolve_detector_path
from a4d.model.metadata import read_metadata
from a4d.storage import StrPath, check_not_an_input, write_atomically
from a4d_export.graph.fp16 import lower_to_fp16
from a4d_export.graph.turing import replace_matrix_products


def compile_engine(
    detector: StrPath | None, output: StrPath, gpu: str | None = None, max_batch: int = 64, device: int | None = None
) -> None:
    """Compile a detector file into a TensorRT engine.

    Args:
        detector: The detector file, or None for the bundled detector.
        output: The engine file to write.
        gpu: A compute capability such as `sm89`. By default TensorRT-RTX builds for its default set of GPUs, and
            TensorRT for the local GPU.
        max_batch: The largest batch of 224×224 images. Views with crops get proportionally smaller batches.
        device: The index of the local GPU that standard TensorRT builds on. The default is the current one.

    Raises:
        BackendUnavailableError: TensorRT is not installed, or needs a local GPU.
        BackendError: TensorRT does not support `gpu`, or cannot build the graph.
    """
    detector = resolve_detector_path(detector)
    metadata = read_metadata(detector)
    check_not_an_input(output, [detector])
    trt = import_tensorrt(prefer_rtx=gpu is not None)
    gpu = gpu and gpu.lower().replace("_", "")
    with _select_build_device(trt, gpu, device):
        model = onnx.load_model_from_string(detector.read_bytes())
        if metadata.precision != "fp16":
            lower_to_fp16(model)
        batch_limits = plan_batch_limits(max_batch, metadata.has_crops)
        if gpu == "sm75":
            replace_matrix_products(model)
            # For a static shape, the engine would store a convolution's zeroed buffer: 60 MB for the largest view.
            batch_limits = {height: max(limit, 2) for height, limit in batch_limits.items()}
        profiles = [
            {"image": tuple((batch, height, SIZE, 3) for batch in (1, min(16, limit), limit))}
            for height, limit in batch_limits.items()
        ]
        write_atomically(
            output, build_plan(trt, model.SerializeToString(), build_engine_tag(detector, trt), gpu, profiles)
        )


def _select_build_device(trt: Any, gpu: str | None, device: int | None) -> AbstractContextManager[None]:
    """Standard TensorRT builds only on, and for, a local GPU."""
    if is_rtx(trt):
        return nullcontext()
    from a4d.backends.gpu.cuda_runtime import get_compute_capability, resolve_device, select_device

    present = get_compute_capability(device := resolve_device("tensorrt", device))
    if gpu and gpu != present:
        raise BackendError(f"TensorRT builds only for this machine's {present}; install TensorRT-RTX for {gpu}")
    return select_device(device)
