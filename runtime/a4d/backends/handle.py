"""The lifetime of a backend: opened on demand, closed only when idle, and replaced in a forked child."""

import ctypes
import threading
from collections.abc import Callable
from typing import TypeVar

from a4d.backends import GPU_BACKENDS, Backend, BackendConfig, open_backend
from a4d.errors import A4dError, BackendError, DetectorFileError, format_error
from a4d.fork import register_for_fork
from a4d.model.metadata import read_metadata

Returned = TypeVar("Returned")


class BackendHandle:
    """Without `backend`, the backend `name` is opened on first use."""

    def __init__(self, name: str, config: BackendConfig, backend: Backend | None = None) -> None:
        self.name, self._config, self._backend = name, config, backend
        self._condition, self._user_count = threading.Condition(), 0
        self._is_closed = self._is_forked = False
        register_for_fork(self)

    def run(self, operation: Callable[[Backend], Returned]) -> Returned:
        """Call `operation` with the backend, which stays open until it returns."""
        with self._condition:
            if self._is_closed:
                raise A4dError("the detector is closed")
            backend = self._backend = self._backend or self._open()
            self._user_count += 1
        try:
            return operation(backend)
        except A4dError:
            raise
        except Exception as error:  # each library has its own exception types
            raise BackendError(f"inference failed on backend {self.name!r}: {format_error(error)}") from error
        finally:
            with self._condition:
                self._user_count -= 1
                self._condition.notify_all()

    def close(self) -> None:
        with self._condition:
            self._is_closed = True
            self._condition.wait_for(lambda: not self._user_count)
            backend, self._backend = self._backend, None
        if backend:
            backend.close()

    def reset_after_fork(self) -> None:
        if self._backend:  # Its destructor would join threads that exist only in the parent, so it must never run.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._backend))
        self._backend, self._is_forked = None, True
        self._condition, self._user_count = threading.Condition(), 0

    def _open(self) -> Backend:
        config = self._config
        if self._is_forked and self.name in GPU_BACKENDS:
            raise BackendError(
                f"backend {self.name!r} cannot be used after a fork, because CUDA cannot; "
                "create the detector in the child, or use the 'spawn' start method"
            )
        if config.content is None and read_metadata(config.path) != config.metadata:
            raise DetectorFileError(f"{config.path}: the file changed after the parent process opened it")
        return open_backend(self.name, config)[1]
