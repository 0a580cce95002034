"""The few CUDA calls that the GPU backends need, with errors raised and resources released."""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from cuda.bindings import driver
from cuda.bindings import runtime as cudart

from a4d.errors import BackendError, BackendUnavailableError


def check_cuda_status(returned: tuple[Any, ...]) -> Any:
    """Raise BackendError unless the status that starts `returned` is success. Return the first result, if any."""
    status, *results = returned
    if status != cudart.cudaError_t.cudaSuccess:
        raise BackendError(f"CUDA failed with {status.name}")
    return results[0] if results else None


def resolve_device(backend: str, device: int | None) -> int:
    """Return `device`, or by default the thread's current one."""
    status, count = cudart.cudaGetDeviceCount()
    # The status is the same with no driver, whose version is 0.
    if status == cudart.cudaError_t.cudaErrorInsufficientDriver and (version := cudart.cudaDriverGetVersion()[1]):
        raise BackendError(
            f"the NVIDIA driver supports CUDA {version // 1000}.{version % 1000 // 10}, which is too old for the "
            f'installed cuda-bindings; upgrade the driver, or run `pip install "cuda-bindings=={version // 1000}.*"`'
        )
    if status != cudart.cudaError_t.cudaSuccess or not count:
        raise BackendUnavailableError(f"backend {backend!r} needs an NVIDIA GPU, and CUDA finds none ({status.name})")
    if device is not None and not 0 <= device < count:
        raise BackendUnavailableError(f"{device=} does not exist: CUDA finds {count} GPUs, numbered from 0")
    return check_cuda_status(cudart.cudaGetDevice()) if device is None else device


@contextmanager
def select_device(device: int) -> Iterator[None]:
    """Set the thread's current device, and then restore its context, which may be none.

    Restoring with cudaSetDevice would create a context, and take memory, on a GPU that the host never used.
    """
    previous = driver.cuCtxGetCurrent()[1]
    check_cuda_status(cudart.cudaSetDevice(device))
    try:
        yield
    finally:
        driver.cuCtxSetCurrent(previous)


def get_compute_capability(device: int) -> str:
    properties = check_cuda_status(cudart.cudaGetDeviceProperties(device))
    return f"sm{properties.major}{properties.minor}"


def _is_host_node(node: Any) -> bool:
    """On replay, a host callback would free its arguments twice, and a copy would read stale memory."""
    kind = check_cuda_status(cudart.cudaGraphNodeGetType(node))
    if kind != cudart.cudaGraphNodeType.cudaGraphNodeTypeMemcpy:
        return kind == cudart.cudaGraphNodeType.cudaGraphNodeTypeHost
    copy = check_cuda_status(cudart.cudaGraphMemcpyNodeGetParams(node))
    ends = (check_cuda_status(cudart.cudaPointerGetAttributes(end.ptr)).type for end in (copy.srcPtr, copy.dstPtr))
    return any(end != cudart.cudaMemoryType.cudaMemoryTypeDevice for end in ends)


@dataclass(frozen=True)
class Buffer:
    """A flat array in pinned host memory, and the address of as many bytes on the device."""

    host: np.ndarray
    device: int

    def get_device_address(self, region: np.ndarray) -> int:
        return self.device + region.ctypes.data - self.host.ctypes.data


class Stream:
    """A private CUDA stream, which owns the buffers and graphs created through it."""

    def __init__(self, device: int) -> None:
        self.device = device
        self._cleanup = ExitStack()
        self.handle = check_cuda_status(cudart.cudaStreamCreateWithFlags(cudart.cudaStreamNonBlocking))
        self._cleanup.callback(cudart.cudaStreamDestroy, self.handle)

    def select_device(self) -> AbstractContextManager[None]:
        return select_device(self.device)

    def create_child(self) -> "Stream":
        """Return another stream on the same device, which is closed with this one."""
        child = Stream(self.device)
        self._cleanup.callback(child.close)
        return child

    def allocate(self, element_count: int, dtype: np.dtype) -> Buffer:
        size = element_count * dtype.itemsize
        host = check_cuda_status(cudart.cudaHostAlloc(size, cudart.cudaHostAllocDefault))
        self._cleanup.callback(cudart.cudaFreeHost, host)
        return Buffer(np.asarray((ctypes.c_byte * size).from_address(host)).view(dtype), self.allocate_on_device(size))

    def allocate_on_device(self, size: int) -> int:
        address = check_cuda_status(cudart.cudaMalloc(size))
        self._cleanup.callback(cudart.cudaFree, address)
        return address

    def upload(self, buffer: Buffer, region: np.ndarray) -> None:
        """Copy `region`, a contiguous part of `buffer.host`, to the same offset on the device."""
        kind, address = cudart.cudaMemcpyKind.cudaMemcpyHostToDevice, buffer.get_device_address(region)
        check_cuda_status(cudart.cudaMemcpyAsync(address, region.ctypes.data, region.nbytes, kind, self.handle))

    def download(self, buffer: Buffer, region: np.ndarray) -> None:
        """Fill `region`, a contiguous part of `buffer.host`, from the same offset on the device."""
        kind, address = cudart.cudaMemcpyKind.cudaMemcpyDeviceToHost, buffer.get_device_address(region)
        check_cuda_status(cudart.cudaMemcpyAsync(region.ctypes.data, address, region.nbytes, kind, self.handle))

    def copy_on_device(self, target: int, source: int, size: int) -> None:
        kind = cudart.cudaMemcpyKind.cudaMemcpyDeviceToDevice
        check_cuda_status(cudart.cudaMemcpyAsync(target, source, size, kind, self.handle))

    def capture(self, enqueue: Callable[[], None]) -> Callable[[], None]:
        """Capture `enqueue` as a CUDA graph and return its launcher, or `enqueue` if it uses the host."""
        mode = cudart.cudaStreamCaptureMode.cudaStreamCaptureModeThreadLocal
        check_cuda_status(cudart.cudaStreamBeginCapture(self.handle, mode))
        try:
            enqueue()
        finally:
            graph = check_cuda_status(cudart.cudaStreamEndCapture(self.handle))
            self._cleanup.callback(cudart.cudaGraphDestroy, graph)
        count = cudart.cudaGraphGetNodes(graph, 0)[-1]
        if any(map(_is_host_node, check_cuda_status(cudart.cudaGraphGetNodes(graph, count)))):
            return enqueue
        executable = check_cuda_status(cudart.cudaGraphInstantiate(graph, 0))
        self._cleanup.callback(cudart.cudaGraphExecDestroy, executable)
        return lambda: check_cuda_status(cudart.cudaGraphLaunch(executable, self.handle))

    def synchronize(self) -> None:
        check_cuda_status(cudart.cudaStreamSynchronize(self.handle))

    def close(self) -> None:
        self._cleanup.close()
