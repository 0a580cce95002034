"""Resets the locks, threads and native sessions that a forked child must not inherit."""

import os
import weakref
from typing import Protocol


class ForkAware(Protocol):
    def reset_after_fork(self) -> None: ...


_registered: "weakref.WeakSet[ForkAware]" = weakref.WeakSet()


def register_for_fork(component: ForkAware) -> None:
    """Call `component.reset_after_fork()` in each forked child, for as long as `component` lives."""
    _registered.add(component)


def _reset_components() -> None:
    for component in list(_registered):
        component.reset_after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_components)
