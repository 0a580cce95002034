"""The PyTorch device, and conversions between pixels and tensors."""

import ctypes
import platform

import numpy as np
import torch

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4


def to_tensor(pixels: np.ndarray) -> torch.Tensor:
    """N×H×W×3 in 0-255 to N×3×H×W in [0, 1]."""
    return torch.tensor(pixels, device=DEVICE).permute(0, 3, 1, 2).float().contiguous() / 255


def to_pixel_values(images: torch.Tensor) -> np.ndarray:
    """The reverse of `to_tensor`, not yet rounded."""
    return (images.detach().permute(0, 2, 3, 1) * 255).contiguous().cpu().numpy()


def select_compute_dtype() -> torch.dtype:
    """Return bfloat16 on a CPU that has instructions for it, where it is two or three times as fast."""
    native = DEVICE.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if native else torch.float32


def retain_freed_memory() -> None:
    """Stop glibc from returning activations to the kernel: the page faults halve PyTorch's speed.

    It affects the whole process, so only command-line entry points and their worker processes call it.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_TRIM_THRESHOLD, 2**31 - 1)
