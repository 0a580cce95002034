import logging
import os
import sys

import numpy as np
import pytest
import torch

import a4d
from a4d import backends, cores
from a4d.backends import openvino
from a4d.model.metadata import read_metadata
from a4d_calibrate.head import Head
from support import assert_usage_error, mark_soak, run_cli, run_command

requires_no_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has a GPU")
AUDITED_SCAN = """
import sys
sys.addaudithook(lambda event, _: event.startswith(("socket.", "subprocess.", "os.fork")) and print("CALL", event))
import a4d.cli
status = a4d.cli.main()
print("LOADED", {"torch", "onnx", "sklearn", "openvino_telemetry"} & set(sys.modules))
sys.exit(status)
"""
OPENVINO_HOST = """
import contextlib, os, threading, numpy, a4d
detector, masks = a4d.Detector(backend="openvino", threads=1), {frozenset(os.sched_getaffinity(0))}
images = [numpy.ones((300, 300, 3), "u1")] * 40
worker = threading.Thread(target=lambda: [*map(detector.score, images), *detector.score_many(images)])
worker.start()
while worker.is_alive():
    with contextlib.suppress(OSError):  # a thread has exited
        masks |= {frozenset(os.sched_getaffinity(int(task))) for task in os.listdir("/proc/self/task")}
    worker.join(0.001)
from openvino import convert_model
print(len(masks), convert_model.__name__)
"""


@requires_no_gpu
@pytest.mark.parametrize("backend", ["cuda", "tensorrt"])
def test_gpu_backend_without_gpu_is_unavailable(model, small_photo_directory, backend):
    assert_usage_error(run_cli("score", model(), small_photo_directory, "--backend", backend), backend, "NVIDIA GPU")
    with pytest.raises(a4d.BackendUnavailableError):
        a4d.Detector(model(), backend)


@pytest.mark.parametrize("failure_count", range(5))
def test_auto_tries_backends_in_order_and_raises_the_last_failure(model, monkeypatch, failure_count):
    tried, open_real = [], backends._open_and_self_test

    def open_or_fail(name, config):
        tried.append(name)
        if len(tried) <= failure_count:
            raise a4d.BackendError(f"{name} failed")
        return open_real("cpu", config)

    monkeypatch.setattr(backends, "_has_nvidia_driver", lambda: True)
    monkeypatch.setattr(backends, "_has_bfloat16", lambda: True)
    monkeypatch.setattr(backends, "_open_and_self_test", open_or_fail)
    order = ["tensorrt", "cuda", "openvino", "cpu"]
    if failure_count == len(order):
        with pytest.raises(a4d.BackendError, match="cpu failed"):
            a4d.Detector(model())
    else:
        assert a4d.Detector(model()).backend == order[failure_count]
    assert tried == order[: failure_count + 1]


@requires_no_gpu
def test_auto_selects_openvino_with_bfloat16_or_for_clip_in_floating_point(model, monkeypatch, tmp_path):
    monkeypatch.setattr(backends, "CPU_INFO", tmp_path / "cpuinfo")
    files = model("fast"), model("fused", "int8"), model("fused")
    for flag, expected in {"avx512_bf16": ["openvino"] * 3, "avx512f": ["cpu", "cpu", "openvino"]}.items():
        backends.CPU_INFO.write_text(f"processor\t: 0\nflags\t\t: avx2 {flag}\n")
        monkeypatch.setattr(backends, "_open_and_self_test", lambda name, config: None)
        configs = [backends.BackendConfig(file, read_metadata(file), 1) for file in files]
        assert [backends.open_backend("auto", config)[0] for config in configs] == expected


@pytest.mark.parametrize("backend", ["cpu", "openvino"])
def test_scoring_opens_no_socket_and_imports_no_training_library(model, small_photo_directory, tmp_path, backend):
    # The libraries hold their reports back when they believe that they run in CI.
    environment = {key: value for key, value in os.environ.items() if key != "CI"} | {"HOME": str(tmp_path)}
    process = run_command(
        sys.executable,
        "-c",
        AUDITED_SCAN,
        "score",
        model(),
        small_photo_directory,
        "--backend",
        backend,
        env=environment,
    )
    assert process.returncode == 0, process.stderr
    assert "CALL" not in process.stdout and "LOADED set()" in process.stdout
    assert not list(tmp_path.iterdir())  # where telemetry would keep its identifier


@pytest.mark.parametrize("precision", ["fp32", mark_soak("fp16"), mark_soak("int8")])
def test_the_head_stays_fp32_on_openvino(model, photos, precision):
    with a4d.Detector(model("fused", precision), "openvino") as detector:
        names = ["similarities", "residuals", "consistency", "heads", "score", "p_value"]
        similarities, residuals, consistency, heads, score, p_value = detector.infer(photos[:4], names)
    head = Head.from_parameters(detector.metadata.head_parameters)
    paper = (similarities - head.mean) / head.deviation @ head.pc1
    clip_heads = np.minimum((np.c_[paper, consistency] - head.offsets) / head.scales, head.ceiling)
    assert np.allclose(heads, np.c_[clip_heads, residuals], atol=1e-3)
    assert np.array_equal(score, heads.max(1))
    ranks = p_value * (detector.metadata.calibration_count + 1)
    assert np.allclose(ranks, ranks.round(), atol=1e-3)
    # bfloat16 would leave the low half of each float empty.
    assert (similarities.view(np.uint32) & 0xFFFF).any() and (residuals.view(np.uint32) & 0xFFFF).any()


def test_openvino_keeps_no_compiled_model_on_disk(model, photos, tmp_path, monkeypatch):
    monkeypatch.setenv("A4D_CACHE", str(tmp_path))
    a4d.Detector(model(), "openvino").score(photos[0])
    assert not list(tmp_path.iterdir())


def test_auto_warns_about_a_failed_self_test_but_not_about_a_missing_backend(model, monkeypatch, caplog):
    head_count = len(read_metadata(model()).heads)
    monkeypatch.setattr(backends, "_has_nvidia_driver", lambda: True)
    monkeypatch.setattr(backends, "_is_openvino_faster", lambda metadata: True)
    monkeypatch.setattr(openvino.OpenVinoBackend, "infer", lambda *_: [np.full(1, 99.0), np.zeros((1, head_count))])
    if not torch.cuda.is_available():
        assert a4d.Detector(model()).backend == "cpu"
        ((name, level, message),) = caplog.record_tuples
        assert (name, level) == ("a4d", logging.WARNING) and "self-test failed on backend 'openvino'" in message
    with pytest.raises(a4d.BackendError, match="self-test failed"):
        a4d.Detector(model(), "openvino")


def test_device_never_selects_a_cpu(model, small_photo_directory):
    with pytest.raises(a4d.BackendError):
        a4d.Detector(model(), device=99)
    assert_usage_error(run_cli("score", small_photo_directory, "--backend", "cpu", "--device", 0), "selects a GPU")


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"cpu.max": "150000 100000"}, 2),
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "300000 100000"}, 3),
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("4:cpu,cpuacct:/docker/1", {"cpu/cpu.cfs_quota_us": "20000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 1),
        ("4:cpu:/", {"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 64),
    ],
)
def test_default_thread_count_follows_the_cpu_quota(model, tmp_path, monkeypatch, membership, files, expected):
    for name, text in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(cores, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(cores, "CGROUP_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    assert cores.count_available_cores() == expected
    if expected < 64:  # a session of 64 threads is slow to start
        assert a4d.Detector(model(), "cpu").threads == expected


@pytest.mark.slow
def test_openvino_pins_no_thread_and_keeps_its_converter():
    process = run_command(sys.executable, "-c", OPENVINO_HOST, env=os.environ | {"CI": "true"})  # CI disables telemetry
    assert process.stdout.split() == ["1", "convert_model"], process.stderr
