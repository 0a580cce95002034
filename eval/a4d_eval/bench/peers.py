"""The paper's detector without a4d's optimizations: exported unchanged, on stock runtimes."""

import io
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch
from PIL import Image

from a4d.backends.openvino import import_openvino
from a4d.errors import BackendError
from a4d.image.arrays import Pixels
from a4d.image.resize import SIZE
from a4d.model.metadata import Metadata
from a4d_calibrate.fitting import fit_head
from a4d_eval.bench.timing import Call
from a4d_eval.reference import Reference
from a4d_export.builtin import load_builtin_calibration
from a4d_export.clip import CLIP_MODELS, PROMPTS, embed_prompts
from a4d_export.tensors import DEVICE, to_tensor

# Given pixels, a peer returns the call to time. Converting them to floats, and moving those to a GPU, is not timed.
Peer = Callable[[Pixels], Call]
CPU = torch.device("cpu")


class Peers:
    """Builds the calls that a benchmark times beside a4d's, by name."""

    def __init__(self, metadata: Metadata, threads: int, directory: Path) -> None:
        self._paper = build_paper_metadata(metadata)
        self._runtimes = build_stock_peers(self._paper, threads, directory)
        self._cpu_runtime = "stock OpenVINO" if "stock OpenVINO" in self._runtimes else "stock ONNX Runtime"
        self.has_gpu = DEVICE.type == "cuda"

    def build_inference_calls(self, pixels: Pixels) -> dict[str, Call]:
        return {name: peer(pixels) for name, peer in self._runtimes.items()}

    def build_input_calls(self, image: Pixels | bytes) -> dict[str, Call]:
        return {f"Pillow, {self._cpu_runtime}": partial(self._score_with_pillow, [image])}

    def build_scan_calls(self, files: Sequence[str], batch: int) -> dict[str, Call]:
        batches = [files[start : start + batch] for start in range(0, len(files), batch)]
        return {
            f"Pillow, {self._cpu_runtime}": lambda: list(map(self._score_with_pillow, batches)),
            "open_clip loop": build_open_clip_loop(self._paper, batches),
        }

    def _score_with_pillow(self, sources: Sequence[Pixels | bytes | str]) -> Any:
        def read_resized(source: Pixels | bytes | str) -> Pixels:
            if isinstance(source, np.ndarray):
                image = Image.fromarray(source)
            else:
                image = Image.open(io.BytesIO(source) if isinstance(source, bytes) else source)
            image = image if image.mode == "RGB" else image.convert("RGB")
            return np.asarray(image.resize((SIZE, SIZE), Image.Resampling.BICUBIC))

        return self._runtimes[self._cpu_runtime](np.stack(list(map(read_resized, sources))))()


def build_paper_metadata(metadata: Metadata) -> Metadata:
    """The paper's detector on the same CLIP model."""
    clip = metadata.clip or CLIP_MODELS[0]
    head = fit_head(load_builtin_calibration(clip, embed_prompts(clip, PROMPTS), None, False).features)
    parameters = head.to_parameters()
    return replace(metadata, method="paper", clip=clip, prompts=list(PROMPTS), head_parameters=parameters)


def build_stock_peers(paper: Metadata, threads: int, directory: Path) -> dict[str, Peer]:
    torch.set_num_threads(threads)
    model, file = Reference(paper, device=CPU), directory / "stock.onnx"
    with warnings.catch_warnings(action="ignore"):
        sample, axes = torch.zeros(2, 3, SIZE, SIZE), {"image": {0: "N"}}
        torch.onnx.export(model, (sample,), file, input_names=["image"], dynamic_axes=axes, dynamo=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"])
    peers: dict[str, Peer] = {
        "PyTorch eager": build_torch_peer(model, CPU),
        "stock ONNX Runtime": lambda pixels: partial(session.run, None, {"image": _to_float_array(pixels)}),
    }
    try:
        compiled = import_openvino().Core().compile_model(file, "CPU", {"INFERENCE_NUM_THREADS": threads})
        peers["stock OpenVINO"] = lambda pixels: partial(compiled, _to_float_array(pixels))
    except BackendError:
        pass
    if DEVICE.type == "cuda":
        half = Reference(paper, torch.float16)
        peers |= {name: build_torch_peer(variant, DEVICE) for name, variant in build_fp16_variants(half).items()}
    return peers


def build_fp16_variants(model: Reference) -> dict[str, Any]:
    compiled = torch.compile(model, mode="reduce-overhead", dynamic=False)
    return {"PyTorch FP16 eager": model, "torch.compile FP16": compiled}


def build_torch_peer(model: Any, device: torch.device) -> Peer:
    @torch.inference_mode()
    def run_model(images: torch.Tensor) -> np.ndarray:
        return model(images).cpu().numpy()  # the copy waits for a GPU to finish

    return lambda pixels: partial(run_model, to_tensor(pixels).to(device))


def build_open_clip_loop(paper: Metadata, batches: Sequence[Sequence[str]]) -> Call:
    import open_clip

    model = Reference(paper)
    preprocess = open_clip.image_transform(SIZE, is_train=False, mean=(0, 0, 0), std=(1, 1, 1))

    @torch.inference_mode()
    def run_model() -> list[torch.Tensor]:
        stacks = (torch.stack([preprocess(Image.open(file)) for file in files]) for files in batches)
        return [model(images.to(DEVICE)).cpu() for images in stacks]

    return run_model


def _to_float_array(pixels: Pixels) -> np.ndarray:
    return np.multiply(pixels.transpose(0, 3, 1, 2), np.float32(1 / 255), order="C")
