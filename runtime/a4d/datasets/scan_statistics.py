"""Reduces a scan's rows, in one pass and bounded memory, to what the gallery shows."""

import heapq
import os
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from a4d.datasets.rows import Row, Totals

HISTOGRAM_BIN_COUNT = 20
DEFAULT_ENTRY_LIMIT = 20_000


@dataclass
class ScanStatistics:
    totals: Totals = field(default_factory=Totals)
    totals_by_source: dict[str, Totals] = field(default_factory=lambda: defaultdict(Totals))  # by shard or directory
    histogram: list[int] = field(default_factory=lambda: [0] * HISTOGRAM_BIN_COUNT)  # of p-values
    flagged: list[Row] = field(default_factory=list)  # most suspicious first
    unscored: list[Row] = field(default_factory=list)


def compute_statistics(rows: Iterable[Row], limit: int) -> ScanStatistics:
    """Keep the `limit` highest-scoring flagged rows, and the first `limit` error rows."""
    statistics = ScanStatistics()
    heap: list[tuple[float, int, Row]] = []
    for index, row in enumerate(rows):
        is_container = row.member is not None or row.frame is not None or row.path in statistics.totals_by_source
        source = row.path if is_container else os.path.dirname(row.path) or "."  # noqa: PTH120 - it may be a URL
        statistics.totals.add_row(row)
        statistics.totals_by_source[source].add_row(row)
        if row.result.error is None:
            statistics.histogram[min(int(row.result.p_value * HISTOGRAM_BIN_COUNT), HISTOGRAM_BIN_COUNT - 1)] += 1
        elif len(statistics.unscored) < limit:
            statistics.unscored.append(row)
        if row.is_flagged:
            (heapq.heappush if len(heap) < limit else heapq.heappushpop)(heap, (row.result.score, -index, row))
    statistics.flagged = [row for *_, row in sorted(heap, reverse=True)]
    return statistics
