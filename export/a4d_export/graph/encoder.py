"""The encoder: every node from the pixels to the features that the head reads."""

from dataclasses import dataclass

import numpy as np
from onnx import ModelProto, TensorProto, ValueInfoProto

from a4d.image.resize import SIZE
from a4d.model.graph import GraphBuilder, make_batched_value_info, make_int64_array, make_model
from a4d.model.metadata import RESIDUAL_HEADS
from a4d_export.graph.clip_encoder import VisionGraph, VisionWeights
from a4d_export.graph.consistency import add_reduction
from a4d_export.graph.quantization import Ranges
from a4d_export.graph.residual import INPUT_NAME, build_residual_part


@dataclass(frozen=True)
class ClipBranch:
    weights: VisionWeights
    prompt_matrix: np.ndarray  # prompts × embedding, each row of unit length
    has_consistency: bool = False


@dataclass(frozen=True)
class Encoder:
    model: ModelProto
    activations: dict[str, str]


def build_encoder(clip: ClipBranch | None, residual: ModelProto | None, ranges: Ranges | None = None) -> Encoder:
    """Build it in FP32, or in INT8 if the layers' input `ranges` are given. `residual` is the exported network."""
    pixels, outputs = GraphBuilder("pixels"), []
    parts = [pixels]
    activations: dict[str, str] = {}
    resized = pixels.add_node("Cast", "image", output=INPUT_NAME, to=TensorProto.FLOAT)
    if clip:
        if residual:
            resized = pixels.add_node("Slice", resized, *(make_int64_array(value) for value in (0, SIZE, 1)))
        vision, cosines = VisionGraph(clip.weights, ranges), GraphBuilder("prompts")
        reduced = add_reduction(pixels, resized, vision.patch_size) if clip.has_consistency else None
        outputs += _add_cosines(cosines, vision.add_encoder(resized, reduced), clip)
        parts += [vision.part, cosines]
        activations |= vision.activations
    if residual:
        part, residual_activations = build_residual_part(residual, ranges)
        parts.append(part)
        activations |= residual_activations
        outputs.append(make_batched_value_info("residuals", len(RESIDUAL_HEADS)))
        outputs.append(make_batched_value_info("residual_map", "T", len(RESIDUAL_HEADS)))
    image = make_batched_value_info("image", "H" if residual else SIZE, SIZE, 3, dtype=TensorProto.UINT8)
    return Encoder(make_model(parts, [image], outputs), activations)


def _add_cosines(builder: GraphBuilder, raw: str, clip: ClipBranch) -> list[ValueInfoProto]:
    """Add the nodes that read CLIP's unnormalized embeddings, and return their outputs."""
    add, ints, (count, width) = builder.add_node, make_int64_array, clip.prompt_matrix.shape
    outputs = [make_batched_value_info("similarities", count), make_batched_value_info("embedding", width)]
    # The cosine needs the embedding's length, so the projection cannot fold into the prompt matrix.
    length = add("Sqrt", add("ReduceSum", add("Mul", raw, raw), ints(1)))
    embeddings = add("Div", raw, length, output="" if clip.has_consistency else "embedding")
    if clip.has_consistency:
        pairs = add("Reshape", embeddings, ints(-1, 2, width))
        full = add("Gather", pairs, np.array(0), output="embedding", axis=1)
        reduced = add("Gather", pairs, np.array(1), axis=1)
        add("Sub", 1.0, add("ReduceSum", add("Mul", full, reduced), ints(1)), output="consistency")
        outputs.append(make_batched_value_info("consistency", 1))
    # Not a MatMul: GPUs run that in TF32, and TensorRT-RTX has no FP32 kernel for it on sm75.
    products = add("Mul", add("Unsqueeze", "embedding", ints(1)), clip.prompt_matrix)
    add("ReduceSum", products, ints(2), keepdims=0, output="similarities")
    return outputs
