"""One instance of a backend, opened on first use."""

import threading
from collections.abc import Callable
from typing import TypeVar

from a4d.backends import GPU_BACKENDS, Backend, BackendConfig, open_backend
from a4d.errors import A4dError, BackendError, DetectorFileError, format_error
from a4d.model.metadata import read_metadata

Returned = TypeVar("Returned")


class BackendHandle:
    """Without `backend`, the backend `name` is opened on first use. The owner closes it only when it is idle."""

    def __init__(self, name: str, config: BackendConfig, backend: Backend | None = None) -> None:
        self.name, self._config, self._backend, self._lock = name, config, backend, threading.Lock()

    def run(self, operation: Callable[[Backend], Returned]) -> Returned:
        """Call `operation` with the backend, and translate its library's exceptions."""
        with self._lock:
            backend = self._backend = self._backend or self._open()
        try:
            return operation(backend)
        except (A4dError, MemoryError):
            raise
        except Exception as error:  # each library has its own exception types
            raise BackendError(f"inference failed on backend {self.name!r}: {format_error(error)}") from error

    def close(self) -> None:
        with self._lock:
            backend, self._backend = self._backend, None
        if backend:
            backend.close()

    def _open(self) -> Backend:
        config = self._config
        if self.name in GPU_BACKENDS:  # only a forked child has no instance of one
            raise BackendError(
                f"backend {self.name!r} cannot be used after a fork, because CUDA cannot; "
                "create the detector in the child, or use the 'spawn' start method"
            )
        if config.content is None and read_metadata(config.path) != config.metadata:
            raise DetectorFileError(f"{config.path}: the file changed after the parent process opened it")
        return open_backend(self.name, config)[1]
