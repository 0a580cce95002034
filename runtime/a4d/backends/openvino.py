"""The `openvino` backend."""

import importlib
import sys
import threading
from collections.abc import Sequence
from contextlib import nullcontext
from importlib.util import find_spec
from typing import Any

import numpy as np

from a4d.backends import CPU_BATCH_SIZE, BackendConfig, Infer, infer_in_chunks, run_self_test
from a4d.errors import BackendUnavailableError, format_install_hint
from a4d.image.arrays import Pixels
from a4d.image.crops import CROP_SIZE, MAX_VIEW_HEIGHT
from a4d.image.resize import SIZE

CONVERTER_MODULE = "openvino.tools.ovc"


def import_openvino() -> Any:
    """Import OpenVINO, but defer its model converter, which reports every import to Google Analytics."""
    if "openvino" not in sys.modules:
        if not find_spec("openvino"):
            raise BackendUnavailableError(f"backend 'openvino' is not installed; {format_install_hint('openvino')}")
        sys.modules[CONVERTER_MODULE] = None  # type: ignore[assignment]
        try:
            vars(importlib.import_module("openvino")).setdefault("__getattr__", _load_deferred_attribute)
        finally:
            del sys.modules[CONVERTER_MODULE]
    return importlib.import_module("openvino")


def _load_deferred_attribute(name: str) -> Any:
    if name == "convert_model":
        return importlib.import_module(CONVERTER_MODULE).convert_model
    if name == "tools":
        importlib.import_module(CONVERTER_MODULE)
        return sys.modules["openvino.tools"]
    raise AttributeError(f"module 'openvino' has no attribute {name!r}")


def has_bfloat16(core: Any) -> bool:
    return core.get_property("CPU", "INFERENCE_PRECISION_HINT").get_type_name() == "bf16"


class OpenVinoBackend:
    """Compiles up to three models, each on first use: one 224×224 image, a full batch of them, and one view with crops.

    A dynamic batch dimension would be slower, and its rounding would depend on the batch size. Nothing is cached on
    disk: verifying and loading a cached CLIP takes as long as compiling it.
    """

    batch_size = CPU_BATCH_SIZE

    def __init__(self, config: BackendConfig) -> None:
        self._config, self._core = config, import_openvino().Core()
        self._model = self._core.read_model(config.content or config.path)
        # In bfloat16, OpenVINO keeps the nodes after the last large layer in FP32. Its FP16 mode, the default
        # on Arm, would lower the head too.
        self.lowered_precision = "bf16" if has_bfloat16(self._core) else None
        self._runners: dict[tuple[int, bool], Infer] = {}
        self._compile_lock = threading.Lock()

    def infer(self, images: Pixels, outputs: Sequence[str]) -> list[np.ndarray]:
        return infer_in_chunks(self._infer_chunk, images, outputs, self.batch_size)

    def _infer_chunk(self, images: Pixels, outputs: Sequence[str]) -> list[np.ndarray]:
        has_crops = images.shape[1] > SIZE
        is_batched = len(images) == self.batch_size and not has_crops and self._config.metadata.has_clip
        if (key := (self.batch_size if is_batched else 1, has_crops)) not in self._runners:
            with self._compile_lock:
                self._runners[key] = self._runners.get(key) or self._compile_runner(*key)
        return infer_in_chunks(self._runners[key], images, outputs, key[0])

    def _compile_runner(self, batch_size: int, has_crops: bool) -> Infer:
        model, config = self._model.clone(), self._config
        model.reshape([batch_size, (SIZE + CROP_SIZE, MAX_VIEW_HEIGHT) if has_crops else SIZE, SIZE, 3])
        properties = {
            "INFERENCE_NUM_THREADS": config.threads,
            "NUM_STREAMS": str(config.threads if config.concurrent else 1),
            "INFERENCE_PRECISION_HINT": self.lowered_precision or "f32",
            "ENABLE_CPU_PINNING": False,  # every process would pin its threads to the same first cores
        }
        runner = _RequestPool(self._core.compile_model(model, "CPU", properties), config.concurrent).infer
        if self._runners:  # open_backend tests the first
            run_self_test("openvino", runner, config, batch_size, SIZE + CROP_SIZE * has_crops)
        return runner

    def close(self) -> None:
        self._model = None
        self._runners.clear()


class _RequestPool:
    """A compiled model's inference requests. Each serves one thread at a time."""

    def __init__(self, compiled_model: Any, concurrent: bool) -> None:
        self._compiled_model, self._concurrent = compiled_model, concurrent
        self._idle: list[Any] = []
        self._lock = nullcontext() if concurrent else threading.Lock()

    def infer(self, images: Pixels, outputs: Sequence[str]) -> list[np.ndarray]:
        with self._lock:
            try:
                request = self._idle.pop()
            except IndexError:
                request = self._compiled_model.create_infer_request()
            if self._concurrent:  # A synchronous call is tied to one stream, even while another is free.
                request.start_async(images, share_inputs=True)
                request.wait()
            else:
                request.infer(images, share_inputs=True, share_outputs=True)
            results = [request.get_tensor(name).data.copy() for name in outputs]
            self._idle.append(request)
        return results
