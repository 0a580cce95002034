"""Times detector files on each backend: from an input to its verdict, for a scan of files, and inference alone."""

import sys
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

import numpy as np

from a4d.backends import BACKENDS, GPU_BACKENDS
from a4d.detector import Detector
from a4d.errors import BackendError
from a4d.image.arrays import Pixels
from a4d.image.limits import Size
from a4d.image.resize import SIZE, read_first_frame
from a4d_eval.bench import costs
from a4d_eval.bench.inputs import encode_jpeg, make_frame, select_files
from a4d_eval.bench.timing import Call, Latency, run_interleaved_benchmark
from a4d_eval.environment import get_machine_name, list_library_versions

if TYPE_CHECKING:
    from a4d_eval.bench.peers import Peers

PAPER_BATCH = 64
FILE_ROUNDS = 3


@dataclass(frozen=True)
class Settings:
    batches: Sequence[int]
    threads: int
    rounds: int
    files: Sequence[str] = ()
    sizes: Sequence[Size] = ()
    device: int | None = None


@dataclass(frozen=True)
class Row:
    name: str
    source: str  # "files" times a scan, "pixels" the inference of one batch, and any other value names one input
    batch: int
    latency: Latency
    peer: bool
    stages: costs.Stages | None = None
    peak_megabytes: int | None = None


@dataclass(frozen=True)
class Benchmark:
    machine: str
    versions: dict[str, str]
    threads: int
    file_count: int
    rows: list[Row]
    cold_start_seconds: dict[str, float]
    score_overhead_milliseconds: dict[str, float]


def run_benchmark(models: Sequence[Path], backend: str | None, with_peers: bool, settings: Settings) -> Benchmark:
    """Without `backend`, each one that works here."""
    with ExitStack() as stack:
        directory = Path(stack.enter_context(TemporaryDirectory()))
        detectors = {
            f"{model.stem} on {detector.backend}": stack.enter_context(detector)
            for model in models
            for detector in _open_detectors(model, backend, settings)
        }
        files, peers = select_files(settings.files, directory), None
        if with_peers:
            from a4d_eval.bench.peers import Peers  # needs PyTorch

            peers = Peers(next(iter(detectors.values())).metadata, settings.threads, directory)
        rows = _benchmark_inputs(detectors, peers, files[0], settings)
        rows += _benchmark_files(detectors, peers, files, settings)
        pixels = np.stack([read_first_frame(file) for file in files])
        for batch in sorted({*settings.batches, *([PAPER_BATCH] if peers and peers.has_gpu else [])}):
            rows += _benchmark_inference(detectors, peers, files, np.resize(pixels, (batch, SIZE, SIZE, 3)), settings)
        cold = {name: costs.measure_cold_start(detector, files[0]) for name, detector in detectors.items()}
        overhead = {name: costs.measure_score_overhead(detector, pixels[0]) for name, detector in detectors.items()}
    return Benchmark(get_machine_name(), list_library_versions(), settings.threads, len(files), rows, cold, overhead)


def _benchmark_inputs(
    detectors: dict[str, Detector], peers: "Peers | None", file: str, settings: Settings
) -> list[Row]:
    images: dict[str, Pixels | bytes] = {}
    for width, height in settings.sizes:
        images[f"{width}x{height} frame"] = frame = make_frame(file, (width, height))
        images[f"{width}x{height} JPEG"] = encode_jpeg(frame)
    images[f"{SIZE}x{SIZE} array"] = read_first_frame(file)
    rows = []
    for source, image in images.items():
        calls: dict[str, Call] = {name: partial(detector.score, image) for name, detector in detectors.items()}
        calls |= peers.build_input_calls(image) if peers else {}
        latencies = run_interleaved_benchmark(calls, 1, settings.rounds, source)
        rows += [Row(name, source, 1, latency, name not in detectors) for name, latency in latencies.items()]
    return rows


def _benchmark_files(
    detectors: dict[str, Detector], peers: "Peers | None", files: list[str], settings: Settings
) -> list[Row]:
    def scan_files(detector: Detector, paths: list[str]) -> None:
        list(detector.score_many(paths))

    batch = max(settings.batches)
    for detector in detectors.values():
        scan_files(detector, files[:2])  # compiles its models
    calls: dict[str, Call] = {name: partial(scan_files, detector, files) for name, detector in detectors.items()}
    calls |= peers.build_scan_calls(files, batch) if peers else {}
    latencies = run_interleaved_benchmark(calls, len(files), min(settings.rounds, FILE_ROUNDS), "files", 0)
    memory = {name: costs.measure_peak_memory(d, files[: 3 * batch], batch) for name, d in detectors.items()}
    return [
        Row(name, "files", batch, latency, name not in detectors, None, memory.get(name))
        for name, latency in latencies.items()
    ]


def _benchmark_inference(
    detectors: dict[str, Detector], peers: "Peers | None", files: list[str], pixels: Pixels, settings: Settings
) -> list[Row]:
    batch = len(pixels)
    calls: dict[str, Call] = {name: partial(detector.infer, pixels) for name, detector in detectors.items()}
    calls |= peers.build_inference_calls(pixels) if peers else {}
    latencies = run_interleaved_benchmark(calls, batch, settings.rounds, f"batch {batch}")
    stages = {name: costs.measure_stages(d, files, pixels, latencies[name]) for name, d in detectors.items()}
    return [
        Row(name, "pixels", batch, latency, name not in detectors, stages.get(name))
        for name, latency in latencies.items()
    ]


def _open_detectors(model: Path, backend: str | None, settings: Settings) -> list[Detector]:
    if backend:
        return [Detector(model, backend, settings.threads, device=settings.device, batch_size=max(settings.batches))]
    opened = []
    for name in BACKENDS:
        try:
            opened.append(
                Detector(
                    model,
                    name,
                    settings.threads,
                    device=settings.device if name in GPU_BACKENDS else None,
                    batch_size=max(settings.batches),
                )
            )
        except BackendError as error:
            if name == "cpu":
                raise
            print(f"skipped {name}: {error}", file=sys.stderr)
    return opened
