"""Ignores Pillow's warnings while a4d decodes, and only on that thread. Under `-W error` they would fail the image.

`warnings.catch_warnings` is not thread-safe, and a plain filter would also hide the warnings about the host's images.
"""

import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

_thread_state = threading.local()


class _MatchesWhileDecoding(type):
    def __subclasscheck__(cls, subclass: type) -> bool:
        return getattr(_thread_state, "is_decoding", False)


class WarningWhileDecoding(Warning, metaclass=_MatchesWhileDecoding):
    """A filter category that matches every warning on a thread inside `ignore_pillow_warnings`, and none elsewhere."""


@contextmanager
def ignore_pillow_warnings() -> Iterator[None]:
    if not warnings.filters or warnings.filters[0][2] is not WarningWhileDecoding:
        warnings.filterwarnings("ignore", category=WarningWhileDecoding)
    _thread_state.is_decoding = True
    try:
        yield
    finally:
        _thread_state.is_decoding = False
