"""The encoder: every node from the pixels to the features that the head reads."""

from dataclasses import dataclass

import numpy as np
from onnx import ModelProto, TensorProto

from a4d.image.resize import SIZE
from a4d.model.graph import GraphBuilder, make_batched_value_info, make_int64_array, make_model
from a4d_export.graph.clip_encoder import VisionGraph, VisionWeights
from a4d_export.graph.quantization import Ranges
from a4d_export.graph.residual import KIND_COUNT, MAP_SIZE, ResidualGraph, Weights


@dataclass(frozen=True)
class ClipBranch:
    weights: VisionWeights
    prompt_matrix: np.ndarray  # prompts × embedding, each row of unit length


@dataclass(frozen=True)
class Encoder:
    model: ModelProto
    activations: dict[str, str]


def build_encoder(clip: ClipBranch | None, residual: Weights | None, ranges: Ranges | None = None) -> Encoder:
    """Build it in FP32, or in INT8 if the layers' input `ranges` are given."""
    parts, outputs = [GraphBuilder("pixels")], []
    activations: dict[str, str] = {}
    pixels = parts[0].add_node("Cast", "image", to=TensorProto.FLOAT)
    if clip:
        vision, prompts = VisionGraph(clip.weights, ranges), GraphBuilder("prompts")
        rows = [make_int64_array(value) for value in (0, SIZE, 1)]
        raw = vision.add_encoder(parts[0].add_node("Slice", pixels, *rows) if residual else pixels)
        # The cosine needs the embedding's length, so the projection cannot fold into the prompt matrix.
        length = prompts.add_node(
            "Sqrt", prompts.add_node("ReduceSum", prompts.add_node("Mul", raw, raw), make_int64_array(1))
        )
        embedding = prompts.add_node("Div", raw, length, output="embedding")
        # Not a MatMul: GPUs run that in TF32, and TensorRT-RTX has no FP32 kernel for it on sm75.
        products = prompts.add_node(
            "Mul", prompts.add_node("Unsqueeze", embedding, make_int64_array(1)), clip.prompt_matrix
        )
        prompts.add_node("ReduceSum", products, make_int64_array(2), keepdims=0, output="similarities")
        count, width = clip.prompt_matrix.shape
        parts += [vision.part, prompts]
        outputs += [make_batched_value_info("similarities", count), make_batched_value_info("embedding", width)]
        activations |= vision.activations
    if residual:
        network = ResidualGraph(pixels, residual, ranges)
        parts += network.parts
        outputs += [
            make_batched_value_info("residuals", 4),
            make_batched_value_info("kinds", KIND_COUNT),
            make_batched_value_info("residual_map", "T", 2, MAP_SIZE, MAP_SIZE),
        ]
        activations |= network.activations
    return Encoder(
        make_model(
            parts,
            [make_batched_value_info("image", "H" if residual else SIZE, SIZE, 3, dtype=TensorProto.UINT8)],
            outputs,
        ),
        activations,
    )
