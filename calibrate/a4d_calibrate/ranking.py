"""The ONNX nodes that rank `score` among the clean scores, which gives the p-value and the verdict."""

import numpy as np
from onnx import TensorProto, ValueInfoProto

from a4d.model.false_alarm import CLEAN_SCORES_NAME, compute_alarm_rank
from a4d.model.graph import GraphBuilder, make_batched_value_info, make_int64_array

OUTPUT_NAMES = ("p_value", "adversarial", "tail_p_value")
TAIL_FRACTION, MIN_TAIL_COUNT = 0.01, 10  # of the highest clean scores, to which the exponential tail is fitted
# It widens that tail: clean images from other sources exceed the highest calibration score more than the fit predicts.
TAIL_SAFETY_FACTOR = 4


def build_ranking_nodes(clean_scores: np.ndarray, false_alarm: float) -> tuple[GraphBuilder, list[ValueInfoProto]]:
    """Return the nodes, which read `score` and `heads`, and their outputs."""
    builder, ordered = GraphBuilder("rank"), np.sort(clean_scores)
    add, axis_1, count = builder.add_node, make_int64_array(1), len(clean_scores)
    is_lower = add("Less", builder.add_constant(ordered, CLEAN_SCORES_NAME), add("Unsqueeze", "score", axis_1))
    lower_count = add("ReduceSum", add("Cast", is_lower, to=TensorProto.FLOAT), axis_1, keepdims=0)
    # A NaN in any head gets the first rank, so that it is never reported as clean.
    has_nan = add("IsNaN", add("ReduceSum", "heads", axis_1, keepdims=0))
    rank = add("Where", has_nan, 1.0, add("Sub", count + 1.0, lower_count))
    add("Div", rank, count + 1.0, output="p_value")
    # Integers compare identically on every backend; a p-value equal to the rate might not.
    add("Less", rank, compute_alarm_rank(false_alarm, count) + 0.5, output="adversarial")
    excess = add("Relu", add("Sub", "score", float(ordered[-1])))
    tail_scale = TAIL_SAFETY_FACTOR * _fit_tail_scale(ordered)
    add("Mul", "p_value", add("Exp", add("Div", excess, -tail_scale)), output="tail_p_value")
    types = (TensorProto.FLOAT, TensorProto.BOOL, TensorProto.FLOAT)
    return builder, [make_batched_value_info(name, dtype=dtype) for name, dtype in zip(OUTPUT_NAMES, types)]


def _fit_tail_scale(ordered: np.ndarray) -> float:
    """Return the mean excess of the highest scores, which is the scale of an exponential tail."""
    tail = ordered[-1 - max(round(TAIL_FRACTION * len(ordered)), MIN_TAIL_COUNT) :]
    return max(float((tail[1:] - tail[0]).mean()), 1e-3)
