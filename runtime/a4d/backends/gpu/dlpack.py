"""Reads the address and layout of a DLPack tensor, without importing its library."""

import ctypes
import sys
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np

from a4d.image.arrays import check_unit_range

UINT8 = (1, 8, 1)  # type code, bits, lanes


class _DLTensor(ctypes.Structure):
    _fields_ = [
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    ]


_get_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


@dataclass(frozen=True)
class DeviceTensor:
    """A uint8 tensor. `capsule` keeps its memory alive."""

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    capsule: object


def borrow_as_uint8(tensor: Any, stream: int) -> DeviceTensor | None:
    """Make `stream` wait for the work queued on `tensor`, and describe it. Return None for an unsupported type.

    Floats in [0, 1] are first rounded to 8 bits by the tensor's own library.
    """
    is_torch = isinstance(tensor, getattr(sys.modules.get("torch"), "Tensor", ()))
    if "float" in str(tensor.dtype):
        floats = tensor.detach().float() if is_torch else tensor.astype("float32")
        check_unit_range(floats)
        levels = (floats * 255).round()
        tensor = levels.byte() if is_torch else levels.astype("uint8")
    # PyTorch exports only from its own current device, which cudaSetDevice does not always change.
    with sys.modules["torch"].cuda.device(tensor.device) if is_torch else nullcontext():
        capsule = tensor.__dlpack__(stream=stream)
    header = _DLTensor.from_address(_get_capsule_pointer(capsule, b"dltensor"))
    if (header.code, header.bits, header.lanes) != UINT8:
        return None
    shape = tuple(header.shape[: header.ndim])
    strides = header.strides[: header.ndim] if header.strides else np.cumprod((1, *shape[:0:-1]))[::-1].tolist()
    return DeviceTensor(header.data + header.byte_offset, shape, tuple(strides), capsule)
