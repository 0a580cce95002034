"""Builds a TensorRT plan from an ONNX model."""

from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any

from a4d.errors import BackendError, logger

ShapeRange = tuple[tuple[int, ...], ...]  # the smallest, the most common and the largest


def is_rtx(trt: Any) -> bool:
    """Whether `trt` is TensorRT-RTX, which builds for a named GPU and compiles its kernels at load time."""
    return hasattr(trt, "CudaGraphStrategy")


@cache
def get_logger(trt: Any) -> Any:
    """Return the process's one TensorRT logger, which forwards to `logging`. The default writes to standard output."""

    class ForwardingLogger(trt.ILogger):
        last_error = ""

        def log(self, severity: Any, message: str) -> None:
            if severity in (trt.ILogger.INTERNAL_ERROR, trt.ILogger.ERROR):
                self.last_error = " ".join(message.split())
                logger.warning("TensorRT: %s", self.last_error)
            else:
                logger.debug("TensorRT: %s", message)

    return ForwardingLogger()


def build_plan(
    trt: Any, model: bytes, name: str, gpu: str | None, profiles: Iterable[Mapping[str, ShapeRange]] = ()
) -> bytes:
    """`gpu` is a compute capability such as `sm89`. Standard TensorRT ignores it, and builds for the current device."""
    (trt_logger := get_logger(trt)).last_error = ""
    builder = trt.Builder(trt_logger)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, trt_logger)
    if not parser.parse(model):
        raise BackendError(f"TensorRT cannot parse the graph: {parser.get_error(0).desc()}")
    network.name = name
    config = builder.create_builder_config()
    config.clear_flag(trt.BuilderFlag.TF32)  # it would round what the graph keeps in FP32
    for ranges in profiles:
        profile = builder.create_optimization_profile()
        for input_name, shapes in ranges.items():
            profile.set_shape(input_name, *shapes)
        config.add_optimization_profile(profile)
    if gpu and is_rtx(trt):
        _set_target_gpu(trt, config, gpu)
    if (plan := builder.build_serialized_network(network, config)) is None:
        raise BackendError(f"TensorRT could not build an engine: {trt_logger.last_error or 'it logged no cause'}")
    return bytes(plan)


def list_rtx_targets(trt: Any) -> dict[str, Any]:
    return {name.lower(): value for name, value in trt.ComputeCapability.__members__.items() if name[:2] == "SM"}


def _set_target_gpu(trt: Any, config: Any, gpu: str) -> None:
    if gpu not in (targets := list_rtx_targets(trt)):
        raise BackendError(f"TensorRT-RTX does not build for {gpu!r}; choose from {', '.join(targets)}")
    config.num_compute_capabilities = 1
    if not config.set_compute_capability(targets[gpu], 0):
        raise BackendError(f"TensorRT-RTX refused the target {gpu}")
