import shutil
import sys

import pytest

from support import ROOT, assert_usage_error, parse_rows, run_command, save_images


@pytest.mark.slow
def test_a_bare_wheel_scores_and_the_calibrate_extra_calibrates_without_torch(model, photos, photo_directory, tmp_path):
    def run_checked(*command):
        process = run_command(*command, cwd=tmp_path)
        assert process.returncode == 0, process.stderr
        return process

    run_checked(sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, ROOT)
    run_checked(sys.executable, "-m", "venv", "env")
    (wheel,), pip, a4d = tmp_path.glob("*.whl"), "env/bin/pip", "env/bin/a4d"
    run_checked(pip, "install", wheel)
    assert len(parse_rows(run_checked(a4d, "score", photo_directory, "--format", "jsonl"))) == 120
    assert "From a 320x240 frame" in run_checked(a4d, "bench", "--size", "320x240", "--rounds", 1, "--batch", 1).stdout
    assert_usage_error(run_command(a4d, "serve", cwd=tmp_path), 'pip install ".[serve]"')
    options = "--clean", save_images(photos[:20], tmp_path / "clean"), "--false-alarm", 0.05, "-o", "own.onnx"
    calibrate = [a4d, "calibrate", model("fused", "int8"), *options]
    assert_usage_error(run_command(*calibrate, cwd=tmp_path), 'pip install ".[calibrate]"')
    assert_usage_error(
        run_command(a4d, "export", "-o", "new.onnx", cwd=tmp_path), 'pip install ".[export]"', "--method fast"
    )
    assert_usage_error(
        run_command(a4d, "score", model(), photo_directory, "--backend", "openvino", cwd=tmp_path), ".[openvino]"
    )
    run_checked(pip, "install", f"{wheel}[calibrate]")
    assert "20 own images" in run_checked(*calibrate).stdout
    run_checked(a4d, "export", "--method", "fast", "-o", "fast.onnx")
    assert "torch" not in run_checked(pip, "list").stdout
    shutil.rmtree(tmp_path / "env")
