"""Progress bars on standard error."""

import sys
from collections.abc import Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")

TERMINAL_DELAY_SECONDS, TERMINAL_INTERVAL_SECONDS = 1.0, 0.1
LOG_INTERVAL_SECONDS = 30.0


def track_progress(items: Iterable[T], total: int | None, label: str) -> Iterator[T]:
    """Yield `items`. A bar appears after 1 second on a terminal, and every 30 seconds in a log."""
    if total == 1:
        yield from items
        return
    from tqdm import tqdm  # slow to import, and one item needs no bar

    is_terminal = sys.stderr.isatty()
    delay, interval = (TERMINAL_DELAY_SECONDS, TERMINAL_INTERVAL_SECONDS) if is_terminal else [LOG_INTERVAL_SECONDS] * 2
    with tqdm(desc=label, total=total, delay=delay, mininterval=interval, leave=not is_terminal) as bar:
        is_visible = False
        for item in items:
            if is_visible:  # The caller may print a row, which must not be appended to the bar.
                bar.clear()
            yield item
            if bar.update():
                is_visible = is_terminal
            elif is_visible:
                bar.refresh()
