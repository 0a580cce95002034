"""The model that Triton's Python backend runs. `a4d package --triton` writes the repository that imports it."""

import json
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import triton_python_backend_utils as triton

from a4d.detector import Detector
from a4d.result import Result
from a4d.server import UPLOAD_LIMITS

OUTPUT_TYPES = {"adversarial": np.bool_, "score": np.float32, "p_value": np.float32}


class TritonPythonModel:
    """Triton fixes the names of this class and its methods."""

    def initialize(self, args: dict[str, str]) -> None:
        directory = Path(args["model_repository"], args["model_version"])
        settings = json.loads((directory / "settings.json").read_text())
        device = int(args["model_instance_device_id"]) if args["model_instance_kind"] == "GPU" else None
        self._detector = Detector(directory / "detector.onnx", device=device, limits=UPLOAD_LIMITS, **settings)

    def execute(self, requests: Sequence[Any]) -> list[Any]:
        batches = [triton.get_input_tensor_by_name(request, "image").as_numpy().ravel() for request in requests]
        results = self._detector.score_many([bytes(image) for batch in batches for image in batch])
        return [_build_response(list(islice(results, len(batch)))) for batch in batches]

    def finalize(self) -> None:
        self._detector.close()


def _build_response(results: Sequence[Result]) -> Any:
    """An image that cannot be scored fails its own request, and no other in the dynamic batch."""
    for index, result in enumerate(results):
        if result.error is not None:
            error = triton.TritonError(f"image {index}: {result.error}", triton.TritonError.INVALID_ARG)
            return triton.InferenceResponse([], error)
    arrays: dict[str, np.ndarray] = {
        name: np.array([getattr(result, name) for result in results], kind) for name, kind in OUTPUT_TYPES.items()
    }
    return triton.InferenceResponse([triton.Tensor(name, values) for name, values in arrays.items()])
