"""Places the exported residual network in a detector's graph, in FP32 or INT8."""

import copy

import numpy as np
from onnx import ModelProto, numpy_helper

from a4d.model.graph import GraphBuilder
from a4d_export.graph.quantization import Ranges, add_input_quantization, add_quantized_weight, compute_rounding_error

INPUT_NAME, OUTPUT_NAMES = "levels", ("residuals", "residual_map")  # the input is the view as floats
LOWERED_PART, FLOAT32_PART = "residual", "network"


def build_residual_part(exported: ModelProto, ranges: Ranges | None) -> tuple[GraphBuilder, dict[str, str]]:
    """Return the nodes, and the input of each quantizable layer, from which `ranges` are measured."""
    part, activations = GraphBuilder(f"{LOWERED_PART}/int8"), {}
    constants = {constant.name: constant for constant in copy.deepcopy(exported.graph).initializer}
    layers = []
    for node in map(copy.deepcopy, exported.graph.node):
        if node.op_type == "Conv" and node.name.startswith(f"{LOWERED_PART}/"):
            features, weight = node.input[:2]
            activations[weight] = features
            if ranges is not None:
                node.input[0] = add_input_quantization(part, features, float(np.abs(ranges[weight]).max()) / 127)
                values = numpy_helper.to_array(constants.pop(weight))
                add_quantized_weight(part, values, 0, output=weight)
                layers.append((node, compute_rounding_error(values, 0)[..., 0, 0] @ ranges[weight][1]))
        part.nodes.append(node)
    # Each bias absorbs the mean error of the rounded weights.
    for node, error in layers:
        if len(node.input) > 2:
            bias = constants[node.input[2]]
            bias.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(bias) + error, bias.name))
        else:
            node.input.append(part.add_constant(error))
    part.constants.extend(constants.values())
    return part, activations
