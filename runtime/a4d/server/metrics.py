"""Prometheus metrics: outcomes, scoring times, p-values, and the drift test over the latest images."""

from bisect import bisect_left
from collections import deque
from collections.abc import Iterator
from typing import get_args

from prometheus_client import CollectorRegistry, Counter, Histogram
from prometheus_client.core import GaugeMetricFamily

from a4d.drift import MIN_IMAGES, measure_drift
from a4d.guard.policy import Action
from a4d.model.metadata import Metadata
from a4d.result import Result

DRIFT_WINDOW_SIZE = 1000
P_VALUE_BOUNDS = (0.001, 0.01, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1.0)
OUTCOMES = ("clean", "adversarial", "unreadable", "too_large", "incomplete", "overloaded", "cancelled", "failed")


class Metrics:
    """The metrics do not distinguish between flagged images: a client could otherwise search for a lower score."""

    def __init__(self, metadata: Metadata) -> None:
        self._metadata, self.registry = metadata, CollectorRegistry()
        rate = metadata.false_alarm
        self._bounds = [rate, *(bound for bound in P_VALUE_BOUNDS if bound > rate)]
        requests = Counter("a4d_requests", "Uploads, by outcome", ["outcome"], registry=self.registry)
        self.outcomes = {outcome: requests.labels(outcome) for outcome in OUTCOMES}
        actions = Counter("a4d_guard_requests", "Chat requests, by action", ["action"], registry=self.registry)
        self.guard_actions = {action: actions.labels(action) for action in get_args(Action)}
        self._seconds = Histogram("a4d_scoring_seconds", "From a whole upload to its verdict", registry=self.registry)
        self._p_values = Histogram("a4d_p_value", "P-values of images", buckets=self._bounds, registry=self.registry)
        self._window: deque[float] = deque(maxlen=DRIFT_WINDOW_SIZE)
        self.registry.register(self)

    def record_result(self, result: Result, seconds: float) -> None:
        self.outcomes["adversarial" if result.adversarial else "clean"].inc()
        self._seconds.observe(seconds)
        p_value = self._metadata.false_alarm if result.adversarial else result.p_value
        self._window.append(p_value)
        # The bucket's bound is recorded, since the histogram's sum would reveal each exact value.
        self._p_values.observe(self._bounds[bisect_left(self._bounds, p_value)])

    def collect(self) -> Iterator[GaugeMetricFamily]:
        yield GaugeMetricFamily("a4d_drift_window_images", "Images in the drift test's window", len(self._window))
        if len(self._window) >= MIN_IMAGES:
            drift = measure_drift(list(self._window), self._metadata)
            yield GaugeMetricFamily("a4d_drift_detected", "1 if the window differs from the calibration", drift.drifted)
            yield GaugeMetricFamily("a4d_drift_alarm_rate", "The fraction of the window flagged", drift.alarm_rate)
            yield GaugeMetricFamily(
                "a4d_drift_distance", "Its distance from uniform p-values", round(drift.distance, 2)
            )
