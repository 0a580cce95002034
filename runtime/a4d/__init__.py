"""Tells whether an image carries an adversarial perturbation."""

import importlib
import os
from typing import TYPE_CHECKING, Any

from a4d.errors import A4dError, BackendError, BackendUnavailableError, DetectorFileError, ImageError, OverloadedError

if TYPE_CHECKING:
    from a4d.detector import Detector
    from a4d.image.limits import Limits
    from a4d.image.sanitize import sanitize
    from a4d.result import BatchResult, FrameResult, Result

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
# These are imported on first use, because numpy and Pillow take far longer to import than this module.
_LAZY_MODULES = ("drift", "explain", "scan", "torch", "art")
_MODULES_BY_NAME = {"Detector": "detector", "Limits": "image.limits", "sanitize": "image.sanitize"} | dict.fromkeys(
    ("BatchResult", "FrameResult", "Result"), "result"
)


def __getattr__(name: str) -> Any:
    if name in _MODULES_BY_NAME:
        return getattr(importlib.import_module(f"{__name__}.{_MODULES_BY_NAME[name]}"), name)
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.{name}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
