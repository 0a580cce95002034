"""Builds ONNX graphs. Each node's name starts with the name of its part, which determines its precision."""

from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

OPSET, IR_VERSION = 17, 8
Operand = str | float | np.ndarray


class GraphBuilder:
    def __init__(self, name: str) -> None:
        self.name = name
        self.nodes: list[NodeProto] = []
        self.constants: list[TensorProto] = []

    def add_node(self, op_type: str, *operands: Operand, output: str = "", **attributes: Any) -> str:
        """Add a node and return its output's name. Numbers and arrays become constants."""
        name = f"{self.name}/{len(self.nodes)}_{op_type}"
        inputs = [operand if isinstance(operand, str) else self.add_constant(operand) for operand in operands]
        self.nodes.append(helper.make_node(op_type, inputs, [output or f"{name}_out"], name, **attributes))
        return output or f"{name}_out"

    def add_split(self, x: str, count: int) -> list[str]:
        """Split `x` into `count` equal slices along the first axis, and return their names."""
        first = self.add_node("Split", x)
        self.nodes[-1].output.extend(f"{first}{index}" for index in range(1, count))
        return list(self.nodes[-1].output)

    def add_constant(self, value: float | np.ndarray, name: str = "") -> str:
        array = np.asarray(value)
        name = name or f"{self.name}/constant_{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(array.astype("f4") if array.dtype.kind == "f" else array, name))
        return name


def make_int64_array(*values: int) -> np.ndarray:
    return np.array(values, np.int64)


def make_batched_value_info(name: str, *shape: int | str, dtype: int = TensorProto.FLOAT) -> ValueInfoProto:
    return helper.make_tensor_value_info(name, dtype, ["N", *shape])


def make_model(parts: list[GraphBuilder], inputs: list[ValueInfoProto], outputs: list[ValueInfoProto]) -> ModelProto:
    graph = helper.make_graph([node for part in parts for node in part.nodes], "a4d", inputs, outputs)
    model = helper.make_model(
        graph, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=IR_VERSION, producer_name="a4d"
    )
    for part in parts:
        model.graph.initializer.extend(part.constants)
    return model
