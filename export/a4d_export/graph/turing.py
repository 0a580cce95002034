"""Rewrites the residual network's FP32 matrix products, for which TensorRT-RTX has no kernel on Turing (sm75)."""

from onnx import ModelProto, NodeProto

from a4d.model.graph import GraphBuilder, make_int64_array
from a4d_export.graph.residual import FLOAT32_PART


def replace_matrix_products(model: ModelProto) -> None:
    """Change `model` in place. A dense layer becomes a 1×1 convolution, and a batched product a sum of products."""
    builder, ints = GraphBuilder("turing"), make_int64_array
    add = builder.add_node
    for node in model.graph.node:
        op_type = node.op_type if node.name.startswith(f"{FLOAT32_PART}/") else ""
        if op_type == "Gemm":  # as PyTorch exports a dense layer: its weight is outputs × inputs
            features, weight = (add("Unsqueeze", name, ints(2, 3)) for name in node.input[:2])
            add("Flatten", add("Conv", features, weight, node.input[2]), output=node.output[0])
        elif op_type == "MatMul":
            products = add("Mul", add("Unsqueeze", node.input[0], ints(3)), add("Unsqueeze", node.input[1], ints(1)))
            add("ReduceSum", products, ints(2), keepdims=0, output=node.output[0])
        else:
            builder.nodes.append(NodeProto.FromString(node.SerializeToString()))
    model.graph.ClearField("node")
    model.graph.node.extend(builder.nodes)
    model.graph.initializer.extend(builder.constants)
