import json
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from a4d.cli import main
from a4d.image.resize import read_first_frame
from a4d_eval.attacks.classifiers import PAPER_CLASSIFIERS, load_classifier
from a4d_eval.attacks.delivery import paste_into_canvases, read_attack_input
from a4d_eval.attacks.registry import ADAPTIVE_ATTACKS, ATTACKS
from a4d_eval.attacks.sets import make_attack_set
from a4d_eval.budgets import Budget

pytestmark = pytest.mark.slow
SMALL = Budget(square_queries=10, autoattack_queries=5, custom_steps=10)
PLAIN_ATTACKS = [name for name in ATTACKS if name not in ADAPTIVE_ATTACKS]
DETECTED_ATTACKS = ("fgsm", "pgd", "bim", "autoattack", "embedding", "clip-b32", "clip-b16", "patch", "ti-fgsm")
DETECTED_ATTACKS += ("pgd-pasted", "pgd-pasted-1080p", "pgd-resized", "pgd-native", "pgd-64", "pgd-grey")


@pytest.fixture(scope="module")
def resnet():
    return load_classifier("ResNet34")


def assert_bounded_and_successful(name, attack, classifier, photos):
    clean = np.stack([read_attack_input(attack, photo) for photo in photos[[0, 3, 4] if name == "cw" else [0, 4]]])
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
    elif not name.startswith("square"):
        assert attack_set.success.any()
    if name in ("pgd-grey", "pgd-achromatic"):
        assert np.median(np.ptp(attack_set.perturbation, axis=3)) == 0
        assert (np.ptp(attack_set.attacked, axis=3).max() == 0) == attack.grey
    return attack_set


@pytest.mark.parametrize("name", [n for n in PLAIN_ATTACKS if not ATTACKS[n].check_success and n != "square"])
def test_each_attack_respects_its_bound_and_succeeds(linear_classifier, photos, name):
    attack = ATTACKS[name]
    if attack.image_size[0] > 448:
        attack = replace(attack, image_size=(320, 240))
    unsaturated = photos[:5].clip(16, 239)  # a black pixel that is pushed down would count as unchanged
    assert_bounded_and_successful(name, attack, linear_classifier.replace_resize(224, attack.antialias), unsaturated)


@pytest.mark.parametrize("name", ["fgsm", *(pytest.param(n, marks=pytest.mark.soak) for n in PLAIN_ATTACKS[1:])])
def test_each_attack_on_a_pretrained_model_is_bounded_and_detected(resnet, photos, fast, name):
    attack = ATTACKS[name]
    if attack.classifier_size is None:  # at 1024×768 this would take minutes
        attack = replace(attack, image_size=(320, 240))
    classifier = load_classifier("ResNet34", size=384) if attack.classifier_size == 384 else resnet
    classifier = classifier.replace_resize(attack.classifier_size, attack.antialias)
    attack_set = assert_bounded_and_successful(name, attack, classifier, photos)
    if name in DETECTED_ATTACKS:
        delivered = paste_into_canvases(attack, attack_set.attacked, photos[5:])
        assert all(result.adversarial for result in fast.score_many(delivered))


@pytest.mark.parametrize("name", ["embedding", "clip-b32"])
def test_an_attack_on_an_encoder_succeeds(linear_classifier, photos, name):
    attack_set = make_attack_set(ATTACKS[name], linear_classifier, photos[:1], SMALL)
    assert attack_set.success.all() and not ATTACKS[name].check_success(photos[:1], photos[:1]).any()


def test_attack_sets_are_seeded_and_resume_from_the_cache(linear_classifier, photos, tmp_path, monkeypatch):
    crafted = []

    def craft_and_count(job):
        crafted.append(len(job.images))
        return ATTACKS["fgsm"].craft(job) + job.eps * (job.images.uniform_() - 0.5) / 8

    attack = replace(ATTACKS["fgsm"], craft=craft_and_count)
    make_attack_set(attack, linear_classifier, photos[:8], SMALL)
    resumed = make_attack_set(attack, linear_classifier, photos[:9], SMALL)
    assert crafted == [8, 1]
    monkeypatch.setenv("A4D_CACHE", str(tmp_path))
    assert np.array_equal(make_attack_set(attack, linear_classifier, photos[:9], SMALL).attacked, resumed.attacked)


@pytest.mark.parametrize(
    "name", [name if name == "ResNet34" else pytest.param(name, marks=pytest.mark.soak) for name in PAPER_CLASSIFIERS]
)
def test_each_classifier_labels_the_coffee_photo(name):
    from skimage import data

    assert load_classifier(name).predict(read_first_frame(data.coffee())[None])[0] in (967, 968)


@pytest.fixture
def run_attack(own_models, small_photo_directory, tmp_path):
    """Returns the exit status of `a4d attack`, and the rows of its manifest."""

    def run(*options, paths=(small_photo_directory,), classifier="build"):
        arguments = ["attack", *paths, "--classifier", f"own_models:{classifier}", *options, "-o", tmp_path / "out"]
        status, manifest = main(list(map(str, arguments))), tmp_path / "out" / "manifest.jsonl"
        return status, list(map(json.loads, manifest.read_text().splitlines())) if manifest.exists() else []

    return run


def test_the_command_attacks_a_users_own_model(run_attack, small_photo_directory, photos, tmp_path):
    options = "--attack", "FGSM", "--eps", 4
    status, (*rows, missing) = run_attack(*options, paths=[small_photo_directory, "missing.png"])
    assert (status, missing["status"], len(rows)) == (1, "error", 7)
    for row, photo in zip(rows, photos):
        assert np.abs(np.asarray(Image.open(tmp_path / "out" / row["file"]), int) - photo).max() == 4
        assert row["success"] and row["clean_prediction"] != row["attacked_prediction"]
    _, again = run_attack(*options, paths=[small_photo_directory / "000.png"])
    assert sorted(row["file"] for row in again) == sorted(row["file"] for row in rows)


@pytest.mark.parametrize("name", ["pgd", "pgd-achromatic"])
@pytest.mark.parametrize("target", [0, 7])
def test_a_targeted_attack_reaches_its_class(run_attack, name, target):
    _, rows = run_attack("--attack", name, "--target", target, "--eps", 16)
    assert {(row["attacked_prediction"], row["target_class"], row["success"]) for row in rows} == {
        (target, target, True)
    }


def test_the_step_count_sets_the_number_of_gradients(run_attack, monkeypatch):
    import torch

    calls, compute_gradient = [], torch.autograd.grad
    monkeypatch.setattr(torch.autograd, "grad", lambda *a, **k: calls.append(1) or compute_gradient(*a, **k))
    assert run_attack("--attack", "pgd", "--steps", 3)[0] == 0
    assert len(calls) == 3


@pytest.mark.parametrize(("size", "options"), [(32, []), (40, ["--input-size", 40])])
def test_a_small_classifier_is_attacked_at_its_own_size(run_attack, tmp_path, size, options):
    status, rows = run_attack("--attack", "pgd", *options, classifier=f"build_for_{size}_pixels")
    assert status == 0 and all(row["success"] for row in rows)
    assert Image.open(tmp_path / "out" / rows[0]["file"]).size == (size, size)


@pytest.mark.parametrize(
    ("options", "classifier", "expected"),
    [
        (["--attack", "nope"], "build", "fgsm"),
        (["--attack", "fgsm", "--steps", 3], "build", "one step"),
        (["--attack", "pgd", "--target", 12], "build", "0 to 11"),
        (["--attack", "deepfool", "--target", 1], "build", "no target class"),
        (["--attack", "pgd"], "build_for_40_pixels", "--input-size"),
    ],
)
def test_invalid_options_get_a_one_line_error(run_attack, capsys, options, classifier, expected):
    assert run_attack(*options, classifier=classifier)[0] == 2
    (message,) = capsys.readouterr().err.splitlines()
    assert expected in message
