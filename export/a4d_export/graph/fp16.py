"""Lowers a graph to FP16. TensorRT has no flag for it: the graph's own types determine the precision."""

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

# The other parts (the residual filters, the cascade's first stage, the pooling, the cosines and the head) stay in FP32.
FP16_PARTS = ("clip/", "residual/")
# LayerNorm and softmax overflow in FP16. INT8 scales can be too small for it.
KEPT_IN_FP32 = ("LayerNormalization", "Softmax", "QuantizeLinear", "DequantizeLinear")


def lower_to_fp16(model: ModelProto) -> None:
    """Change an FP32 or INT8 `model` in place, with a cast wherever the two precisions meet."""
    graph = model.graph
    constants = {constant.name: constant for constant in graph.initializer}
    fp16_tensors: set[str] = set()
    dequantized: set[str] = set()
    casts: dict[str, str] = {}
    nodes: list[NodeProto] = []
    for node in graph.node:
        has_int8_input = dequantized.intersection(node.input)
        is_fp16 = node.name.startswith(FP16_PARTS) and node.op_type not in KEPT_IN_FP32 and not has_int8_input
        for index, name in enumerate(node.input):
            if name in constants:
                if is_fp16 and constants[name].data_type == TensorProto.FLOAT:
                    lowered = numpy_helper.to_array(constants[name]).astype(np.float16)
                    constants[name].CopyFrom(numpy_helper.from_array(lowered, name))
            elif is_fp16 != (name in fp16_tensors):
                if name not in casts:
                    casts[name] = f"{name}_cast"
                    to = TensorProto.FLOAT16 if is_fp16 else TensorProto.FLOAT
                    nodes.append(helper.make_node("Cast", [name], [casts[name]], casts[name], to=to))
                node.input[index] = casts[name]
        if is_fp16:
            fp16_tensors.update(node.output)
        if node.op_type == "DequantizeLinear":
            dequantized.update(node.output)
        nodes.append(node)
    graph.ClearField("node")
    graph.node.extend(nodes)
