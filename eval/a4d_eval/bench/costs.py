"""What one detector costs beyond its throughput: start-up, memory, and where an image's time goes."""

import re
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial

import numpy as np

from a4d.detector import Detector
from a4d.image.arrays import Pixels
from a4d.image.decode import decode_frames
from a4d.image.views import read_first_view
from a4d_eval.bench.timing import Latency, measure_milliseconds

REPEATS = 3
OVERHEAD_SECONDS = 1.0
STAGE_FILE_COUNT = 16
PEAK_MEMORY_SCRIPT = "import a4d.cli; a4d.cli.main(); print(open('/proc/self/status').read())"


@dataclass(frozen=True)
class Stages:
    """Milliseconds per image, one stage at a time. A scan overlaps them."""

    decode: float
    resize: float  # and crop
    transfer: float  # into one array
    inference: float  # of a 224×224 view, with its upload to a GPU


def measure_cold_start(detector: Detector, file: str) -> float:
    """Seconds for a new `a4d score` process to score one file and exit. Caches on disk are warm."""
    run = partial(
        subprocess.run,
        [sys.executable, "-m", "a4d", *_list_score_arguments(detector, [file])],
        capture_output=True,
        check=True,
    )
    return round(float(np.median([measure_milliseconds(run) for _ in range(REPEATS)])) / 1000, 3)


def measure_peak_memory(detector: Detector, files: Sequence[str], batch: int) -> int | None:
    """Resident megabytes of `a4d score`, on Linux. `ru_maxrss` would start at the parent's figure."""
    command = [sys.executable, "-c", PEAK_MEMORY_SCRIPT, *_list_score_arguments(detector, files), "--batch", str(batch)]
    peak = re.search(rb"\nVmHWM:\s*(\d+) kB", subprocess.run(command, capture_output=True).stdout)
    return round(int(peak[1]) * 1024 / 1e6) if peak else None


def measure_score_overhead(detector: Detector, pixels: Pixels) -> float:
    """Milliseconds that `Detector.score` adds to the backend's own time: the median over adjacent pairs."""
    added, end = [], time.perf_counter() + OVERHEAD_SECONDS
    while time.perf_counter() < end:
        bare = measure_milliseconds(partial(detector.infer, pixels[None]))
        added.append(measure_milliseconds(partial(detector.score, pixels)) - bare)
    return round(float(np.median(added)), 3)


def measure_stages(detector: Detector, files: Sequence[str], pixels: Pixels, inference: Latency) -> Stages:
    files, decoding, resizing = files[:STAGE_FILE_COUNT], 0.0, 0.0
    for file in files:
        with closing(decode_frames(file)) as frames:
            start = time.perf_counter()
            frame = next(frames)
            decoding += 1000 * (time.perf_counter() - start)
            resizing += measure_milliseconds(partial(read_first_view, frame, detector.metadata.preprocessing))
    stacking = min(measure_milliseconds(partial(np.stack, list(pixels))) for _ in range(REPEATS))
    times = decoding / len(files), resizing / len(files), stacking / len(pixels), inference.mean / len(pixels)
    return Stages(*(round(value, 3) for value in times))


def _list_score_arguments(detector: Detector, files: Sequence[str]) -> list[str]:
    options = ["--backend", detector.backend, "--threads", str(detector.threads)]
    return ["score", str(detector.path.absolute()), *files, *options]
