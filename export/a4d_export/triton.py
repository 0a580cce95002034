"""Writes a model repository for Triton Inference Server's Python backend."""

import json
from pathlib import Path

from a4d.backends import GPU_BACKENDS
from a4d.model.bundled import resolve_detector_path
from a4d.model.false_alarm import check_calibration_count
from a4d.model.metadata import read_metadata
from a4d.storage import StrPath, write_atomically

MODEL_NAME = "a4d"
MODEL_SOURCE = '''"""Triton's entry point. It needs a4d in the Python backend's environment."""

from a4d.triton import TritonPythonModel

__all__ = ["TritonPythonModel"]
'''
CONFIG_TEMPLATE = """name: "%(name)s"
backend: "python"
max_batch_size: 64
dynamic_batching { max_queue_delay_microseconds: 1000 }
instance_group [ { count: 1 kind: %(kind)s } ]
input [ { name: "image" data_type: TYPE_STRING dims: [ 1 ] } ]
output [
  { name: "adversarial" data_type: TYPE_BOOL dims: [ 1 ] reshape: { shape: [ ] } },
  { name: "score" data_type: TYPE_FP32 dims: [ 1 ] reshape: { shape: [ ] } },
  { name: "p_value" data_type: TYPE_FP32 dims: [ 1 ] reshape: { shape: [ ] } }
]
"""


def write_triton_repository(
    model: StrPath | None, repository: StrPath, backend: str = "auto", false_alarm: float | None = None
) -> Path:
    """Add a version of the model `a4d` to a repository. Earlier versions and an existing config.pbtxt are kept.

    Args:
        model: The detector file, or None for the bundled detector.
        repository: The repository's directory, which is created if necessary.
        backend: The backend that the model opens.
        false_alarm: The fraction of clean images to flag. The default is the file's rate.

    Returns:
        The new version's directory.

    Raises:
        A4dError: `model` is not a detector file or cannot support `false_alarm`, or a file cannot be written.
    """
    model, directory = resolve_detector_path(model), Path(repository, MODEL_NAME)
    metadata = read_metadata(model)
    if false_alarm is not None:
        check_calibration_count(metadata.calibration_count, false_alarm)
    versions = [int(path.name) for path in directory.glob("*") if path.name.isdecimal()]
    version_directory = directory / str(max(versions, default=0) + 1)
    write_atomically(version_directory / "detector.onnx", model.read_bytes())
    settings = json.dumps({"backend": backend, "false_alarm": false_alarm})
    write_atomically(version_directory / "settings.json", f"{settings}\n".encode())
    write_atomically(version_directory / "model.py", MODEL_SOURCE.encode())
    if not (config := directory / "config.pbtxt").exists():
        kind = "KIND_GPU" if backend in GPU_BACKENDS else "KIND_CPU"
        write_atomically(config, (CONFIG_TEMPLATE % {"name": MODEL_NAME, "kind": kind}).encode())
    return version_directory
