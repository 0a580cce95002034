import os

import numpy as np
import onnx
import pytest

import a4d
from a4d.backends import cache
from a4d.backends.gpu import engine_file
from a4d.backends.gpu.tensorrt_builder import build_plan
from a4d.backends.gpu.view_graph import FrameLayout, build_view_graph
from a4d.backends.onnx_runtime import open_session
from a4d.image.views import Preprocessing
from a4d_export.engine import compile_engine
from a4d_export.graph.turing import replace_matrix_products
from support import ROOT, assert_usage_error, mark_soak, run_cli

pytestmark = pytest.mark.slow
SMALL_MODEL = ROOT / "tests/runtime/model/saved/format-1.onnx"  # it compiles fastest


@pytest.mark.parametrize(
    ("method", "precision", "gpu"),
    [
        ("fast", "int8", "sm120"),
        mark_soak("fused", "fp16", "sm89"),
        mark_soak("paper", "fp32", "sm86"),
        mark_soak("fused", "fp32", "sm75"),
        mark_soak("fused", "int8", "sm86"),
    ],
)
def test_tensorrt_compiles_each_method_and_precision(model, scratch_directory, method, precision, gpu):
    process = run_cli(
        "compile", model(method, precision), "--gpu", gpu, "-o", engine := scratch_directory / "test.engine"
    )
    assert process.returncode == 0, process.stderr
    plan, _ = engine_file.read_engine(engine, model(method, precision))
    if method != "fast":  # 88 million weights, of two bytes at most, and the kernels of each optimization profile
        assert 80e6 < len(plan) < 250e6


def test_tensorrt_compiles_every_kind_of_layer_for_turing(small_fused_model, tmp_path):
    compile_engine(small_fused_model, engine := tmp_path / "fused.engine", "sm75")
    assert len(engine_file.read_engine(engine, small_fused_model)[0]) > 1e6


def test_the_rewrite_for_turing_keeps_the_outputs(model, fast, photos):
    replace_matrix_products(rewritten := onnx.load(model()))
    assert not {"Gemm", "MatMul"} & {node.op_type for node in rewritten.graph.node}
    (heads,) = open_session(rewritten.SerializeToString(), 1).run(["heads"], {"image": photos[:3]})
    assert np.allclose(heads, fast.infer(photos[:3], ["heads"])[0], atol=1e-3)


def test_an_engine_is_tied_to_its_file_and_builder(model, small_photo_directory, tmp_path, monkeypatch):
    compile_engine(SMALL_MODEL, engine := tmp_path / "fast.engine", "sm89")
    assert_usage_error(run_cli("score", model(), small_photo_directory, "--engine", engine), "another file")
    assert_usage_error(run_cli("score", model(), small_photo_directory, "--engine", model()), "not an a4d engine")
    monkeypatch.setattr(engine_file, "get_builder_name", lambda trt: "tensorrt_rtx-99")
    with pytest.raises(a4d.DetectorFileError, match="built by"):
        engine_file.read_engine(engine, SMALL_MODEL)


@pytest.mark.parametrize(("gpu", "planar"), [("sm75", False), ("sm89", True)])
def test_tensorrt_compiles_the_view_graph(gpu, planar):
    graph = build_view_graph(FrameLayout(1, 1080, 1920, planar, bgr=True), Preprocessing("squash", True, True), 1568)
    assert build_plan(engine_file.import_tensorrt(prefer_rtx=True), graph, "views", gpu)


def test_automatic_engine_targets_the_local_gpu_and_is_rebuilt_if_damaged(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("A4D_CACHE", str(tmp_path))
    commands, run = [], engine_file.subprocess.run
    monkeypatch.setattr(
        engine_file.subprocess, "run", lambda command, **options: commands.append(command) or run(command, **options)
    )
    arguments = SMALL_MODEL, engine_file.import_tensorrt(prefer_rtx=True), "sm86", 0
    assert engine_file.load_or_build_engine(*arguments) == engine_file.load_or_build_engine(*arguments)
    assert len(commands) == 1 and "--gpu sm86" in " ".join(commands[0])
    (entry,) = (tmp_path / cache.DIRECTORY_NAME).iterdir()
    with entry.open("r+b") as file:
        file.seek(entry.stat().st_size // 2)
        file.write(b"\x55" * 4096)
    assert b"\x55" * 4096 not in engine_file.load_or_build_engine(*arguments)
    assert len(commands) == 2 and "checksum mismatch" in caplog.text


def test_cache_evicts_the_least_recently_used(tmp_path, monkeypatch):
    monkeypatch.setenv("A4D_CACHE", str(tmp_path))
    monkeypatch.setattr(cache, "MAX_CACHE_BYTES", 2500)
    for age, name in enumerate("ab"):
        cache.store_entry(name, bytes(1000))
        os.utime(tmp_path / cache.DIRECTORY_NAME / name, (age, age))
    cache.load_entry("a")
    cache.store_entry("c", bytes(1000))
    assert [cache.load_entry(name) for name in "abc"] == [bytes(1000), None, bytes(1000)]


def test_bad_targets_are_refused(model, tmp_path):
    assert_usage_error(run_cli("compile", model(), "--gpu", "sm12", "-o", tmp_path / "x.engine"), "sm86")
    assert_usage_error(run_cli("compile", model(), "-o", model()), "cannot replace")


def test_fp16_keeps_layer_norm_softmax_filters_and_head_in_fp32(model):
    graph = onnx.shape_inference.infer_shapes(onnx.load(model("fused", "fp16"))).graph
    types = {value.name: value.type.tensor_type.elem_type for value in graph.value_info}
    halved = [node for node in graph.node if onnx.TensorProto.FLOAT16 in map(types.get, node.input)]
    assert {node.name.split("/")[0] for node in halved if node.op_type != "Cast"} == {"clip", "residual"}
    assert not {"LayerNormalization", "Softmax"} & {node.op_type for node in halved}
