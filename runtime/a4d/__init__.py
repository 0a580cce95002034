"""Tells whether an image carries an adversarial perturbation."""

import importlib
import os
from typing import TYPE_CHECKING, Any

from a4d.detector import Detector
from a4d.errors import A4dError, BackendError, BackendUnavailableError, DetectorFileError, ImageError, OverloadedError
from a4d.image.limits import Limits
from a4d.result import BatchResult, FrameResult, Result

if TYPE_CHECKING:
    from a4d.image.sanitize import sanitize

__version__ = "0.3.0"

# ONNX Runtime's wheels report usage over HTTPS unless this is set before they load.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

__all__ = [
    "A4dError",
    "BackendError",
    "BackendUnavailableError",
    "BatchResult",
    "Detector",
    "DetectorFileError",
    "FrameResult",
    "ImageError",
    "Limits",
    "OverloadedError",
    "Result",
    "sanitize",
]
_LAZY_MODULES = ("drift", "explain", "scan", "torch", "art")


def __getattr__(name: str) -> Any:
    if name == "sanitize":  # numpy.random is slow to import
        return importlib.import_module(f"{__name__}.image.sanitize").sanitize
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.{name}")
