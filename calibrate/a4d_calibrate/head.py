"""The scoring head as ONNX nodes: the arithmetic from the encoder's features to `heads` and `score`."""

from dataclasses import dataclass, fields
from typing import Any

import numpy as np
from onnx import ValueInfoProto

from a4d.backends.onnx_runtime import open_session
from a4d.model.graph import GraphBuilder, make_batched_value_info, make_int64_array, make_model
from a4d.model.metadata import RESIDUAL_HEADS

Features = dict[str, np.ndarray]  # the encoder's outputs by name, with a row for each image
OUTPUT_NAMES = ("score", "heads", "prompt_shares")


@dataclass(frozen=True)
class Head:
    """The fitted parameters. Those that a method does not need are empty; `fast` needs none."""

    mean: np.ndarray  # of each prompt's similarity
    deviation: np.ndarray
    pc1: np.ndarray
    # In `fused`, each CLIP head is (value - offset) / scale, which is on the scale of the residual network's logit.
    offsets: np.ndarray
    scales: np.ndarray
    ceiling: np.ndarray  # of the CLIP heads: one value, or none

    def to_parameters(self) -> dict[str, list[Any]]:
        return {name: values.tolist() for name, values in vars(self).items()}

    @staticmethod
    def from_parameters(parameters: dict[str, list[Any]]) -> "Head":
        return Head(*(np.array(parameters[declared.name]) for declared in fields(Head)))

    def build_nodes(self) -> tuple[GraphBuilder, list[ValueInfoProto]]:
        """Return the nodes, and their outputs."""
        builder, outputs = GraphBuilder("head"), []
        add, ints = builder.add_node, make_int64_array
        heads, head_count = "residuals", len(RESIDUAL_HEADS)
        if len(self.pc1):
            standardized = add("Div", add("Sub", "similarities", self.mean), self.deviation)
            heads, head_count = add("ReduceSum", add("Mul", standardized, self.pc1, output="prompt_shares"), ints(1)), 1
            outputs.append(make_batched_value_info("prompt_shares", len(self.pc1)))
        if len(self.scales):
            columns = [
                add("Div", add("Sub", values, offset), scale)
                for values, offset, scale in zip((heads, "consistency"), self.offsets, self.scales)
            ]
            if len(self.ceiling):  # Not a Min, which discards a NaN on some backends.
                columns = [add("Where", add("Greater", x, self.ceiling), self.ceiling, x) for x in columns]
            # In a CUDA graph, ONNX Runtime can concatenate only inputs of equal width.
            columns += [add("Slice", "residuals", ints(i), ints(i + 1), ints(1)) for i in range(len(RESIDUAL_HEADS))]
            heads, head_count = add("Concat", *columns, axis=1), len(columns)
        add("ReduceMax", add("Identity", heads, output="heads"), axes=[1], keepdims=0, output="score")
        return builder, [make_batched_value_info("score"), make_batched_value_info("heads", head_count), *outputs]

    def compute_scores(self, features: Features) -> tuple[np.ndarray, np.ndarray]:
        """Return the score and each head's value, by running the graph's own nodes."""
        builder, outputs = self.build_nodes()
        inputs = [make_batched_value_info(name, values.shape[1]) for name, values in features.items()]
        session = open_session(make_model([builder], inputs, outputs).SerializeToString(), threads=1)
        score, heads = session.run(["score", "heads"], {name: v.astype(np.float32) for name, v in features.items()})
        return score, heads
