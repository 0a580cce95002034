"""The `tensorrt` backend: an engine, with an execution context for each input shape."""

from functools import partial
from typing import Any

import numpy as np

from a4d.backends import BackendConfig, cache
from a4d.backends.gpu.engine_file import get_cache_key, import_tensorrt, load_or_build_engine, read_engine
from a4d.backends.gpu.shapes import InputShape
from a4d.backends.gpu.tensorrt_builder import build_plan, get_logger, is_rtx
from a4d.errors import BackendError, BackendUnavailableError, format_install_hint

try:
    from a4d.backends.gpu.base import INPUT_NAME, GpuBackend, Launcher, TensorSpec
    from a4d.backends.gpu.cuda_runtime import Stream, get_compute_capability, resolve_device, select_device
    from a4d.backends.gpu.frames import ViewLauncher
    from a4d.backends.gpu.view_graph import FRAMES_NAME, VIEWS_NAME
except ImportError:
    raise BackendUnavailableError(f"backend 'tensorrt' is not installed; {format_install_hint('tensorrt')}") from None


class TensorRtBackend(GpuBackend):
    name = "tensorrt"
    lowered_precision: str | None = "fp16"

    def __init__(self, config: BackendConfig) -> None:
        plan, self._trt = read_engine(config.engine, config.path) if config.engine else (None, import_tensorrt())
        device = resolve_device(self.name, config.device)
        self._gpu = get_compute_capability(device)
        engine_key = get_cache_key(config.path, self._trt, self._gpu)
        self._kernels_key = f"{engine_key}.kernels"
        plan = plan or load_or_build_engine(config.path, self._trt, self._gpu, device)
        try:
            with select_device(device):
                self._load_engine(config, plan, Stream(device))
        except BackendError:  # so that the next start rebuilds them
            cache.delete_entry(engine_key)
            cache.delete_entry(self._kernels_key)
            raise

    def _load_engine(self, config: BackendConfig, plan: bytes, stream: Stream) -> None:
        self._runtime = self._trt.Runtime(get_logger(self._trt))
        self._engine = engine = self._deserialize_engine(plan)
        tensors = [self._describe_tensor(engine.get_tensor_name(index)) for index in range(engine.num_io_tensors)]
        # The engine has one optimization profile for each padded height.
        profiles = range(engine.num_optimization_profiles)
        largest_shapes = [tuple(engine.get_tensor_profile_shape(INPUT_NAME, index)[2]) for index in profiles]
        batch_limits = {height: batch_size for batch_size, height, *_ in largest_shapes}
        self._contexts: list[Any] = []
        # All contexts run on one stream, one at a time, so they share their activation memory.
        self._activation_bytes = max(engine.device_memory_size_v2, 1)
        self._activation_memory = stream.allocate_on_device(self._activation_bytes)
        if not is_rtx(self._trt):
            super().__init__(config, stream, tensors, batch_limits)
            return
        self._runtime_config = self._create_runtime_config()
        self._kernel_cache = self._runtime_config.create_runtime_cache()
        if stored_kernels := cache.load_entry(self._kernels_key):
            self._kernel_cache.deserialize(stored_kernels)
        self._runtime_config.set_runtime_cache(self._kernel_cache)
        super().__init__(config, stream, tensors, batch_limits)  # its self-test compiles every shape's kernels
        if (kernels := bytes(self._kernel_cache.serialize())) != stored_kernels:
            cache.store_entry(self._kernels_key, kernels)

    def _deserialize_engine(self, plan: bytes) -> Any:
        if (engine := self._runtime.deserialize_cuda_engine(plan)) is None:
            raise BackendError("the engine is corrupt, or built for another GPU; run `a4d compile` on this machine")
        return engine

    def _create_runtime_config(self) -> Any:
        trt, runtime_config = self._trt, self._engine.create_runtime_config()
        runtime_config.cuda_graph_strategy = trt.CudaGraphStrategy.WHOLE_GRAPH_CAPTURE
        # By default, generic kernels would pass the self-test and be replaced by specialized ones afterwards.
        runtime_config.dynamic_shapes_kernel_specialization_strategy = (
            trt.DynamicShapesKernelSpecializationStrategy.EAGER
        )
        runtime_config.set_execution_context_allocation_strategy(trt.ExecutionContextAllocationStrategy.USER_MANAGED)
        return runtime_config

    def _describe_tensor(self, name: str) -> TensorSpec:
        dimensions = [size if size >= 0 else None for size in tuple(self._engine.get_tensor_shape(name))[1:]]
        return TensorSpec(name, dimensions, np.dtype(self._trt.nptype(self._engine.get_tensor_dtype(name))))

    def _build_launcher(self, shape: InputShape) -> Launcher:
        """Each shape gets its own context, since changing a context's shape invalidates its captured graph."""
        captures_itself = is_rtx(self._trt)
        context = self._engine.create_execution_context(
            self._runtime_config if captures_itself else self._trt.ExecutionContextAllocationStrategy.USER_MANAGED
        )
        profile_index = list(self._batch_limits).index(shape.height)
        if not (
            context is not None
            and context.set_optimization_profile_async(profile_index, int(self._stream.handle))
            and context.set_input_shape(INPUT_NAME, self._tensors[INPUT_NAME].resolve_shape(shape))
        ):
            raise BackendError(f"TensorRT cannot create a context for {shape}; the GPU may be out of memory")
        self._contexts.append(context)
        context.set_device_memory(self._activation_memory, self._activation_bytes)
        for name, buffer in self._buffers.items():
            context.set_tensor_address(name, buffer.device)
        enqueue = partial(self._enqueue_inference, context)
        if captures_itself:
            return enqueue
        enqueue()  # the first run after setting a shape does work that cannot be captured
        return self._stream.capture(enqueue)

    def _compile_view_graph(self, model: bytes, frames: tuple[int, ...], views: tuple[int, ...]) -> ViewLauncher:
        context = self._deserialize_engine(
            build_plan(self._trt, model, "a4d-views", self._gpu)
        ).create_execution_context()

        def launch(frames_address: int, views_address: int) -> None:
            if not (
                context.set_tensor_address(FRAMES_NAME, frames_address)
                and context.set_tensor_address(VIEWS_NAME, views_address)
            ):
                raise BackendError("TensorRT refused the frame's address")
            self._enqueue_inference(context)

        return launch

    def _enqueue_inference(self, context: Any) -> None:
        if not context.execute_async_v3(int(self._stream.handle)):
            raise BackendError("TensorRT could not run the engine")

    def _release_model(self) -> None:
        self._contexts.clear()
        self._runtime_config = self._kernel_cache = self._engine = None
