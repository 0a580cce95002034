"""Splits the work on one image across threads."""

from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from typing import TypeVar

Item = TypeVar("Item")
Returned = TypeVar("Returned")


def map_in_parallel(pool: Executor, function: Callable[[Item], Returned], items: Sequence[Item]) -> list[Returned]:
    """The caller runs, from the last, each item that `pool` has not started, so it never waits for a busy pool."""
    try:
        futures = [pool.submit(function, item) for item in items]
    except RuntimeError:  # no thread can start, as during interpreter shutdown
        return list(map(function, items))
    stolen = {index: function(items[index]) for index in reversed(range(len(items))) if futures[index].cancel()}
    return [stolen[index] if index in stolen else future.result() for index, future in enumerate(futures)]
