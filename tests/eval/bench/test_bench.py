import json
from collections import defaultdict
from dataclasses import astuple

import pytest
import torch
from PIL import Image

from a4d.cli import main
from a4d_eval.bench import gpu_check
from a4d_eval.bench.plot import draw_plot
from a4d_eval.bench.random_clip import RandomClip
from a4d_eval.bench.run import Benchmark, Row
from a4d_eval.bench.timing import summarize_latencies
from support import run_cli

pytestmark = pytest.mark.slow


@pytest.mark.soak
def test_bench_times_each_backend_and_peer(model, small_photo_directory, tmp_path):
    options = "--batch", 2, "--rounds", 1, "--size", "320x240", "--files", small_photo_directory, "-o", tmp_path
    process = run_cli("bench", model(), "--peers", *options)
    assert process.returncode == 0, process.stderr
    actual = json.loads((tmp_path / "bench.json").read_text())
    own, names = {f"{model().stem} on {backend}" for backend in ("cpu", "openvino")}, defaultdict(set)
    for row in actual["rows"]:
        names[row["source"]].add(row["name"])
    assert list(names) == ["320x240 frame", "320x240 JPEG", "224x224 array", "files", "pixels"]
    assert names["320x240 JPEG"] >= own | {"Pillow, stock OpenVINO"} and names["files"] >= own | {"open_clip loop"}
    assert names["pixels"] >= own | {"PyTorch eager", "stock ONNX Runtime", "stock OpenVINO"}
    assert all(row["peak_megabytes"] for row in actual["rows"] if row["source"] == "files" and not row["peer"])
    assert set(actual["cold_start_seconds"]) >= own and "vs peer" in process.stdout and "openvino" in actual["versions"]
    assert Image.open(tmp_path / "bench.png").width == 1100


def test_bench_times_each_source(model, small_photo_directory, tmp_path):
    options = "--backend", "cpu", "--batch", 2, "--rounds", 1, "--size", "320x240", "--files", small_photo_directory
    assert main(list(map(str, ["bench", model(), *options, "-o", tmp_path]))) == 0
    sources = dict.fromkeys(row["source"] for row in json.loads((tmp_path / "bench.json").read_text())["rows"])
    assert list(sources) == ["320x240 frame", "320x240 JPEG", "224x224 array", "files", "pixels"]
    assert Image.open(tmp_path / "bench.png").width == 1100


def test_percentiles_need_enough_calls():
    assert astuple(summarize_latencies([1.0] * 7, 1))[:3] == (1, None, None)
    assert astuple(summarize_latencies([1.0] * 500, 1))[:3] == (1, 1, 1)


def test_logarithmic_axes_have_plain_labels():
    rows = [Row("a $b$", "pixels", 1, summarize_latencies([time], 1), False) for time in (0.5, 300)]
    figure = draw_plot(Benchmark("machine", {}, 1, 1, rows, {}, {}))
    labels = [label.get_text() for axes in figure.axes for label in axes.get_xticklabels(which="both")]
    assert "100" in labels and not any("$" in label for label in labels)


@pytest.mark.skipif(torch.cuda.is_available(), reason="`make gpu-check` runs the real thing")
@pytest.mark.parametrize("is_correct", [True, False])
def test_the_gpu_check_runs_skips_and_can_fail(capsys, monkeypatch, is_correct):
    """On the CPU, with a narrow tower and no compiler."""
    monkeypatch.setattr(torch, "compile", lambda model, **_: model if is_correct else lambda images: model(images) + 1)
    assert (
        gpu_check.check_gpu_paths(RandomClip(128, 2), torch.device("cpu"), ["cpu", "cuda", "tensorrt"], [2], 1)
        == is_correct
    )
    printed = capsys.readouterr().out
    assert "ok      fused on cpu" in printed and printed.count("skipped") == 6 and "libraries: python" in printed
    assert ("FAILED  paper on torch.compile" in printed) != is_correct
