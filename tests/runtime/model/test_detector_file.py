import json
import resource
import signal
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import a4d
from a4d.backends.onnx_runtime import CpuBackend
from a4d.explain import explain
from a4d_calibrate.assemble import save_with_checksum
from a4d_calibrate.calibration import calibrate
from a4d_eval.verify import verify
from released_inputs import make_released_inputs, make_sized_inputs
from support import add_binary_noise, assert_usage_error, run_cli, run_command

SAVED = Path(__file__).parent / "saved"


def resave_with_checksum(source, target, change):
    """A file with a valid checksum, as a faulty exporter or backend would leave it."""
    graph = onnx.load(source)
    properties = {entry.key: entry.value for entry in graph.metadata_props}
    change(graph, properties)
    save_with_checksum(graph, properties, target)
    return target


@pytest.mark.parametrize("share", [0, 0.9999])
def test_a_truncated_file_is_refused(model, small_photo_directory, tmp_path, share):
    complete = model().read_bytes()
    (tmp_path / "cut.onnx").write_bytes(complete[: int(len(complete) * share)])
    assert_usage_error(run_cli("score", tmp_path / "cut.onnx", small_photo_directory), "cut.onnx", "truncated")


def test_non_detector_file_is_refused(model, small_photo_directory, tmp_path):
    graph = onnx.load(model())
    graph.ClearField("metadata_props")
    onnx.save(graph, tmp_path / "other.onnx")
    for foreign in (tmp_path / "other.onnx", small_photo_directory / "000.png"):
        assert_usage_error(run_cli("info", foreign), "not an a4d detector")


def test_a_newer_file_is_refused(model, tmp_path):
    newer = resave_with_checksum(
        model(), tmp_path / "new.onnx", lambda _, actual: actual.update({"a4d.format_version": "4"})
    )
    assert_usage_error(run_cli("info", newer), "newer", "upgrade")


def test_one_flipped_bit_is_refused(model, tmp_path):
    content = bytearray(model().read_bytes())
    content[len(content) // 2] ^= 1
    (tmp_path / "flipped.onnx").write_bytes(content)
    with pytest.raises(a4d.DetectorFileError, match="corrupt"):
        a4d.Detector(tmp_path / "flipped.onnx")


@pytest.mark.parametrize("backend", ["cpu", "openvino"])
@pytest.mark.parametrize("factor", [-1.0, np.nan])
def test_self_test_detects_wrong_arithmetic(model, tmp_path, backend, factor):
    def corrupt_weights(graph, properties):
        weight = next(w for w in graph.graph.initializer if w.name.endswith("sensitive.output.weight"))
        weight.raw_data = (np.frombuffer(weight.raw_data, np.float32) * factor).tobytes()

    with pytest.raises(a4d.BackendError, match="self-test failed"):
        a4d.Detector(resave_with_checksum(model(), tmp_path / "wrong.onnx", corrupt_weights), backend)


def test_a_score_that_is_not_finite_is_an_error(fast, photos, monkeypatch):
    monkeypatch.setattr(CpuBackend, "infer", lambda *_: [np.array([np.nan]), np.array([1.0]), np.array([False])])
    with pytest.raises(a4d.ImageError, match="not finite"):
        fast.score(photos[0])


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["full disk", "killed"])
def test_failed_export_leaves_the_previous_file_intact(model, tmp_path, fault):
    (output := tmp_path / "detector.onnx").write_bytes(b"earlier")
    # Above the limit on file size, a write fails, or kills a process that does not ignore the signal.
    action = "SIG_DFL" if fault == "killed" else "SIG_IGN"
    script = f"import signal, sys, a4d.cli; signal.signal(signal.SIGXFSZ, signal.{action}); sys.exit(a4d.cli.main())"

    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))

    process = run_command(
        sys.executable, "-B", "-c", script, "export", "--method", "fast", "-o", output, preexec_fn=limit
    )
    assert output.read_bytes() == b"earlier"
    if fault == "killed":
        assert process.returncode == -signal.SIGXFSZ
    else:
        assert_usage_error(process, "cannot write")
        assert list(tmp_path.iterdir()) == [output]


@pytest.mark.parametrize("file", sorted(SAVED.glob("*.onnx")), ids=lambda path: path.name)
def test_released_file_keeps_its_scores(file, photos, tmp_path):
    expected = json.loads(file.with_suffix(".json").read_text())
    with a4d.Detector(file, "cpu") as detector:
        version = detector.metadata.format_version
        inputs = make_released_inputs() + (make_sized_inputs() if version > 1 else [])
        actual = [[r.score, r.p_value, r.adversarial] for r in detector.score_many(inputs)]
        assert explain(detector, make_released_inputs()[2]).width > 0
    # FP16 and INT8 kernels round differently on different CPUs.
    assert np.allclose(actual, expected, atol=1e-3 if detector.metadata.precision == "fp32" else 0.03)

    metadata = calibrate(file, photos[:39], again := tmp_path / "again.onnx", 0.05, "cpu", suspects="keep").metadata
    with a4d.Detector(again, "cpu", false_alarm=0.1) as detector:
        assert detector.score(inputs[2]).score == pytest.approx(actual[2][0], abs=1e-4)
        scores = sorted(result.score for result in detector.score_many(photos[:39]))
        assert (metadata.threshold, detector.metadata.threshold) == pytest.approx((scores[-2], scores[-4]), abs=1e-3)
        assert metadata.format_version == version and detector.score(add_binary_noise(photos[0])).adversarial


def test_verify_asks_for_a_new_export_of_an_earlier_format(photos):
    with pytest.raises(a4d.A4dError, match="format_version=2.*a4d export"):
        verify(a4d.Detector(SAVED / "format-2.onnx", "cpu"), [photos[:1]])
