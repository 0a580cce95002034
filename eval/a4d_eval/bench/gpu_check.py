"""`make gpu-check`: parity and speed of each GPU path that is installed. It needs no network and no open_clip."""

import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch

from a4d.detector import Detector
from a4d.errors import BackendUnavailableError, format_error
from a4d.image.resize import read_first_frame
from a4d.model.metadata import METHODS
from a4d_eval.bench.inputs import make_frame
from a4d_eval.bench.peers import CPU, Peer, build_fp16_variants, build_torch_peer
from a4d_eval.bench.random_clip import RandomClip
from a4d_eval.bench.timing import run_interleaved_benchmark
from a4d_eval.datasets.samples import list_sample_photos
from a4d_eval.environment import format_report
from a4d_eval.reference import Reference
from a4d_eval.verify import TOLERANCES
from a4d_export.tensors import DEVICE, to_tensor


def check_gpu_paths(
    clip: RandomClip, device: torch.device, backends: Sequence[str], batches: Sequence[int], rounds: int = 5
) -> bool:
    """Print a report with a line for each path, and tell whether all that are installed were correct."""
    torch.backends.cudnn.allow_tf32 = False
    photos = np.stack([read_first_frame(photo) for photo in list_sample_photos()])
    images = np.concatenate([photos, photos[:, ::-1], photos[:, :, ::-1]])
    paths: dict[str, Peer] = {}
    failures, lines = [], []

    def try_path(name: str, make: Callable[[], Peer], expected: np.ndarray, deviation: float) -> None:
        try:
            path = make()
            # Each size twice, on other images: a replayed CUDA graph must not return what it last held.
            selections = [np.arange(start, start + n) % len(images) for start in (0, 1) for n in batches]
            errors = [np.abs(np.ravel(path(images[rows])()) - expected[rows]).max() for rows in selections]
        except Exception as error:  # a path that breaks must not hide the others' results
            unavailable = isinstance(error, BackendUnavailableError)
            lines.append(f"{'skipped' if unavailable else 'FAILED':<8}{name}: {format_error(error)}")
            failures.extend([] if unavailable else [name])
            return
        correct = (largest := np.max(errors) / deviation) <= TOLERANCES["fp16"]
        lines.append(f"{'ok' if correct else 'FAILED':<8}{name}: largest error {largest:.4f} clean standard deviations")
        failures.extend([] if correct else [name])
        paths[name] = path

    with ExitStack() as stack:
        directory = Path(stack.enter_context(TemporaryDirectory()))

        def open_peer(file: Path, backend: str) -> Peer:
            detector = stack.enter_context(Detector(file, backend))
            return lambda pixels: partial(detector.infer, pixels, ["score"])

        for method in METHODS:
            metadata = clip.export_detector(method, images, file := directory / f"{method}.onnx")
            reference = partial(Reference, metadata, tower=clip, prompt_matrix=clip.prompt_matrix)
            expectation = reference(device=CPU)(to_tensor(images).cpu()).numpy(), metadata.clean_deviation
            if not metadata.has_residual:
                for name, model in build_fp16_variants(reference(torch.float16, device)).items():
                    try_path(f"paper on {name}", partial(build_torch_peer, model, device), *expectation)
                    try_path(
                        f"paper on {name}, with the upload", partial(_build_upload_peer, model, device), *expectation
                    )
            for backend in backends:
                try_path(f"{method} on {backend}", partial(open_peer, file, backend), *expectation)
        for batch in batches:
            calls = {name: path(images[np.arange(batch) % len(images)]) for name, path in paths.items()}
            for name, time in run_interleaved_benchmark(calls, batch, rounds, f"batch {batch}").items():
                lines.append(f"batch {batch:<3}{name:<46}{time.mean:8.3f} ms  {time.images_per_second:9.0f} images/s")
        for backend in backends:
            if f"fast on {backend}" in paths:
                is_correct, line = _check_device_frame(stack.enter_context(Detector(None, backend)), device, rounds)
                lines.append(line)
                failures.extend([] if is_correct else [backend])
    print(format_report(["ViT-B/32 with random weights. Times are means, and a4d's include the upload.", *lines]))
    return not failures


def _check_device_frame(detector: Detector, device: torch.device, rounds: int) -> tuple[bool, str]:
    frame = make_frame(str(list_sample_photos()[0]), (1920, 1080))
    tensor, expected = torch.from_numpy(frame).to(device), Detector(None, "cpu").score(frame).score
    is_correct = abs(detector.score(tensor).score - expected) <= TOLERANCES["fp16"] * detector.metadata.clean_deviation
    calls = {"on the device": partial(detector.score, tensor), "on the host": partial(detector.score, frame)}
    times = run_interleaved_benchmark(calls, 1, rounds, "1080p", warm_up=4)
    summary = ", ".join(f"{latency.mean:.3f} ms {name}" for name, latency in times.items())
    return is_correct, f"{'ok' if is_correct else 'FAILED':<8}a 1080p frame on {detector.backend}: {summary}"


def _build_upload_peer(model: torch.nn.Module, device: torch.device) -> Peer:
    """From pixels in the host's memory, where a4d's times start too."""
    peer = build_torch_peer(model, device)
    return lambda pixels: lambda: peer(pixels)()


if __name__ == "__main__":
    if DEVICE.type != "cuda":
        sys.exit("skipped every path (PyTorch FP16 eager and compiled, cuda, tensorrt): PyTorch finds no NVIDIA GPU")
    sys.exit(not check_gpu_paths(RandomClip(), DEVICE, ("cuda", "tensorrt"), (1, 64)))
