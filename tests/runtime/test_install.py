import shutil
import sys

import pytest

from a4d.model.bundled import BUNDLED_DETECTOR
from support import ROOT, assert_usage_error, parse_rows, run_command, save_images

PIP, A4D = "env/bin/pip", "env/bin/a4d"


def run_checked(*command, cwd):
    process = run_command(*command, cwd=cwd)
    assert process.returncode == 0, process.stderr
    return process


@pytest.fixture
def wheel(tmp_path, monkeypatch):
    """The built wheel, installed without extras in `tmp_path / "env"`."""
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.setenv("PIP_COMPILE", "false")
    run_checked(sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, ROOT, cwd=tmp_path)
    run_checked(sys.executable, "-m", "venv", "env", cwd=tmp_path)
    run_checked(PIP, "install", "--only-binary=:all:", path := next(tmp_path.glob("*.whl")), cwd=tmp_path)
    yield path
    shutil.rmtree(tmp_path / "env")


@pytest.mark.soak  # the test of the Dockerfile also installs the package, and names missing extras
def test_bare_wheel_scores_and_names_each_missing_extra(wheel, small_photo_directory, tmp_path):
    assert len(parse_rows(run_checked(A4D, "score", small_photo_directory, "--format", "jsonl", cwd=tmp_path))) == 7
    bench = run_checked(A4D, "bench", "--size", "320x240", "--rounds", 1, "--batch", 1, cwd=tmp_path)
    assert "From a 320x240 frame" in bench.stdout
    for arguments, words in [
        (["serve"], ['pip install ".[serve]"']),
        (["calibrate", BUNDLED_DETECTOR, "--clean", small_photo_directory, "-o", "own.onnx"], [".[calibrate]"]),
        (["export", "-o", "new.onnx"], ['pip install ".[export]"', "--method fast"]),
        (["score", small_photo_directory, "--backend", "openvino"], [".[openvino]"]),
    ]:
        assert_usage_error(run_command(A4D, *arguments, cwd=tmp_path), *words)


@pytest.mark.soak
def test_calibrate_extra_calibrates_and_exports_without_torch(wheel, model, photos, tmp_path):
    run_checked(PIP, "install", f"{wheel}[calibrate]", cwd=tmp_path)
    options = "--clean", save_images(photos[:20], tmp_path / "clean"), "--false-alarm", 0.05, "-o", "own.onnx"
    assert "20 own images" in run_checked(A4D, "calibrate", model("fused", "int8"), *options, cwd=tmp_path).stdout
    run_checked(A4D, "export", "--method", "fast", "-o", "fast.onnx", cwd=tmp_path)
    assert "torch" not in run_checked(PIP, "list", cwd=tmp_path).stdout
