"""The residual network as ONNX nodes, and its weights file."""

import hashlib
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
from onnx import TensorProto

from a4d.errors import A4dError, format_error
from a4d.image.crops import CROP_SIZE, CROPS_PER_STRIP, count_tiles
from a4d.image.resize import SIZE
from a4d.model.graph import GraphBuilder, make_int64_array
from a4d_export.graph.quantization import Ranges, add_input_quantization, add_quantized_weight

Weights = dict[str, np.ndarray]
WEIGHTS_FILE = Path(__file__).with_name("residual_weights.npz")
# The keys of a weights file are "<layer>.weight" and "<layer>.bias". Each layer's stride and padding, in graph order:
LAYERS = {
    "filters": (2, 0),
    "coarse_filters": (8, 0),
    "equality_filters": (4, 0),
    "hidden1": (1, 0),
    "hidden2": (1, 0),
    "coarse": (1, 0),
    "hidden3": (1, 0),
    "tile1": (1, 0),
    "tile2": (1, 0),
    "output": (1, 0),
    "map": (1, 0),
}
QUANTIZED_LAYERS = ("hidden1", "hidden2", "coarse", "hidden3")
ROOT_OFFSET = 0.25
HALVING: dict[str, Any] = {"kernel_shape": [2, 2], "strides": [2, 2]}
MAP_SIZE = 7
# What is normal depends on the image's size, so there are three spread logits: a model input of 224×224 was downscaled
# and has little noise, a thumbnail has detail in every pixel, and any other photo can have grain.
OUTPUT_CHANNELS = ("input_spread", "thumbnail_spread", "photo_spread", "local", "compressed", "grey")
SPREAD_CHANNEL_COUNT = 3
# The fraction of the tiles' mean local logit that is subtracted from each: grain, unlike a patch, raises them all.
LOCAL_CONTRAST = 0.6
RESIZED_TILE_COUNT = count_tiles(SIZE)
# The size classes, by the number of crops: none (224×224), at most about 112 pixels, at most about 730, and larger.
SIZE_CLASS_BOUNDS = np.array([[-1, 0.5, 4.5, 25.5], [0.5, 4.5, 25.5, 1e6]])
SPREAD_CHANNELS = (0, 1, 2, 2)  # for each size class
KIND_COUNT = SIZE_CLASS_BOUNDS.shape[1] * 4
EXCLUDED_TILE_PENALTY = 1e4


def load_weights(path: Path = WEIGHTS_FILE) -> Weights:
    try:
        with np.load(path) as stored:
            return {f"{layer}.{part}": stored[f"{layer}.{part}"] for layer in LAYERS for part in ("weight", "bias")}
    except (OSError, ValueError, KeyError, TypeError, EOFError, BadZipFile) as error:
        raise A4dError(f"{path}: not a residual weights file: {format_error(error)}") from error


def compute_weights_digest(weights: Weights) -> str:
    return hashlib.sha256(b"".join(values.tobytes() for _, values in sorted(weights.items()))).hexdigest()[:12]


class ResidualGraph:
    """Scores each 56×56 tile of a view, and pools the tiles into the outputs `residuals`, `kinds` and `residual_map`.

    `activations` names the inputs of the QUANTIZED_LAYERS, from which the `ranges` of an INT8 graph are measured.
    """

    def __init__(self, pixels: str, weights: Weights, ranges: Ranges | None = None) -> None:
        self._weights, self._ranges = weights, ranges
        self.parts = [GraphBuilder("filters"), GraphBuilder("residual"), GraphBuilder("pooling")]
        self.activations: dict[str, str] = {}
        filters, body, pooling = self.parts
        # Two transposes that each move one axis are several times faster in ONNX Runtime than one general transpose.
        strips = filters.add_node("Reshape", pixels, make_int64_array(-1, CROP_SIZE, CROPS_PER_STRIP, CROP_SIZE * 3))
        slots = filters.add_node("Transpose", strips, perm=[0, 2, 1, 3])
        interleaved = filters.add_node("Reshape", slots, make_int64_array(-1, CROP_SIZE, CROP_SIZE, 3))
        tiles = filters.add_node("Transpose", interleaved, perm=[0, 3, 1, 2])

        def add_magnitudes(layer: str) -> str:
            """This equals Abs, which ONNX Runtime would not fuse with the convolution."""
            return filters.add_node("LeakyRelu", self._add_convolution(filters, layer, tiles), alpha=-1.0)

        def add_root(magnitudes: str) -> str:
            """The fourth root is close to a logarithm. Runtimes vectorize and fuse square roots, but not that."""
            return filters.add_node("Sqrt", filters.add_node("Sqrt", filters.add_node("Add", magnitudes, ROOT_OFFSET)))

        fine = add_magnitudes("filters")  # 27×27
        fine = add_root(filters.add_node("AveragePool", fine, pads=[0, 0, 1, 1], **HALVING))
        coarse = add_root(add_magnitudes("coarse_filters"))
        differences = add_magnitudes("equality_filters")
        unequal_rates = filters.add_node("GlobalAveragePool", filters.add_node("Clip", differences, 0.0, 1.0))
        fine = body.add_node(
            "AveragePool", body.add_node("Relu", self._add_convolution(body, "hidden1", fine)), **HALVING
        )
        merged = body.add_node(
            "Add", self._add_convolution(body, "hidden2", fine), self._add_convolution(body, "coarse", coarse)
        )
        features = body.add_node("Relu", self._add_convolution(body, "hidden3", body.add_node("Relu", merged)))
        summary = pooling.add_node("Concat", pooling.add_node("GlobalAveragePool", features), unequal_rates, axis=1)
        for layer in ("tile1", "tile2"):
            summary = pooling.add_node("Relu", self._add_convolution(pooling, layer, summary))
        logits = self._add_convolution(pooling, "output", summary)
        _add_tile_pooling(pooling, pixels, interleaved, logits, self._add_convolution(pooling, "map", features))

    def _add_convolution(self, builder: GraphBuilder, layer: str, features: str) -> str:
        (stride, padding), weight = LAYERS[layer], self._weights[f"{layer}.weight"]
        kernel: str | np.ndarray = weight
        if layer in QUANTIZED_LAYERS:
            self.activations[f"residual.{layer}"] = features
        if self._ranges is not None and layer in QUANTIZED_LAYERS:
            scale = float(np.abs(self._ranges[f"residual.{layer}"]).max()) / 127
            features, kernel = (
                add_input_quantization(builder, features, scale),
                add_quantized_weight(builder, weight, 0),
            )
        bias = self._weights[f"{layer}.bias"]
        return builder.add_node("Conv", features, kernel, bias, strides=[stride] * 2, pads=[padding] * 4)


def _add_tile_pooling(builder: GraphBuilder, pixels: str, tiles: str, logits: str, cells: str) -> None:
    """Pool the resized view's tiles and the crops separately. A view without crops uses its resized tiles for both."""
    add, ints = builder.add_node, make_int64_array
    batch_size = add("Slice", add("Shape", pixels), ints(0), ints(1))

    def group_by_image(values: str, *dimensions: int) -> str:
        return add("Reshape", values, add("Concat", batch_size, ints(-1, *dimensions), axis=0))

    def slice_axis(values: str, start: int, end: int, axis: int) -> str:
        return add("Slice", values, ints(start), ints(end), ints(axis))

    # Masks of shape N×T×1. An all-zero crop is padding.
    is_nonzero = add("Min", group_by_image(add("ReduceMax", add("Flatten", tiles), axes=[1]), 1), 1.0)
    ones = add("Max", is_nonzero, 1.0)
    is_resized = add(
        "Cast", add("Less", add("CumSum", ones, np.array(1)), RESIZED_TILE_COUNT + 0.5), to=TensorProto.FLOAT
    )
    is_crop = add("Mul", is_nonzero, add("Sub", 1.0, is_resized))
    crop_count = add("ReduceSum", is_crop, ints(1))
    is_native = add("Add", is_crop, add("Mul", is_resized, add("Relu", add("Sub", 1.0, crop_count))))

    crop_count = add("Flatten", crop_count)
    in_size_class = add(
        "And", add("Greater", crop_count, SIZE_CLASS_BOUNDS[0]), add("Less", crop_count, SIZE_CLASS_BOUNDS[1])
    )
    size_classes = add("Cast", in_size_class, to=TensorProto.FLOAT)

    # Keep the spread logit of the image's size class. The logits are then N×T×4: spread, local, compressed and grey.
    logits = group_by_image(logits, len(OUTPUT_CHANNELS))
    spreads = add("Mul", add("Gather", logits, ints(*SPREAD_CHANNELS), axis=2), add("Unsqueeze", size_classes, ints(1)))
    others = slice_axis(logits, SPREAD_CHANNEL_COUNT, len(OUTPUT_CHANNELS), axis=2)
    logits = add("Concat", add("ReduceSum", spreads, ints(2)), others, axis=2)

    def average_tiles(values: str, mask: str) -> str:
        return add("Div", add("ReduceSum", add("Mul", values, mask), ints(1)), add("ReduceSum", mask, ints(1)))

    spread, local = (slice_axis(logits, index, index + 1, axis=2) for index in (0, 1))
    resized_level, native_level = (average_tiles(local, mask) for mask in (is_resized, is_native))
    levels = add("Add", add("Mul", is_resized, resized_level), add("Mul", is_crop, native_level))
    local = add("Sub", local, add("Mul", levels, LOCAL_CONTRAST))

    def pool_tiles(mask: str) -> list[str]:
        penalized = add("Add", local, add("Mul", add("Sub", mask, 1.0), EXCLUDED_TILE_PENALTY))
        return [add("Flatten", average_tiles(spread, mask)), add("ReduceMax", penalized, axes=[1], keepdims=0)]

    add("Concat", *pool_tiles(is_resized), *pool_tiles(is_native), axis=1, output="residuals")

    cells = group_by_image(cells, 1, MAP_SIZE, MAP_SIZE)
    tile_logits = add("Unsqueeze", add("Concat", spread, local, axis=2), ints(3, 4))
    add("Add", tile_logits, add("Sub", cells, add("ReduceMean", cells, axes=[3, 4])), output="residual_map")

    # A kind's weight is the product of its size class, compression class and colour class weights.
    kinds, native_mean = size_classes, add("Flatten", average_tiles(logits, is_native))
    for index in (2, 3):
        classes = add("Sigmoid", add("Mul", slice_axis(native_mean, index, index + 1, axis=1), np.array([-1.0, 1.0])))
        product = add("Mul", add("Unsqueeze", kinds, ints(2)), add("Unsqueeze", classes, ints(1)))
        kinds = add("Flatten", product, output="kinds" if index == 3 else "")
