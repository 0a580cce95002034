from dataclasses import replace

import cv2
import numpy as np
import pytest

from a4d_export.network.weights import load_network
from a4d_export.sources import ImageSource
from a4d_export.training.corpus import load_corpora
from a4d_export.training.mining import emphasize_hard_images
from a4d_export.training.originals import MOSAIC_SIDE_RANGE, sample_original
from a4d_export.training.pairs import generate_pairs
from a4d_export.training.pattern_bank import Pattern
from a4d_export.training.recipe import RefinementRecipe, TuningRecipe
from a4d_export.training.scaling import FILTERS, hide_payload
from support import add_binary_noise

RECIPE = RefinementRecipe().pairs


@pytest.fixture(scope="module")
def corpora(small_photo_directory, tmp_path_factory):
    sources = [ImageSource("samples", "photos", sorted(small_photo_directory.iterdir()), 1.0)]
    return load_corpora(sources, tmp_path_factory.mktemp("corpus"), 3, 0)


def test_validation_images_are_held_out(corpora):
    training, validation = (set(corpus.files["samples"]) for corpus in corpora)
    assert (len(training), len(validation), training & validation) == (5, 2, set())


def test_mining_repeats_the_image_with_the_highest_logit(corpora, photos, tmp_path):
    np.save(noisy_path := tmp_path / "noisy.npy", add_binary_noise(photos[0]))
    corpus = replace(corpora[0], files={"samples": [*corpora[0].files["samples"], noisy_path]})
    recipe = TuningRecipe(hard_image_share=0.1, hard_image_weight=3)
    mined = emphasize_hard_images(corpus, load_network().sensitive, recipe, tmp_path / "logits.npy")
    assert mined.files["samples"] == [*corpus.files["samples"], noisy_path, noisy_path]


def test_mosaic_enlarges_an_image_by_mirroring_its_pixels(corpora):
    edits = ("drawing", "flip", "channel_permutation", "colour_cast", "saturation", "brightness", "grey", "normal_map")
    choices = dict.fromkeys(("noises", "filters", "palettes"), {"none": 1})  # noqa: RUF024
    recipe = replace(RECIPE.originals, framings={"mosaic": 1}, compressed=0, **dict.fromkeys(edits, 0), **choices)
    pixels = sample_original(np.random.default_rng(0), corpora[0], recipe).pixels
    assert max(pixels.shape) >= MOSAIC_SIDE_RANGE[0]
    assert any(np.array_equal(pixels[:224, 224:448], np.load(path)[:, ::-1]) for path in corpora[0].files["samples"])


@pytest.mark.parametrize("kind", RECIPE.attacks.kinds)
def test_each_kind_gives_seeded_pairs_that_differ_by_their_amplitudes(corpora, photos, kind):
    patterns = [Pattern(np.random.default_rng(0).integers(-127, 128, (224, 224, 3), np.int8), photos[0])]
    recipe = replace(RECIPE, attacks=replace(RECIPE.attacks, kinds={kind: 1.0}))
    first, second = (generate_pairs(np.random.default_rng(1), corpora[0], patterns, recipe, 4) for _ in range(2))
    for pair, repeated in zip(first, second):
        assert kind in pair.tags and np.array_equal(pair.tiles, repeated.tiles)
        change = pair.tiles[1].astype(float) - pair.tiles[0]
        assert np.allclose(np.sqrt(np.square(change).mean((1, 2))), pair.amplitudes, atol=1e-3)


@pytest.mark.parametrize("name", FILTERS)
def test_scaling_attack_moves_the_reduced_image_toward_its_payload(name, monkeypatch):
    monkeypatch.setattr("a4d_export.training.scaling.FACTORS", (8, 8))
    recipe = replace(RECIPE.attacks, scaling_filters={name: 1.0}, scaling_text=0.0, scaling_integer_factor=1.0)
    host, payload = np.full((256, 256, 3), 60, np.uint8), np.full((64, 64, 3), 160, np.uint8)
    attacked = hide_payload(np.random.default_rng(0), host, payload, recipe)
    assert cv2.resize(attacked, (32, 32), interpolation=FILTERS[name]).min() >= 85
    assert (attacked == host).mean() >= 0.75
