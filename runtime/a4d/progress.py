"""Progress bars on standard error."""

import sys
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")

TERMINAL_DELAY_SECONDS = 1.0
LOG_INTERVAL_SECONDS = 30.0


def track_progress(items: Iterable[T], total: int | None, label: str) -> Iterator[T]:
    """Yield `items`. A bar appears after 1 second on a terminal, and every 30 seconds in a log."""
    is_terminal = sys.stderr.isatty()
    deadline = time.monotonic() + (TERMINAL_DELAY_SECONDS if is_terminal else LOG_INTERVAL_SECONDS)
    remaining, done_count = iter(items), 0
    for item in remaining:
        yield item
        done_count += 1
        if time.monotonic() >= deadline and done_count != total:
            break
    else:
        return
    from tqdm import tqdm  # slow to import, so short runs do not

    interval = 0.1 if is_terminal else LOG_INTERVAL_SECONDS
    with tqdm(desc=label, total=total, initial=done_count, mininterval=interval, leave=not is_terminal) as bar:
        for item in remaining:
            if is_terminal:  # The caller may print a row, which must not be appended to the bar.
                bar.clear()
            yield item
            if not bar.update() and is_terminal:
                bar.refresh()
