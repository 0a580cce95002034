import json
import re
import shutil
from dataclasses import replace

import pytest

from a4d.cli import main
from a4d.errors import A4dError
from a4d_calibrate.calibration import calibrate
from a4d_eval.baselines.registry import BASELINES
from a4d_eval.budgets import BUDGETS, Budget
from a4d_eval.datasets.layouts import load_dataset
from a4d_eval.evaluation import Plan, filter_usable_images
from a4d_eval.report import evaluate, format_summary
from a4d_eval.reporting import false_alarms, figures
from a4d_eval.reporting.mistakes import MAX_THUMBNAIL_COUNT
from a4d_export.clip import CLIP_MODELS, embed_prompts
from support import add_binary_noise, save_images

pytestmark = pytest.mark.slow
SMALL = Budget(clean=12, edited=3, attacked=4, tuning=3)


def test_a_report_has_every_method_and_figure_and_names_stay_text(
    model, small_fused_model, photos, tmp_path, monkeypatch
):
    monkeypatch.setattr(false_alarms, "EDITS", {"Grey": false_alarms.EDITS["Grey"]})  # CLIP scores each edit and page
    monkeypatch.setattr(false_alarms, "PAGE_COUNT", 2)
    monkeypatch.setattr(figures, "embed_prompts", lambda _, prompts: embed_prompts(CLIP_MODELS[0], prompts))
    for index, name in enumerate(("pilot", "pet", "cup")):
        save_images(photos[index::7], tmp_path / "<i>data" / name)
    detectors = {"<b>$x$": small_fused_model, "fast": model()}
    dataset = load_dataset(tmp_path / "<i>data")
    dataset = replace(dataset, tuning=dataset.test[12:18], test=dataset.test[:12])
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
    assert set(re.findall(r'(?:src|href)="(\w+):', page)) == {"data"} and page.count("data:image/png") == 6


def run_eval(output_directory, *options):
    assert main(["eval", *map(str, options), "-o", str(output_directory)]) == 0
    return json.loads((output_directory / "report.json").read_text()), (output_directory / "report.html").read_text()


def test_the_command_scores_images_attacked_elsewhere(model, photos, tmp_path):
    clean = save_images(photos[:12], tmp_path / "clean")
    attacked = save_images(add_binary_noise(photos[:5]), tmp_path / "attacked")
    cell = run_eval(tmp_path, model(), "--data", clean, "--attacked", attacked, "--no-edits")[0]["cells"][0]
    assert cell["flagged"] == 100
    assert (cell["attack"], cell["success_rate"], cell["all"]["auroc"]) == ("Attacked elsewhere", None, 100)


def test_the_report_names_and_shows_missed_and_wrongly_flagged_images(model, photos, tmp_path):
    clean = save_images(add_binary_noise(photos[:10], 16), tmp_path / "<i>noisy")
    attacked = save_images([photos[1], add_binary_noise(photos[1], 16)], tmp_path / "attacked")
    options = "--data", clean, "--attacked", attacked, "--no-edits", "--no-baselines"
    stored, page = run_eval(tmp_path, model(), *options)
    assert [mistake["path"] for mistake in stored["cells"][0]["missed"]] == [str(attacked / "000.png")]
    (flagged,) = stored["false_alarms"][0]["flagged_images"].values()
    assert len(flagged) == 8 and list(flagged[0]) == ["path", "score"]
    assert page.count("&lt;i&gt;noisy/") == 8 and "<i>" not in page and str(attacked / "000.png") in page
    assert page.count("data:image/jpeg") == 1 + MAX_THUMBNAIL_COUNT


def test_the_command_measures_three_attackers_on_a_32_pixel_classifier(
    own_models, photos, tmp_path, monkeypatch, capsys
):
    monkeypatch.setitem(BUDGETS, "default", Budget(attacked=3, adaptive_images=2, adaptive_steps=10))
    options = "--classifier", "own_models:build_for_32_pixels", "--attacks", "fgsm", "--adaptive", "--no-edits"
    stored, page = run_eval(tmp_path, "--data", save_images(photos[:10], tmp_path / "clean"), *options)
    attackers = [cell for cell in stored["cells"] if cell["sanitized_bypassed"] is not None]
    assert [cell["all"]["count"] for cell in attackers] == [2, 2, 2] and stored["cells"][0]["success_rate"] == 100
    assert all(cell["bypassed"] == 50 * len(cell["missed"]) for cell in attackers)
    assert "Attackers who know the detector" in page and "works and passes" in capsys.readouterr().out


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
