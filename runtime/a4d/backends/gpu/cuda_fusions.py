"""Replaces node sequences in an FP16 CLIP encoder with ONNX Runtime's own kernels, in memory.

The file uses only standard operators, so that every runtime can read it. The kernels accumulate in FP32.
"""

from collections import Counter
from pathlib import Path

import onnx
from onnx import GraphProto, NodeProto, TensorProto, helper, numpy_helper

from a4d.errors import BackendError

DOMAIN = "com.microsoft"
# From the last node to the first, each reached through the first input of the one before.
ATTENTION = "Reshape Transpose MatMul Cast Softmax Cast MatMul Squeeze Split Transpose Reshape Add MatMul"
MASKED_ATTENTION = ATTENTION.replace("Softmax Cast", "Softmax Cast Add")
SKIP_LAYER_NORM = "Cast LayerNormalization Cast Add"
LINEAR = "Add MatMul"


def load_with_fused_kernels(detector: Path) -> onnx.ModelProto:
    model = onnx.load_model_from_string(detector.read_bytes())
    fusions = _Fusions(model.graph)
    for node in model.graph.node:
        fusions.fuse_attention(node.output[0])
        fusions.fuse_skip_layer_norm(node.output[0])
    nodes = _prune_unused_nodes(
        [new for old in model.graph.node for new in fusions.replacements.get(old.name, [old])], model.graph
    )
    _check_fusion_count(detector, nodes)
    model.graph.ClearField("node")
    model.graph.node.extend(nodes)
    model.opset_import.append(helper.make_opsetid(DOMAIN, 1))
    return model


class _Fusions:
    """`replacements` maps a node's name to the nodes that replace it."""

    def __init__(self, graph: GraphProto) -> None:
        self.replacements: dict[str, list[NodeProto]] = {}
        self._producers = {output: node for node in graph.node for output in node.output}
        self._constants = {constant.name: constant for constant in graph.initializer}

    def fuse_attention(self, output: str) -> None:
        masked = self._match_sequence(output, MASKED_ATTENTION)
        if not (sequence := masked or self._match_sequence(output, ATTENTION)):
            return
        last, *_, by_head, bias, product = sequence
        heads = int(numpy_helper.to_array(self._constants[by_head.input[1]])[-2])
        inputs = [*product.input, bias.input[1]]
        if masked:  # the kernel's sixth input is added to the logits
            inputs += ["", "", next(node for node in masked if node.op_type == "Add").input[1]]
        # The queries' weights already hold the temperature.
        fused = helper.make_node("Attention", inputs, [output], domain=DOMAIN, num_heads=heads, scale=1.0)
        self.replacements[last.name] = [fused]

    def fuse_skip_layer_norm(self, output: str) -> None:
        sequence = self._match_sequence(output, SKIP_LAYER_NORM)
        if not sequence or not (linear := self._match_sequence(sequence[-1].input[1], LINEAR)):
            return
        last, norm, _, total = sequence
        casts = [helper.make_node("Cast", [name], [f"{name}_half"], to=TensorProto.FLOAT16) for name in norm.input[1:]]
        product, bias = linear[0].input
        inputs = [product, total.input[0], *(cast.output[0] for cast in casts), bias]
        outputs, epsilon = [output, "", "", total.output[0]], helper.get_node_attr_value(norm, "epsilon")
        fused = helper.make_node("SkipLayerNormalization", inputs, outputs, domain=DOMAIN, epsilon=epsilon)
        self.replacements |= {total.name: [*casts, fused], last.name: []}

    def _match_sequence(self, output: str, op_types: str) -> list[NodeProto]:
        sequence = []
        for op_type in op_types.split():
            node = self._producers.get(output)
            if node is None or node.op_type != op_type:
                return []
            sequence.append(node)
            output = node.input[0]
        return sequence


def _check_fusion_count(detector: Path, nodes: list[NodeProto]) -> None:
    """Raise if the exporter's operator sequences no longer match the patterns."""
    counts = Counter(node.op_type for node in nodes if not node.name.startswith("network/"))  # it has a Softmax too
    # The last block's attention has only the class tokens as queries, and the first two norms follow no residual sum.
    block_count = counts["Attention"] + counts["Softmax"]
    expected, actual = (block_count - 1, 2 * block_count), (counts["Attention"], counts["SkipLayerNormalization"])
    if block_count and actual != expected:
        raise BackendError(f"{detector}: expected {expected} fused (attention, layer norm) nodes, got {actual}")


def _prune_unused_nodes(nodes: list[NodeProto], graph: GraphProto) -> list[NodeProto]:
    required_outputs, kept = {output.name for output in graph.output}, []
    for node in reversed(nodes):
        if required_outputs.intersection(node.output):
            required_outputs.update(node.input)
            kept.append(node)
    return kept[::-1]
