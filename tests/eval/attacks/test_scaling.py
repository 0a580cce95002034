import numpy as np
import pytest
from PIL import Image

from a4d.image.sanitize import sanitize
from a4d_eval.attacks.handling import HANDLINGS
from a4d_eval.attacks.scaling import VULNERABLE_RESIZERS, draw_text_payload, run_scaling_attack
from support import load_sample_photo


def make_attack(resizer, factor, hidden="photo"):
    cover = load_sample_photo("coffee", (round(48 * factor), round(40 * factor)))
    if hidden == "photo":
        return run_scaling_attack(cover, load_sample_photo("chelsea", (48, 40)), resizer)
    payload = draw_text_payload(VULNERABLE_RESIZERS[resizer](cover, (48, 40)), np.random.default_rng(0))
    return run_scaling_attack(cover, payload, resizer)


@pytest.mark.parametrize("hidden", ["photo", "text"])
@pytest.mark.parametrize("factor", [2, 5.5, 16])
@pytest.mark.parametrize("resizer", VULNERABLE_RESIZERS)
def test_the_resizer_reveals_the_payload(resizer, factor, hidden):
    attack = make_attack(resizer, factor, hidden)
    assert np.abs(attack.reduce(attack.attacked).astype(int) - attack.payload).mean() < 2
    assert attack.reveals_payload(attack.attacked) and not attack.reveals_payload(attack.cover)


@pytest.mark.parametrize("resizer", VULNERABLE_RESIZERS)
def test_an_antialiased_resize_hides_the_payload(resizer):
    attack = make_attack(resizer, 8)
    actual, expected = (np.asarray(Image.fromarray(x).resize((48, 40)), int) for x in (attack.attacked, attack.cover))
    assert np.abs(actual - expected).mean() < 0.1 * np.abs(attack.payload - expected).mean()


@pytest.mark.parametrize("factor", [3, 4, 8, 16])
@pytest.mark.parametrize("resizer", VULNERABLE_RESIZERS)
def test_sanitize_defeats_the_attack(resizer, factor):
    attack = make_attack(resizer, factor)
    assert not any(attack.reveals_payload(sanitize(attack.attacked, seed=seed)) for seed in range(4))


def test_each_handling_gives_its_stated_size(photos):
    sizes = [handle(photos[0], np.random.default_rng(0)).shape[1::-1] for handle in HANDLINGS.values()]
    assert sizes == [(264, 264), (1280, 720), (448, 448), (223, 223), (221, 221), (1280, 720), (224, 224)]
