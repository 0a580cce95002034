"""Linear layers, in floats or in symmetric INT8 with static scales."""

from dataclasses import dataclass

import numpy as np

from a4d.model.graph import GraphBuilder

# For each layer's input: the minimum, mean and maximum of each channel, on ordinary photos.
Ranges = dict[str, np.ndarray]
SMOOTHING = 0.5


@dataclass(frozen=True)
class Linear:
    """Computes x @ weight + bias of the original layer, when it is fed x * gain + shift."""

    weight: np.ndarray
    bias: np.ndarray
    gain: np.ndarray
    shift: np.ndarray
    input_scale: float | None = None

    def add_nodes(self, part: GraphBuilder, x: str) -> str:
        if self.input_scale is None:
            return part.add_node("Add", part.add_node("MatMul", x, self.weight), self.bias)
        product = part.add_node(
            "MatMul", add_input_quantization(part, x, self.input_scale), add_quantized_weight(part, self.weight, 1)
        )
        return part.add_node("Add", product, self.bias)


def build_linear(weight: np.ndarray, bias: np.ndarray, ranges: np.ndarray | None) -> Linear:
    """`weight` is inputs × outputs. With `ranges`, the layer is INT8.

    A few of CLIP's channels are tens of times larger than the rest, and would dominate the scale. So
    each channel is centred, and its magnitude is split between input and weight, as SmoothQuant does.
    """
    if ranges is None:
        return Linear(weight, bias, np.ones(len(weight)), np.zeros(len(weight)))
    low, mean, high = ranges.astype(np.float32)
    centre, half_range = (high + low) / 2, np.maximum((high - low) / 2, 1e-3)
    columns = np.abs(weight) / np.maximum(np.abs(weight).max(0), 1e-9)
    smoothing = half_range**SMOOTHING / np.maximum(columns.max(1), 1e-2) ** (1 - SMOOTHING)
    scaled = weight * smoothing[:, None]
    # The bias absorbs the shift, and the average error of the rounded weights.
    bias = bias + centre @ weight + ((mean - centre) / smoothing) @ compute_rounding_error(scaled, axis=1)
    return Linear(scaled, bias, 1 / smoothing, -centre / smoothing, float((half_range / smoothing).max() / 127))


def add_input_quantization(part: GraphBuilder, x: str, scale: float) -> str:
    """Use a static scale, so that rounding does not depend on the batch. TensorRT needs a zero point of 0."""
    arguments = part.add_constant(scale), part.add_constant(np.array(0, np.int8))
    return part.add_node("DequantizeLinear", part.add_node("QuantizeLinear", x, *arguments), *arguments)


def add_quantized_weight(part: GraphBuilder, weight: np.ndarray, axis: int, output: str = "") -> str:
    integers, step = _quantize_weight(weight, axis)
    return part.add_node(
        "DequantizeLinear", integers, step.ravel(), np.zeros(step.size, np.int8), output=output, axis=axis
    )


def compute_rounding_error(weight: np.ndarray, axis: int) -> np.ndarray:
    """Return `weight` minus the values that `add_quantized_weight` gives."""
    integers, step = _quantize_weight(weight, axis)
    return weight - integers * step


def _quantize_weight(weight: np.ndarray, axis: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the integers, and a step for each output along `axis`, which is 0 or 1. The other of the two is the input.

    CPUs without VNNI add the products of two neighbouring inputs in 16 bits, and silently saturate.
    Keeping each such pair of weights within 128 makes them exact too, for less than half a bit.
    """
    first, second = (weight.take(range(start, weight.shape[1 - axis], 2), 1 - axis) for start in (0, 1))
    largest = np.maximum(np.abs(first + second), np.maximum(np.abs(first), np.abs(second)))
    others = tuple(other for other in range(weight.ndim) if other != axis)
    step = np.maximum(largest.max(others, keepdims=True), 1e-9) / 127
    return np.rint(weight / step).astype(np.int8), step
