"""The `fast` detector that ships in the wheel, and how a detector file is told from an image."""

import re
from pathlib import Path

from a4d.scan import IMAGE_SIGNATURES, read_header
from a4d.storage import StrPath

BUNDLED_DETECTOR = Path(__file__).with_name("bundled.onnx")
ONNX_SIGNATURE = re.compile(rb"\x08.\x12", re.DOTALL)  # ModelProto's ir_version, then its producer_name


def resolve_detector_path(path: StrPath | None) -> Path:
    return BUNDLED_DETECTOR if path is None else Path(path)


def is_detector_file(path: StrPath) -> bool:
    """Decide by content. A `.onnx` name also counts unless it is an image, so that a bad file gets its own error."""
    header = read_header(Path(path))
    named_as_model = Path(path).suffix.lower() == ".onnx" and not Path(path).is_dir()
    return bool(ONNX_SIGNATURE.match(header)) or (named_as_model and not IMAGE_SIGNATURES.match(header))
