"""Places the exported residual network in a detector's graph, in FP32 or INT8."""

import copy

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, numpy_helper

from a4d.model.graph import GraphBuilder
from a4d_export.graph.quantization import Ranges, add_input_quantization, add_quantized_weight, compute_rounding_error

INPUT_NAME, OUTPUT_NAMES = "levels", ("residuals", "residual_map")  # the input is the view as floats
LOWERED_PART, FLOAT32_PART = "residual", "network"


def build_residual_part(exported: ModelProto, ranges: Ranges | None) -> tuple[GraphBuilder, dict[str, str]]:
    """Return the nodes, and the input of each quantizable layer, from which `ranges` are measured."""
    part, activations = GraphBuilder(f"{LOWERED_PART}/int8"), {}
    constants = {constant.name: constant for constant in copy.deepcopy(exported.graph).initializer}
    for node in map(copy.deepcopy, exported.graph.node):
        if node.op_type == "Conv" and node.name.startswith(f"{LOWERED_PART}/"):
            features, weight = node.input[:2]
            activations[weight] = features
            if ranges is not None:
                node.input[0] = add_input_quantization(part, features, float(np.abs(ranges[weight]).max()) / 127)
                values = numpy_helper.to_array(constants.pop(weight))
                add_quantized_weight(part, values, 0, output=weight)
                _, input_means, _ = ranges[weight]
                _add_to_bias(node, compute_rounding_error(values, 0)[..., 0, 0] @ input_means, constants, part)
        part.nodes.append(node)
    part.constants.extend(constants.values())
    return part, activations


def _add_to_bias(node: NodeProto, offset: np.ndarray, constants: dict[str, TensorProto], part: GraphBuilder) -> None:
    """Add `offset`, the mean error of the rounded weights, to a Conv node's bias. A node without a bias gains one."""
    if len(node.input) > 2:
        name = node.input[2]
        constants[name] = numpy_helper.from_array(numpy_helper.to_array(constants[name]) + offset, name)
    else:
        node.input.append(part.add_constant(offset))
