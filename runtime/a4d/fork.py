"""State that a forked child must not inherit: locks, threads and native sessions."""

import ctypes
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any, Generic, TypeVar

Value = TypeVar("Value")


class ProcessLocal(Generic[Value]):
    """One value for each process: `initial` in this one if it is given, and otherwise `create()` on first use."""

    def __init__(self, create: Callable[[], Value], initial: Value | None = None) -> None:
        self._create, self._value, self._lock = create, initial, threading.Lock()
        _instances.add(self)

    def get(self) -> Value:
        with self._lock:
            if self._value is None:
                self._value = self._create()
            return self._value


_instances: "weakref.WeakSet[ProcessLocal[Any]]" = weakref.WeakSet()


def _discard_inherited_values() -> None:
    for instance in list(_instances):
        # A native session's destructor would join threads that exist only in the parent, so it must never run.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(instance._value))
        instance._value, instance._lock = None, threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_discard_inherited_values)
