"""ONNX Runtime sessions, and the `cpu` backend."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnxruntime

from a4d.backends import CPU_BATCH_SIZE, BackendConfig, infer_in_chunks
from a4d.image.arrays import Pixels
from a4d.image.crops import count_tiles

# Tiles in one run. CLIP is faster in large batches; the residual network is fastest while its activations fit in cache.
MAX_TILES_WITH_CLIP, MAX_TILES_WITHOUT_CLIP = 512, 64


def open_session(
    model: str | bytes, threads: int, providers: Sequence[Any] = ("CPUExecutionProvider",), flags: Sequence[str] = ()
) -> Any:
    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4  # failures are raised as exceptions
    # Idle threads must not spin: between runs, the decoders and the host's own model need the cores.
    for flag in ("session.force_spinning_stop", *flags):
        options.add_session_config_entry(flag, "1")
    return onnxruntime.InferenceSession(model, options, providers=list(providers), enable_fallback=False)


class CpuBackend:
    lowered_precision: str | None = None
    batch_size = CPU_BATCH_SIZE

    def __init__(self, config: BackendConfig) -> None:
        self._session = open_session(config.content or str(config.path), 1 if config.concurrent else config.threads)
        self._max_tiles = MAX_TILES_WITH_CLIP if config.metadata.has_clip else MAX_TILES_WITHOUT_CLIP

    def infer(self, images: Pixels, outputs: Sequence[str]) -> list[np.ndarray]:
        chunk_size = max(self._max_tiles // count_tiles(images.shape[1]), 1)
        return infer_in_chunks(self._run_session, images, outputs, chunk_size)

    def _run_session(self, images: Pixels, outputs: Sequence[str]) -> list[np.ndarray]:
        return self._session.run(list(outputs), {"image": images})

    def close(self) -> None:
        self._session = None
