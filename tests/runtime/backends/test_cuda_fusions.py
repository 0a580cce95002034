"""ONNX Runtime has the fused kernels for the CPU too, so the rewrite is checked without a GPU."""

from collections import Counter

import numpy as np
import onnx
import pytest

import a4d
from a4d.backends.gpu import cuda_fusions
from a4d.backends.gpu.cuda_fusions import load_with_fused_kernels
from a4d.backends.onnx_runtime import open_session
from a4d_eval.verify import TOLERANCES


def test_clip_scores_the_same_on_fused_kernels(model, photos):
    file = model("fused", "fp16")
    rewritten = load_with_fused_kernels(file)
    kinds = Counter(node.op_type for node in rewritten.graph.node if not node.name.startswith("network/"))
    # The last block's attention is left, as it has few queries; the first two norms follow no sum of branches.
    assert (kinds["Attention"], kinds["Softmax"]) == (11, 1)
    assert (kinds["SkipLayerNormalization"], kinds["LayerNormalization"]) == (24, 2)
    (actual,) = open_session(rewritten.SerializeToString(), 2).run(["heads"], {"image": photos[:3]})
    with a4d.Detector(file, "cpu") as detector:
        errors = np.abs(actual - detector.infer(photos[:3], ["heads"])[0]) / detector.metadata.clean_deviation
    assert errors.max() < TOLERANCES["fp16"] / 2


def test_unmatched_operator_sequence_is_an_error(model, monkeypatch):
    monkeypatch.setattr(cuda_fusions, "MASKED_ATTENTION", "Identity " + cuda_fusions.MASKED_ATTENTION)
    with pytest.raises(a4d.BackendError, match=r"expected \(11, 24\)"):
        load_with_fused_kernels(model("fused", "fp16"))


def test_a_file_without_clip_keeps_its_nodes(model):
    file = model("fast", "fp16")
    assert list(load_with_fused_kernels(file).graph.node) == list(onnx.load(file).graph.node)
