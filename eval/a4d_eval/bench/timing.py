"""Times calls in interleaved slices, so that variation in the machine's speed affects them equally."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from a4d.progress import track_progress

Call = Callable[[], Any]
SLICE_SECONDS = 0.25
MIN_CALL_COUNTS = {50: 5, 95: 100, 99: 500}  # for each percentile
SETTLE_SECONDS = 0.05  # for the previous call's threads to stop spinning


@dataclass(frozen=True)
class Latency:
    """Of one call, in milliseconds. A percentile is None if there were too few calls to estimate it."""

    p50: float | None
    p95: float | None
    p99: float | None
    mean: float
    calls: int
    images_per_second: float


def measure_milliseconds(call: Call) -> float:
    start = time.perf_counter()
    call()
    return 1000 * (time.perf_counter() - start)


def run_interleaved_benchmark(
    calls: Mapping[str, Call], images_per_call: int, rounds: int, label: str, warm_up: int = 2
) -> dict[str, Latency]:
    times: dict[str, list[float]] = {name: [] for name in calls}
    for call in list(calls.values()) * warm_up:
        call()
    for _ in track_progress(range(rounds), rounds, label):
        for name, call in calls.items():
            time.sleep(SETTLE_SECONDS)
            end = time.perf_counter() + SLICE_SECONDS
            while time.perf_counter() < end:
                times[name].append(measure_milliseconds(call))
    return {name: summarize_latencies(values, images_per_call) for name, values in times.items()}


def summarize_latencies(times: list[float], images_per_call: int) -> Latency:
    p50, p95, p99 = (
        round(float(np.percentile(times, percentile)), 3) if len(times) >= min_count else None
        for percentile, min_count in MIN_CALL_COUNTS.items()
    )
    mean = sum(times) / len(times)
    return Latency(p50, p95, p99, round(mean, 3), len(times), round(1000 * images_per_call / mean, 2))
