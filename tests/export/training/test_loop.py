import json
from dataclasses import replace

import numpy as np
import pytest
import torch

import a4d
from a4d_eval.attacks.classifiers import PAPER_CLASSIFIERS
from a4d_eval.attacks.encoders import EMBEDDING_ENCODER
from a4d_eval.reporting.metrics import compute_auroc
from a4d_export.sources import ImageSource
from a4d_export.training import loop
from a4d_export.training.initialization import build_trainable_network, freeze_network
from a4d_export.training.recipe import PatternRecipe, Recipe, RobustRecipe, SensitiveRecipe, Stage
from a4d_export.training.surrogates import SURROGATES
from support import add_binary_noise, load_sample_photo, save_images

RECIPE = Recipe(
    rounds=2,
    pairs_per_round=60,
    validation_pair_count=8,
    validation_interval=1,
    validation_image_step=4,
    alignment_image_count=30,
    patterns=PatternRecipe(batch_count=1, sources=("samples",), step_counts=((2, 1.0),)),
    sensitive=SensitiveRecipe(Stage(60, 16, 4, 8), Stage(10, 8, 512, 8), whole_view_fraction=0.5),
    robust=RobustRecipe(step_count=2, attacked_bag_count=4, clean_bag_count=8),
)
HELD_OUT_PHOTOS = ("astronaut", "rocket")


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    images = [load_sample_photo(name) for name in ("coffee", "chelsea", "motorcycle_left")]
    directory = save_images([*images, *(image[::-1] for image in images)], tmp_path_factory.mktemp("training") / "all")
    return [ImageSource("samples", "photos", sorted(directory.iterdir()), 1.0)]


@pytest.fixture(scope="module")
def run(sources, tmp_path_factory):
    directory = tmp_path_factory.mktemp("run")
    return loop.train_network(sources, directory, RECIPE), directory


def test_surrogates_exclude_the_evaluation_models():
    architectures = {name.partition(".")[0] for name in [*PAPER_CLASSIFIERS.values(), EMBEDDING_ENCODER]}
    assert not architectures & {name.partition(".")[0] for name in SURROGATES}


@pytest.mark.slow
def test_training_separates_noise_on_held_out_photos(run):
    rng, photos = np.random.default_rng(0), [load_sample_photo(name) for name in HELD_OUT_PHOTOS]
    crops = np.stack(
        [photos[i % 2][y : y + 224, x : x + 224] for i, (y, x) in enumerate(rng.integers(200, size=(40, 2)))]
    )
    clean, noisy = (run[0](torch.tensor(pixels)).heads[:, 0].numpy() for pixels in (crops, add_binary_noise(crops)))
    assert compute_auroc(clean, noisy) > 90


@pytest.mark.slow
def test_training_logs_each_validation_and_refuses_other_settings(run, sources):
    rows = [json.loads(line) for line in (run[1] / "log.jsonl").read_text().splitlines()]
    assert [row["round"] for row in rows] == [1, 2] and all(row["loss"] > 0 for row in rows)
    with pytest.raises(a4d.A4dError, match="other settings"):
        loop.train_network(sources, run[1], replace(RECIPE, seed=1))


@pytest.mark.slow
def test_interrupted_training_resumes_to_the_same_weights(run, sources, tmp_path, monkeypatch):
    save_checkpoint = loop.Trainer.save_checkpoint

    def save_then_interrupt(*arguments):
        save_checkpoint(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(loop.Trainer, "save_checkpoint", save_then_interrupt)
        loop.train_network(sources, tmp_path, RECIPE)
    resumed, expected = loop.train_network(sources, tmp_path, RECIPE).state_dict(), run[0].state_dict()
    assert all(torch.equal(resumed[name], expected[name]) for name in expected)


def test_frozen_filters_are_exact_in_bfloat16_and_ignore_a_flat_colour(photos):
    torch.manual_seed(0)
    trainable, views = build_trainable_network(), torch.tensor(photos[:8])
    frozen = freeze_network(trainable)
    for layer in (frozen.robust.encoder.fine_filters, frozen.sensitive.detail.coarse_filters):
        assert torch.equal(layer.weight.bfloat16().float(), layer.weight)
        assert not layer.weight.view(len(layer.weight), -1, 3).sum(1).any()
    assert torch.allclose(frozen(views).heads, trainable(views).heads, atol=0.01)
