"""A detector file under evaluation. It runs through the runtime, and its outputs are cached."""

from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch

from a4d.backends.gpu.engine_file import compute_file_hash
from a4d.backends.onnx_runtime import open_session
from a4d.detector import Detector
from a4d.image.crops import copy_crops
from a4d.image.decode import Source
from a4d.image.resize import resize_frame
from a4d.image.views import read_first_view
from a4d.pipeline.scorer import VERDICT_OUTPUTS
from a4d_eval.attacks.white_box import WhiteBoxDetector
from a4d_eval.cache import Arrays, compute_cached_in_chunks, compute_code_digest, compute_digest
from a4d_eval.reference import Reference
from a4d_export.tensors import select_compute_dtype


class DetectorUnderTest:
    def __init__(self, name: str, path: Path, backend: str = "auto") -> None:
        self.name = name
        self.detector = Detector(path, backend, threads=torch.get_num_threads())
        self.metadata = self.detector.metadata
        code = [compute_code_digest(function) for function in (read_first_view, resize_frame, copy_crops)]
        self._key = (compute_file_hash(path), self.detector.backend, self.detector.arithmetic, code)

    def compute_outputs(self, images: np.ndarray) -> Arrays:
        """Score uint8 images of one size, each at that size, as a service would."""
        names = ["score", "p_value", "adversarial", "heads"] + ["similarities", "embedding"] * self.metadata.has_clip

        def compute_chunk(chunk: np.ndarray) -> Arrays:
            views = [read_first_view(image, self.metadata.preprocessing) for image in chunk]
            return dict(zip(names, self.detector.infer_views(views, names)))

        return compute_cached_in_chunks(compute_chunk, images, self._key)

    def score_unrounded(self, images: np.ndarray) -> np.ndarray:
        """Run the same graph with a float input, which no service would receive."""

        def compute_chunk(chunk: np.ndarray) -> Arrays:
            return {"score": self._float_session.run(["score"], {"image": chunk.astype(np.float32)})[0]}

        return compute_cached_in_chunks(compute_chunk, images, self._key)["score"]

    def score_sources(self, sources: Iterable[Source]) -> Arrays:
        """Score images of any sizes and formats, with all their views."""
        results = [result.raise_on_error() for result in self.detector.score_many(sources)]
        return {name: np.array([getattr(result, name) for result in results]) for name in VERDICT_OUTPUTS}

    @cached_property
    def _float_session(self) -> Any:
        model = onnx.load_model_from_string(self.detector.path.read_bytes())
        model.graph.input[0].type.tensor_type.elem_type = onnx.TensorProto.FLOAT
        return open_session(model.SerializeToString(), self.detector.threads)

    def build_white_box(self, low_precision: bool) -> WhiteBoxDetector:
        dtype = select_compute_dtype() if low_precision else torch.float32
        reference = Reference(self.metadata, dtype, path=self.detector.path)
        fingerprint = compute_digest(self._key[0], dtype, *map(compute_code_digest, (Reference, WhiteBoxDetector)))
        return WhiteBoxDetector(fingerprint, reference)
