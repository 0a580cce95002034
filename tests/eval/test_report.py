import json
import re
import shutil
from dataclasses import replace

import pytest

from a4d.errors import A4dError
from a4d_calibrate.calibration import calibrate
from a4d_eval.baselines.registry import BASELINES
from a4d_eval.budgets import Budget
from a4d_eval.datasets.layouts import load_dataset
from a4d_eval.evaluation import Plan, filter_usable_images
from a4d_eval.report import evaluate, format_summary
from a4d_eval.reporting import false_alarms
from support import add_binary_noise, run_cli, save_images

pytestmark = pytest.mark.slow
SMALL = Budget(clean=12, attacked=4, tuning=3)


def test_a_report_has_every_method_and_figure_and_names_stay_text(model, photos, tmp_path, monkeypatch):
    monkeypatch.setattr(false_alarms, "EDITS", {"Grey": false_alarms.EDITS["Grey"]})  # CLIP scores each edit and page
    monkeypatch.setattr(false_alarms, "PAGE_COUNT", 2)
    for index, name in enumerate(("pilot", "pet", "cup")):
        save_images(photos[index::7], tmp_path / "<i>data" / name)
    detectors = {"<b>$x$": model("fused", "int8"), "fast": model()}
    dataset = load_dataset(tmp_path / "<i>data")
    dataset = replace(dataset, tuning=dataset.test[12:], test=dataset.test[:12])
    report = evaluate(Plan(detectors, dataset, attacks=["fgsm"], budget=SMALL, unrounded=["fgsm"]), tmp_path)
    cells = {cell.method: cell for cell in report.cells if cell.attack == "FGSM" and not cell.ablation}
    assert set(cells) == {*detectors, *BASELINES}
    assert cells["fast"].all.auroc == 100 and (cells["fast"].all.count, cells["fast"].clean_count) == (4, 12)
    assert cells["fast"].all.detection_at_1 is None and "12 clean test images are too few" in report.warnings[0]
    assert "flagged %" in format_summary(report)
    assert {cell.attack for cell in report.cells} == {"FGSM", "FGSM, unrounded"}
    stored = json.loads((tmp_path / "report.json").read_text())
    assert len(stored["cells"]) == len(report.cells) and stored["budget"]["attacked"] == 4
    assert list(stored["cells"][0]["all"]) == ["count", "auroc", "low", "high", "caught_at_1", "caught_at_5"]
    page = (tmp_path / "report.html").read_text()
    assert "&lt;b&gt;$x$" in page and "<i>" not in page
    assert re.findall(r'(?:src|href)="(\w+):', page) == ["data"] * 6


def test_the_command_scores_images_attacked_elsewhere(model, photos, photo_directory, tmp_path):
    attacked = save_images(add_binary_noise(photos[:5]), tmp_path / "attacked")
    process = run_cli("eval", model(), "--data", photo_directory, "--attacked", attacked, "--no-edits", "-o", tmp_path)
    assert process.returncode == 0, process.stderr
    cell = json.loads((tmp_path / "report.json").read_text())["cells"][0]
    assert cell["flagged"] == 100
    assert (cell["attack"], cell["success_rate"], cell["all"]["auroc"]) == ("Attacked elsewhere", None, 100)


def test_images_that_calibrated_a_detector_are_not_tested_on(model, photo_directory, tmp_path):
    calibration = sorted(shutil.copytree(photo_directory, tmp_path / "copies").iterdir())[:60]
    calibrate(model(), calibration, tmp_path / "own.onnx", false_alarm=0.05)
    test = filter_usable_images(Plan({"own": tmp_path / "own.onnx"}, load_dataset(photo_directory))).dataset.test
    assert test and not {sample.path.name for sample in test} & {path.name for path in calibration}


def test_files_with_different_resize_modes_are_refused(model, photo_directory):
    with pytest.raises(A4dError, match="resize mode"):
        filter_usable_images(Plan({"a": model(), "b": model(resize="crop")}, load_dataset(photo_directory)))


@pytest.mark.soak
def test_the_paper_method_separates_tiny_imagenet(model, data, scratch_directory, tmp_path):
    dataset = load_dataset(data / "tiny-imagenet-200")
    calibrate(model("paper"), [sample.path for sample in dataset.calibration], file := scratch_directory / "tiny.onnx")
    budget = Budget(clean=100, attacked=16)
    plan = Plan({"paper": file}, dataset, attacks=["fgsm", "pgd", "bim"], budget=budget, baselines=False, edits=False)
    assert min(cell.all.auroc for cell in evaluate(plan, tmp_path).cells) >= 97
