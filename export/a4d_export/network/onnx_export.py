"""Exports the residual network to ONNX. A weights file holds the result, so that building a detector needs no torch."""

import copy
import io
import warnings
from itertools import accumulate
from pathlib import Path
from tempfile import TemporaryDirectory

import onnx
import onnxruntime
import torch

from a4d.image.crops import compute_view_height
from a4d.image.resize import SIZE
from a4d.model.graph import OPSET, GraphBuilder, make_int64_array
from a4d_export.graph.residual import FLOAT32_PART, INPUT_NAME, LOWERED_PART, OUTPUT_NAMES
from a4d_export.network.convolutional import ConvolutionalNetwork
from a4d_export.network.model import ResidualNetwork

# Only the second stage's layers take the file's precision. Rounding in the first stage would change its selection.
LOWERED_SCOPE = "/selected_tiles/body/"


def export_network(network: ResidualNetwork) -> onnx.ModelProto:
    """Return a graph from float views to OUTPUT_NAMES. Its weights have the names of `ConvolutionalNetwork`'s."""
    module = ConvolutionalNetwork(copy.deepcopy(network).cpu()).eval()
    with warnings.catch_warnings(action="ignore"):  # of tracing, and that this exporter is the older of two
        torch.onnx.export(
            module,
            (torch.ones(2, compute_view_height(1), SIZE, 3),),
            buffer := io.BytesIO(),  # type: ignore[arg-type]
            input_names=[INPUT_NAME],
            output_names=list(OUTPUT_NAMES),
            dynamic_axes={INPUT_NAME: {0: "N", 1: "H"}},
            opset_version=OPSET,
            dynamo=False,
        )
    model = _simplify_graph(buffer.getvalue())
    _replace_unequal_concatenations(model)
    for index, node in enumerate(model.graph.node):
        node.name = f"{LOWERED_PART if node.name.startswith(LOWERED_SCOPE) else FLOAT32_PART}/{index}_{node.op_type}"
    model.graph.ClearField("value_info")
    return model


def _simplify_graph(model: bytes) -> onnx.ModelProto:
    """Fold constants and merge repeated nodes. At this level, ONNX Runtime emits only standard operators."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    with TemporaryDirectory() as directory:
        options.optimized_model_filepath = str(path := Path(directory, "simplified.onnx"))
        onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"], disabled_optimizers=["MatMulAddFusion"])
        return onnx.load(path)


def _replace_unequal_concatenations(model: onnx.ModelProto) -> None:
    """Pad and add the matrices instead: in a CUDA graph, ONNX Runtime can concatenate only inputs of equal width."""
    inferred = onnx.shape_inference.infer_shapes(model, data_prop=True).graph
    shapes = {value.name: value.type.tensor_type.shape.dim for value in [*inferred.value_info, *inferred.output]}
    builder = GraphBuilder("concatenation")
    for node in model.graph.node:
        is_matrix_concat = node.op_type == "Concat" and len(shapes[node.output[0]]) == 2
        widths = [shapes[name][1].dim_value for name in node.input] if is_matrix_concat else []
        if len(set(widths)) < 2:
            builder.nodes.append(node)
            continue
        if not all(widths):
            raise ValueError(f"{node.name}: the input widths {widths} must be static")
        padded = [
            builder.add_node("Pad", name, make_int64_array(0, end - width, 0, sum(widths) - end))
            for name, width, end in zip(node.input, widths, accumulate(widths))
        ]
        builder.add_node("Sum", *padded, output=node.output[0])
    nodes = copy.deepcopy(builder.nodes)
    model.graph.ClearField("node")
    model.graph.node.extend(nodes)
    model.graph.initializer.extend(builder.constants)
