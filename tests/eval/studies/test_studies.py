import json
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from a4d_eval.budgets import Budget
from a4d_eval.studies import attack_sets, attackers, sanitizing, threats
from a4d_eval.studies.__main__ import run_study
from a4d_eval.studies.attack_sets import AttackRecipe, AttackSetStore
from a4d_eval.studies.config import StudyConfig
from a4d_export.sources import ImageSource
from support import add_binary_noise, load_sample_photo, save_images

pytestmark = pytest.mark.slow
RECIPES = dict.fromkeys(("pgd", "clip-b32"), AttackRecipe(2, 2))


@pytest.fixture
def config(linear_classifier, photos, model, tmp_path, monkeypatch):
    """Two images in each set, on a linear classifier whose predictions are the labels. PGD replaces CLIP's attack."""
    data = tmp_path / "data"
    save_images(photos[:4], data / "imagenet")
    save_images([load_sample_photo("coffee")], data / "clic")
    for name in ("attacked/agent-clip", "attacked/diff-protect", "hard/attacked"):
        save_images(add_binary_noise(photos[:1, :146, :180], 16), data / name)
    (data / "hard" / "clean").mkdir()
    Image.fromarray(photos[1]).save(data / "hard" / "clean" / "film-scans-0.png")
    for module in (attack_sets, attackers, sanitizing):
        monkeypatch.setattr(module, "load_study_classifier", lambda: linear_classifier)
    for module in (attack_sets, threats):
        monkeypatch.setattr(module, "RECIPES", RECIPES)
        monkeypatch.setattr(module, "IMAGE_COUNT", 2)
    monkeypatch.setitem(attack_sets.ATTACKS, "clip-b32", attack_sets.ATTACKS["bim"])

    def read_labels(store, count):
        return linear_classifier.predict(store.load_set("pgd").clean[:count])

    monkeypatch.setattr(AttackSetStore, "read_labels", read_labels)
    return StudyConfig(
        data, tmp_path, AttackSetStore(data, tmp_path / "sets"), model(), Budget(edited=1, adaptive_steps=2), ()
    )


def run_and_read(name, config):
    table = run_study(name, config, path := config.model_directory / "result.json")
    rows = json.loads(path.read_text("utf-8"))
    assert len(table.splitlines()) == len(rows) + 2
    return rows


def test_a_stored_set_is_made_once(config, monkeypatch):
    stored_only = replace(config.attack_sets, stored_only=True)
    assert not stored_only.is_available("pgd") and not list(stored_only.iterate_chunks("pgd"))
    first = config.attack_sets.load_set("pgd")
    monkeypatch.delattr(attack_sets, "make_attack_set")
    assert np.array_equal(stored_only.load_set("pgd").attacked, first.attacked)
    assert np.abs(first.attacked.astype(int) - first.clean).max() == 8


def test_the_threat_study_has_plain_handled_scaling_and_published_rows(config):
    rows = {row["images"]: row for row in run_and_read("threats", config)}
    assert (rows["PGD"]["count"], rows["PGD"]["success_count"]) == (2, 2)
    assert rows["Scaling attack, bicubic"]["success_count"] == rows["PGD, pasted into 1080p"]["count"] == 2
    assert (rows["Published: agent-clip"]["count"], rows["Published: agent-clip"]["flagged"]) == (1, 100)
    assert rows["Published, with a 20-pixel border"]["count"] == 2


def test_the_false_alarm_study_has_sources_and_edits(config, monkeypatch):
    source = ImageSource("imagenet", "Web photos", sorted((config.data_directory / "imagenet").iterdir()), 1.0)
    monkeypatch.setattr(threats, "list_sources", lambda directory, role: [source])
    counts = {row["images"]: row["count"] for row in run_and_read("false-alarms", config)}
    assert (counts["Web photos: imagenet"], counts["Hard: film-scans"], counts["JPEG 50"]) == (4, 1, 1)


def test_the_evasion_study_reports_the_lowest_figure(config):
    rows = run_and_read("evasion", config)
    assert [row["levels"] for row in rows] == [1, 2, 4, 1, 2, 1, 2, 4] and rows[0]["unchanged"] == 100
    assert all(row["lowest"] <= min(row["white_box"], row["gradient_free"], row["transferred"]) for row in rows)


def test_the_bypass_study_has_three_attackers_and_a_control(config):
    rows = run_and_read("bypass", config)
    assert [row["count"] for row in rows] == [2] * 4
    assert all(row["bypassed"] <= 100 - row["flagged"] for row in rows)


def test_the_sanitizer_studies_compare_each_defence_with_none(config, monkeypatch):
    monkeypatch.setattr(sanitizing, "FAINT_ATTACKS", ["pgd"])
    monkeypatch.setattr(sanitizing, "SCALING_ATTACK_COUNT", 2)
    rows = run_and_read("sanitizer-attacks", config)
    assert [row["defence"] for row in rows] == list(sanitizing.DEFENCES) and rows[0]["undone"] == 0
    gains = {(row["filter"], row["defence"]): row["median_gain"] for row in run_and_read("sanitizer-scaling", config)}
    assert gains["nearest", "None"] == 100 and gains["nearest", "Strength 1"] < 50
