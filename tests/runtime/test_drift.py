import numpy as np
import pytest
from scipy.stats import betabinom

import a4d
from a4d.cli import main
from a4d.drift import measure_drift, read_p_values
from a4d.model.false_alarm import compute_alarm_rank
from a4d.scan import find_images
from a4d_calibrate.calibration import calibrate
from support import add_binary_noise, assert_usage_error, mark_soak, run_cli, save_images


def measure_drift_rate(metadata, shift):
    rng, count, actual = np.random.default_rng(0), metadata.calibration_count, []
    for _ in range(200):
        calibration, new = np.sort(rng.normal(size=count)), rng.normal(shift, size=400)
        actual.append(measure_drift(1 - np.searchsorted(calibration, new) / (count + 1), metadata).drifted)
    return np.mean(actual)


def test_false_warnings_are_rare_and_shifts_are_found(fast):
    assert measure_drift_rate(fast.metadata, 0) <= 0.02
    assert min(measure_drift_rate(fast.metadata, 0.5), measure_drift_rate(fast.metadata, -0.5)) > 0.95


@pytest.mark.parametrize("alarms", [0, 3, 40])
def test_alarm_count_is_tested_against_the_beta_binomial(fast, alarms):
    count, rate = fast.metadata.calibration_count, fast.metadata.false_alarm
    rank, drift = compute_alarm_rank(rate, count), measure_drift([rate] * alarms + [0.5] * 100, fast.metadata)
    expected = betabinom.pmf(range(alarms, drift.count + 1), drift.count, rank, count + 1 - rank).sum()
    assert drift.alarms_p_value == pytest.approx(expected, rel=1e-6, abs=0)


def test_drift_command_reports_the_rate_and_the_remedy(model, photos, small_photo_directory, tmp_path):
    process = run_cli("drift", model(), save_images(add_binary_noise(photos[:25]), tmp_path))
    assert process.returncode == 1
    assert "100.0% against the 1.0% promised" in process.stdout and "a4d calibrate" in process.stdout
    assert_usage_error(run_cli("drift", model(), small_photo_directory), "at least 20")


@pytest.mark.parametrize("format", ["jsonl", mark_soak("csv")])
def test_saved_scores_give_the_same_report_as_the_images(photos, tmp_path, format):
    directory = save_images(photos[:21], tmp_path / "photos")
    (broken := tmp_path / "broken.png").write_text("junk")
    (scores := tmp_path / "scores").write_text(run_cli("score", directory, broken, "--format", format).stdout)
    saved, scored = run_cli("drift", "--scores", scores), run_cli("drift", directory, broken)
    assert saved.stdout == scored.stdout and "1 of 22 images could not be scored" in saved.stdout


def test_error_rows_are_reported_and_fail_the_command(tmp_path, capsys, caplog):
    rows = [f"a,ok,{(index + 0.5) / 30}" for index in range(30)] + ["b,error,"] * 500
    (scores := tmp_path / "scores.csv").write_text("\n".join(["path,status,p_value", *rows]))
    assert main(["drift", "--scores", str(scores)]) == 1
    assert "500 of 530 images could not be scored" in capsys.readouterr().out
    assert len(read_p_values(scores)) == 30 and "skipped 500 error rows" in caplog.text


def test_scores_saved_by_a_spreadsheet_are_read(tmp_path):
    (scores := tmp_path / "scores.csv").write_bytes(
        "\ufeffMay\r\nPath;Status;P_Value\r\n;;\r\na;OK;0,25\r\nb;ERROR;\r\n".encode()
    )
    assert read_p_values(scores) == [0.25]
    for content, cause in [
        ("path,p_value\na,high", "row 1"),
        ("verdict score", "no p_value column"),
        ('{"p_v', "JSON"),
    ]:
        scores.write_text(content)
        with pytest.raises(a4d.A4dError, match=cause):
            read_p_values(scores)


def test_drift_is_found_only_on_another_source(model, data, tmp_path):
    nips17 = find_images([data / "nips17"]).paths
    calibrate(model(), nips17[:200:2], own := tmp_path / "own.onnx")
    assert run_cli("drift", own, *nips17[1:200:2]).returncode == 0
    tiny = find_images([data / "tiny-imagenet-200" / "val" / "images"]).paths[-100:]
    process = run_cli("drift", own, *tiny)
    assert process.returncode == 1 and "Drift" in process.stdout
