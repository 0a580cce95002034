"""Validates and converts arrays, and tensors that support DLPack."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from a4d.errors import ImageError, format_error

Pixels = NDArray[np.uint8]
CHANNEL_ORDERS = ("rgb", "bgr")
DLPACK_CUDA, DLPACK_HOST_TYPES = 2, (1, 3, 11)  # device types: the host's are CPU, and CUDA's and ROCm's pinned memory
RANGE_TOLERANCE = 0.5 / 255  # values this far outside [0, 1] still round to a valid level


def is_array(source: object) -> bool:
    return hasattr(source, "__dlpack__")


def check_channel_order(channel_order: str) -> None:
    if channel_order.lower() not in CHANNEL_ORDERS:
        raise ValueError(f"{channel_order=} is not one of {', '.join(CHANNEL_ORDERS)}")


def to_rgb_array(source: Any, channel_order: str = "rgb") -> Pixels:
    """Return one image as a uint8 H×W×3 RGB view of `source`. A tensor may also be 3×H×W, as PyTorch stores images."""
    array = _to_numpy(source)
    if array is not source and array.ndim == 3 and array.shape[0] == 3 != array.shape[2]:
        array = array.transpose(1, 2, 0)
    return _validate_image(array)[..., :: -1 if channel_order.lower() == "bgr" else 1]


def to_pixel_batch(source: Any) -> Pixels:
    """Return a batch as uint8 N×H×W×3. Floats in [0, 1] are rounded to 8 bits, and one channel is repeated."""
    if not is_array(source):
        raise ImageError(f"the batch is a {type(source).__name__}; pass one array or tensor, without the labels")
    batch = _to_numpy(source)
    is_float = batch.dtype.kind == "f"
    if not is_float and batch.dtype != np.uint8:
        raise ImageError(f"the batch is {batch.dtype}; expected uint8, or floats in [0, 1]")
    channel_axis = find_channel_axis(batch.shape, is_float)
    if is_float:
        if batch.size:
            check_unit_range(batch)
        batch = np.rint(np.multiply(batch, 255, dtype=np.float32)).astype(np.uint8)
    batch = np.moveaxis(batch, channel_axis, 3)
    return np.broadcast_to(batch, (*batch.shape[:3], 3))


def find_channel_axis(shape: Sequence[int], is_float: bool) -> int:
    """Return 1 or 3. Where both fit, a batch of floats has PyTorch's layout."""
    axes = [axis for axis in (1, 3) if len(shape) == 4 and shape[axis] in (1, 3)]
    if not axes or (len(axes) == 2 and not is_float):
        raise ImageError(f"the batch's shape is {shape}; expected exactly one of Nx3xHxW and NxHxWx3")
    return axes[0]


def check_unit_range(batch: Any) -> None:
    low, high = float(batch.min()), float(batch.max())
    if not -RANGE_TOLERANCE < low <= high < 1 + RANGE_TOLERANCE:
        raise ImageError(
            f"the batch's values span [{low:.3g}, {high:.3g}], outside [0, 1]; "
            "score it before it is normalized, or divide 0-255 values by 255"
        )


def copy_pixels(source: np.ndarray, target: np.ndarray) -> None:
    """Copy H×W×C pixels. Where rows are not contiguous, numpy is several times faster one channel at a time."""
    if source.strides[1:] == (source.shape[2] * source.itemsize, source.itemsize):
        target[...] = source
    else:
        for channel in range(source.shape[2]):
            target[..., channel] = source[..., channel]


def to_pil_image(pixels: Pixels) -> Image.Image:
    """Pillow swaps the channels of a reversed view as it copies, which is as fast as a plain copy."""
    if (bgr := pixels[..., ::-1]).flags.c_contiguous:
        return Image.frombuffer("RGB", (pixels.shape[1], pixels.shape[0]), bgr, "raw", "BGR", 0, 1)
    return Image.fromarray(pixels)


def _to_numpy(source: Any) -> np.ndarray:
    if isinstance(source, np.ndarray):
        return source
    if hasattr(source, "detach"):  # DLPack exports no PyTorch tensor that has a gradient, and numpy has no bfloat16
        source = source.detach().cpu()
        source = source.float() if source.is_floating_point() else source
    try:
        on_cpu = source.__dlpack_device__()[0] in DLPACK_HOST_TYPES
        return np.from_dlpack(source) if on_cpu else np.from_dlpack(source, device="cpu")  # this copy needs numpy 2.1
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise ImageError(f"cannot copy the {type(source).__name__} to the CPU: {format_error(error)}") from error


def _validate_image(array: np.ndarray) -> Pixels:
    """Nothing is cast: a wrong conversion would erase a perturbation."""
    if array.dtype.kind == "f":
        if not np.isfinite(array).all():
            raise ImageError("the array holds NaN or infinity; pass the uint8 pixels it was made from")
        raise ImageError(
            f"the array is {array.dtype}, not uint8; pass a batch in [0, 1] to score_batch, or undo any "
            "normalization, scale to 0-255 and call .round().astype('uint8')"
        )
    if array.dtype != np.uint8:
        raise ImageError(f"the array is {array.dtype}, not uint8; scale it to 0-255, then call .astype('uint8')")
    if array.ndim == 3 and array.shape[2] == 3:
        return array
    if array.ndim == 4:
        remedy = "pass a batch to score_batch or score_many"
    elif array.ndim == 3 and array.shape[0] == 3:
        remedy = "it looks channels-first, so call .transpose(1, 2, 0)"
    elif array.ndim == 3 and array.shape[2] == 4:
        remedy = "to score its alpha channel too, pass PIL.Image.fromarray(array)"
    else:
        remedy = "for a grey image, repeat it into three channels"
    raise ImageError(f"the array's shape is {array.shape}, not HxWx3 RGB; {remedy}")
