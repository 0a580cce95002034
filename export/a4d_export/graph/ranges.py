"""Measures the range of each layer's input on clean photos, which determines the INT8 scales."""

from collections.abc import Sequence

import numpy as np
from onnx import ValueInfoProto

from a4d.backends.onnx_runtime import open_session
from a4d.cores import count_available_cores
from a4d.image.arrays import Pixels
from a4d.progress import track_progress
from a4d_export.graph.encoder import Encoder
from a4d_export.graph.quantization import Ranges


def measure_ranges(encoder: Encoder, images: Sequence[Pixels]) -> Ranges:
    """`encoder` is in FP32, and gains an output for each of its `activations`."""
    encoder.model.graph.output.extend(ValueInfoProto(name=name) for name in encoder.activations.values())
    session = open_session(encoder.model.SerializeToString(), count_available_cores())
    statistics: dict[str, list[np.ndarray]] = {name: [] for name in encoder.activations}
    for image in track_progress(images, len(images), "measuring ranges"):
        for name, values in zip(statistics, session.run(list(encoder.activations.values()), {"image": image[None]})):
            channels = (
                values.swapaxes(0, 1).reshape(values.shape[1], -1)
                if values.ndim == 4
                else values.reshape(-1, values.shape[-1]).T
            )
            statistics[name].append(np.stack([channels.min(1), channels.mean(1), channels.max(1)]))
    ranges = {}
    for name, extremes in statistics.items():
        low, mean, high = np.stack(extremes, axis=1)
        ranges[name] = np.stack([low.min(0), mean.mean(0), high.max(0)]).astype(np.float16)
    return ranges
