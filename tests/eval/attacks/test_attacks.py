import json
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from a4d.image.resize import read_first_frame
from a4d_eval.attacks.classifiers import PAPER_CLASSIFIERS, load_classifier
from a4d_eval.attacks.delivery import paste_into_canvases, read_attack_input
from a4d_eval.attacks.registry import ATTACKS
from a4d_eval.attacks.sets import make_attack_set
from a4d_eval.budgets import Budget
from a4d_eval.detector_under_test import DetectorUnderTest
from support import assert_usage_error, run_cli

pytestmark = pytest.mark.slow
SMALL = Budget(square_queries=10, autoattack_queries=5, custom_steps=10, adaptive_steps=25)
DETECTED_ATTACKS = ("fgsm", "pgd", "bim", "autoattack", "embedding", "patch", "ti-fgsm")
DETECTED_ATTACKS += ("pgd-pasted", "pgd-pasted-1080p", "pgd-resized", "pgd-native", "pgd-64", "pgd-grey")
OWN_MODEL = """
import torch
def build():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * 224 * 224, 5))
"""


@pytest.fixture(scope="module")
def resnet():
    return load_classifier("ResNet34")


@pytest.mark.parametrize("name", [name for name in ATTACKS if name != "adaptive"])
def test_each_attack_respects_its_bound_and_succeeds(resnet, photos, fast, name):
    attack = ATTACKS[name]
    if attack.classifier_size is None:  # at 1024×768 this would take minutes
        attack = replace(attack, image_size=(320, 240))
    clean = np.stack([read_attack_input(attack, photo) for photo in photos[[0, 3, 4] if name == "cw" else [0, 4]]])
    classifier = load_classifier("ResNet34", size=384) if attack.classifier_size == 384 else resnet
    classifier = classifier.replace_resize(attack.classifier_size, attack.antialias)
    attack_set = make_attack_set(attack, classifier, clean, SMALL)
    change = np.abs(attack_set.perturbation.astype(np.float32))
    assert attack_set.attacked.dtype == np.uint8 and change.any()
    if name == "patch":
        for changed in change.any(3):  # a square of 5% of the image
            assert changed.any(0).sum() == changed.any(1).sum() == 50 and changed.mean() > 0.04
    elif name == "pgd-l2":
        assert np.linalg.norm(change.reshape(2, -1), axis=1).max() <= 3.01 * 255
    elif attack.eps != 0:
        assert change.max() <= (attack.eps or 8) + 0.01
    if name == "deepfool":
        assert (classifier.predict(attack_set.unrounded) != attack_set.clean_predictions).any()
    elif name != "square":
        assert attack_set.success.any()
    if name in ("pgd-grey", "pgd-achromatic"):
        assert np.median(np.ptp(attack_set.perturbation, axis=3)) == 0
        assert (np.ptp(attack_set.attacked, axis=3).max() == 0) == attack.grey
    if name in DETECTED_ATTACKS:
        delivered = paste_into_canvases(attack, attack_set.attacked, photos[5:])
        assert all(result.adversarial for result in fast.score_many(delivered))


def test_the_adaptive_attack_scores_far_lower_than_plain_pgd(resnet, model, photos):
    detector = DetectorUnderTest("fast", model(), "cpu")
    plain = make_attack_set(ATTACKS["pgd"], resnet, photos[:2], SMALL)
    adaptive = make_attack_set(ATTACKS["adaptive"], resnet, photos[:2], SMALL, detector=detector.build_white_box(False))
    assert adaptive.success.all()
    assert (
        detector.compute_outputs(adaptive.attacked)["score"].max()
        < detector.compute_outputs(plain.attacked)["score"].min() / 2
    )


def test_attack_sets_are_seeded_and_resume_from_the_cache(resnet, photos, tmp_path, monkeypatch):
    crafted = []

    def craft_and_count(job):
        crafted.append(len(job.images))
        return ATTACKS["fgsm"].craft(job) + job.eps * (job.images.uniform_() - 0.5) / 8

    attack = replace(ATTACKS["fgsm"], craft=craft_and_count)
    make_attack_set(attack, resnet, photos[:8], SMALL)
    resumed = make_attack_set(attack, resnet, photos[:9], SMALL)
    assert crafted == [8, 1]
    monkeypatch.setenv("A4D_CACHE", str(tmp_path))
    assert np.array_equal(make_attack_set(attack, resnet, photos[:9], SMALL).attacked, resumed.attacked)


@pytest.mark.parametrize("name", PAPER_CLASSIFIERS)
def test_each_classifier_labels_the_coffee_photo(name):
    from skimage import data

    assert load_classifier(name).predict(read_first_frame(data.coffee())[None])[0] in (967, 968)


def test_the_command_attacks_a_users_own_model(small_photo_directory, photos, tmp_path):
    (tmp_path / "mine.py").write_text(OWN_MODEL)
    options = ["--attack", "FGSM", "--classifier", "mine:build", "--eps", "4", "-o", "out"]
    process = run_cli("attack", small_photo_directory, "missing.png", *options, cwd=tmp_path)
    *rows, missing = map(json.loads, (tmp_path / "out" / "manifest.jsonl").read_text().splitlines())
    assert (process.returncode, missing["status"], len(rows)) == (1, "error", 7)
    for row, photo in zip(rows, photos):
        assert np.abs(np.asarray(Image.open(tmp_path / "out" / row["file"]), int) - photo).max() == 4
        assert row["success"] and row["clean_prediction"] != row["attacked_prediction"]
    run_cli("attack", small_photo_directory / "000.png", *options, cwd=tmp_path)
    again = map(json.loads, (tmp_path / "out" / "manifest.jsonl").read_text().splitlines())
    assert sorted(row["file"] for row in again) == sorted(row["file"] for row in rows)
    assert_usage_error(
        run_cli("attack", small_photo_directory, "--attack", "nope", "--classifier", "x", "-o", tmp_path), "fgsm"
    )
