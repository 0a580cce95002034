import numpy as np
import pytest
import torch

from a4d.image.sanitize import sanitize
from a4d.image.views import Preprocessing, read_first_view
from a4d_eval.attacks.adaptive import sanitize_differentiably
from a4d_eval.attacks.evasion import LEVEL, evade_by_transfer, evade_with_gradients, evade_with_queries
from a4d_eval.attacks.registry import ATTACKS
from a4d_eval.attacks.sets import check_sanitized_success, make_attack_set
from a4d_eval.attacks.white_box import build_unrounded_views
from a4d_eval.budgets import Budget
from a4d_eval.detector_under_test import DetectorUnderTest
from a4d_export.tensors import to_pixel_values, to_tensor
from a4d_export.training.edits import round_to_pixels
from support import add_binary_noise, load_sample_photo

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def detector(model):
    return DetectorUnderTest("fast", model(), "cpu")


@pytest.fixture(scope="module")
def white_box(detector):
    return detector.build_white_box(low_precision=False)


@pytest.mark.parametrize("size", [(180, 146), (40, 300), (700, 460)])
def test_the_white_box_matches_the_runtime_at_any_size(detector, white_box, size):
    pixels = add_binary_noise(load_sample_photo("coffee", size))
    view = read_first_view(pixels, Preprocessing("squash", crops=True, composites=False, resizer="box"))
    difference = np.abs(
        to_pixel_values(build_unrounded_views(to_tensor(pixels[None]), view, "squash"))[0] - view.pixels
    )
    assert difference[:224].mean() < 1.5 and difference[224:].max() < 0.01
    score = white_box.compute_excess(to_tensor(pixels[None]).requires_grad_()).max() + detector.metadata.threshold
    assert score.item() == pytest.approx(detector.detector.score(pixels).score, rel=0.01, abs=0.02)


@pytest.mark.parametrize(
    "evade",
    [
        lambda white_box, images: evade_with_gradients(white_box, images, 2 * LEVEL, 10),
        lambda white_box, images: evade_with_queries(white_box, images, 2 * LEVEL, 10),
        lambda white_box, images: evade_by_transfer(images, 2 * LEVEL),
    ],
    ids=["white-box", "gradient-free", "transferred"],
)
def test_evasion_lowers_the_score_within_its_bound(detector, white_box, photos, evade):
    attacked = add_binary_noise(photos[:2], 4)
    evaded = round_to_pixels(to_pixel_values(evade(white_box, to_tensor(attacked))))
    assert 0 < np.abs(evaded.astype(int) - attacked).max() <= 2
    assert (detector.score_sources(evaded)["score"] < detector.score_sources(attacked)["score"]).all()


def test_an_image_that_passes_is_left_unchanged(white_box, photos):
    images = to_tensor(photos[1:2])
    assert torch.equal(evade_with_gradients(white_box, images, LEVEL, 300), images)


@pytest.mark.parametrize("name", ["adaptive", "adaptive-sanitizer"])
def test_an_attacker_with_the_victims_gradients_works_and_passes(linear_classifier, detector, white_box, photos, name):
    attack_set = make_attack_set(
        ATTACKS[name], linear_classifier, photos[1:3], Budget(adaptive_steps=100), detector=white_box
    )
    assert np.abs(attack_set.perturbation).max() <= 8.01
    assert attack_set.success.all() and not detector.score_sources(attack_set.attacked)["adversarial"].any()
    if name == "adaptive-sanitizer":
        assert check_sanitized_success(linear_classifier, attack_set.attacked, attack_set.clean_predictions).all()


def test_the_differentiable_sanitizer_has_the_real_values_and_the_warps_gradient(photos):
    torch.manual_seed(0)
    seed = int(torch.randint(2**31, ()))
    torch.manual_seed(0)
    sanitized = sanitize_differentiably(images := to_tensor(photos[:1]).requires_grad_())
    assert np.array_equal(round_to_pixels(to_pixel_values(sanitized))[0], sanitize(photos[0], seed=seed))
    (gradient,) = torch.autograd.grad(sanitized[0, 0, 100, 100], images)
    assert gradient.sum().item() == pytest.approx(1) and gradient[0, 0, 100, 100] == 0
