"""The scoring head as ONNX nodes. The arithmetic from features to verdict exists only here."""

from dataclasses import dataclass, fields
from typing import Any

import numpy as np
from onnx import TensorProto, ValueInfoProto

from a4d.backends.onnx_runtime import open_session
from a4d.model.false_alarm import compute_alarm_rank
from a4d.model.graph import GraphBuilder, make_batched_value_info, make_int64_array, make_model
from a4d.model.metadata import get_stored_key, map_to_key

# The encoder's outputs, with a row for each image. A format 1 encoder has no `kinds`.
Features = dict[str, np.ndarray]
TAIL_FRACTION, MIN_TAIL_COUNT = 0.01, 10  # of the highest clean scores, to which the exponential tail is fitted
# It widens that tail: clean images from other sources exceed the highest calibration score more than the fit predicts.
TAIL_SAFETY_FACTOR = 4


@dataclass(frozen=True)
class Head:
    """The fitted parameters. Those of a branch that the method lacks are empty."""

    mean: np.ndarray = map_to_key("mean")
    deviation: np.ndarray = map_to_key("deviation")
    pc1: np.ndarray = map_to_key("pc1")
    offsets: np.ndarray = map_to_key("centre")  # kinds × heads; in format 1, one for each head
    scales: np.ndarray = map_to_key("unit")
    # The built-in offsets of the residual heads, which stand in for kinds that a calibration lacks.
    prior_offsets: np.ndarray = map_to_key("prior")

    def to_parameters(self) -> dict[str, list[Any]]:
        return {get_stored_key(declared): getattr(self, declared.name).tolist() for declared in fields(self)}

    @staticmethod
    def from_parameters(parameters: dict[str, list[Any]]) -> "Head":
        return Head(*(np.array(parameters.get(get_stored_key(declared), [])) for declared in fields(Head)))

    def build_nodes(self, clean_scores: np.ndarray, false_alarm: float) -> tuple[GraphBuilder, list[ValueInfoProto]]:
        """Return the whole head, from features to verdict, and its outputs."""
        builder, (score, *other_outputs) = self._build_score_nodes()
        add, axis_1, count = builder.add_node, make_int64_array(1), len(clean_scores)
        ordered = np.sort(clean_scores)
        # Counting the lower scores ranks a NaN highest, so that it is never reported as clean.
        is_lower = add("Less", ordered, add("Unsqueeze", "score", axis_1))
        has_nan = add("Unsqueeze", add("IsNaN", add("ReduceSum", "heads", axis_1, keepdims=0)), axis_1)
        is_lower = add("Cast", add("Or", is_lower, has_nan), to=TensorProto.FLOAT)
        rank = add("Sub", count + 1.0, add("ReduceSum", is_lower, axis_1, keepdims=0))
        add("Div", rank, count + 1.0, output="p_value")
        # Integers compare identically on every backend; a p-value equal to the rate might not.
        add("Less", rank, compute_alarm_rank(false_alarm, count) + 0.5, output="adversarial")
        excess = add("Relu", add("Sub", "score", float(ordered[-1])))
        tail_scale = TAIL_SAFETY_FACTOR * _fit_tail_scale(ordered)
        add("Mul", "p_value", add("Exp", add("Div", excess, -tail_scale)), output="tail_p_value")
        verdict = [make_batched_value_info("p_value"), make_batched_value_info("adversarial", dtype=TensorProto.BOOL)]
        return builder, [score, *verdict, *other_outputs, make_batched_value_info("tail_p_value")]

    def compute_scores(self, features: Features) -> tuple[np.ndarray, np.ndarray]:
        """Return the score and each head's value, by running the graph's own nodes."""
        builder, outputs = self._build_score_nodes()
        inputs = [make_batched_value_info(name, values.shape[1]) for name, values in features.items()]
        session = open_session(make_model([builder], inputs, outputs).SerializeToString(), threads=1)
        score, heads = session.run(["score", "heads"], {name: v.astype(np.float32) for name, v in features.items()})
        return score, heads

    def _build_score_nodes(self) -> tuple[GraphBuilder, list[ValueInfoProto]]:
        builder, head_count = GraphBuilder("head"), len(self.scales)
        add, ints = builder.add_node, make_int64_array
        outputs = [make_batched_value_info("score"), make_batched_value_info("heads", max(head_count, 1))]
        raw = "residuals"
        if len(self.pc1):
            standardized = add("Div", add("Sub", "similarities", self.mean), self.deviation)
            shares = add("Mul", standardized, self.pc1, output="prompt_shares")
            paper = add("ReduceSum", shares, ints(1), output="" if head_count else "heads")
            outputs.append(make_batched_value_info("prompt_shares", len(self.pc1)))
            if head_count:  # In a CUDA graph, ONNX Runtime can concatenate only inputs of equal width.
                columns = [add("Slice", raw, ints(index), ints(index + 1), ints(1)) for index in range(head_count - 1)]
                raw = add("Concat", paper, *columns, axis=1)
        offsets: str | np.ndarray = self.offsets
        if self.offsets.ndim == 2:  # Not a MatMul, which GPUs run in TF32.
            weighted = add("Mul", add("Unsqueeze", "kinds", ints(2)), self.offsets)
            offsets = add("ReduceSum", weighted, ints(1), keepdims=0, output="head_offsets")
            outputs.append(make_batched_value_info("head_offsets", head_count))
        if head_count:
            add("Div", add("Sub", raw, offsets), self.scales, output="heads")
        add("ReduceMax", "heads", axes=[1], keepdims=0, output="score")
        return builder, outputs


def _fit_tail_scale(ordered: np.ndarray) -> float:
    """Return the mean excess of the highest scores, which is the scale of an exponential tail."""
    tail = ordered[-1 - max(round(TAIL_FRACTION * len(ordered)), MIN_TAIL_COUNT) :]
    return max(float((tail[1:] - tail[0]).mean()), 1e-3)
