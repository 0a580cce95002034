import json
from dataclasses import replace

import numpy as np
import pytest
import torch

import a4d
from a4d_eval.attacks.classifiers import PAPER_CLASSIFIERS
from a4d_eval.attacks.encoders import EMBEDDING_ENCODER
from a4d_eval.reporting.metrics import compute_auroc
from a4d_export.network.encoders import TileEncoder
from a4d_export.network.tiles import compute_layout, split_tiles
from a4d_export.sources import ImageSource
from a4d_export.training import loop
from a4d_export.training.initialization import build_trainable_sensitive_branch, freeze_branch
from a4d_export.training.recipe import (
    PatternRecipe,
    Recipe,
    RefinementRecipe,
    RobustRecipe,
    SensitiveRecipe,
    Stage,
    TuningRecipe,
)
from a4d_export.training.robust_trainer import RobustTrainer
from a4d_export.training.sensitive_trainer import SensitiveTrainer
from a4d_export.training.surrogates import SURROGATES
from a4d_export.training.trainer import Trainer
from support import add_binary_noise, load_sample_photo, save_images

TUNING = TuningRecipe(pairs_per_round=6, stages=(Stage(0, 2, 4, 512, 8),), learning_rate=0.0003)
RECIPE = Recipe(
    rounds=2,
    validation_pair_count=8,
    validation_interval=1,
    validation_image_step=4,
    alignment_image_count=30,
    patterns=PatternRecipe(batch_count=1, sources=("samples",), step_counts=((2, 1.0),)),
    sensitive=SensitiveRecipe(pairs_per_round=60, stages=(Stage(0, 60, 16, 4, 8), Stage(0.5, 10, 8, 512, 8))),
    tuning=TUNING,
    refinement=replace(TUNING, pairs=RefinementRecipe().pairs),
    robust=RobustRecipe(pairs_per_round=8, step_count=2, attacked_bag_count=4, clean_bag_count=8),
)
HELD_OUT_PHOTOS = ("astronaut", "rocket")


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    images = [load_sample_photo(name) for name in ("coffee", "chelsea", "motorcycle_left")]
    directory = save_images([*images, *(image[::-1] for image in images)], tmp_path_factory.mktemp("training") / "all")
    source = ImageSource("samples", "photos", sorted(directory.iterdir()), 1.0)
    return {"training": [source], "tuning": [], "refinement": []}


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
    for phase in loop.PHASES:
        rows = [json.loads(line) for line in (run[1] / phase / "log.jsonl").read_text().splitlines()]
        assert [row["round"] for row in rows] == [1, 2] and all(np.isfinite(row["threshold"]) for row in rows)
    with pytest.raises(a4d.A4dError, match="other settings"):
        loop.train_network(sources, run[1], replace(RECIPE, seed=1))
    changed = replace(RECIPE, sensitive=replace(RECIPE.sensitive, learning_rate=1.0))
    loop.check_settings(run[1], "robust", sources["training"], changed)
    for phase in ("tuning", "refinement"):
        with pytest.raises(a4d.A4dError, match="other settings"):
            loop.check_settings(run[1], phase, sources["training"], changed)


@pytest.mark.slow
@pytest.mark.parametrize(("trainer_type", "phase"), [(SensitiveTrainer, "tuning"), (RobustTrainer, "robust")])
def test_interrupted_training_resumes_to_the_same_weights(run, sources, tmp_path, monkeypatch, trainer_type, phase):
    recipe, save_checkpoint = replace(RECIPE, validation_interval=2), Trainer.save_checkpoint
    data = loop.load_training_data(sources["training"], run[1], recipe)
    initial_branch = build_trainable_sensitive_branch() if phase == "tuning" else None

    def save_then_interrupt(*arguments):
        save_checkpoint(*arguments)
        raise KeyboardInterrupt

    def train_branch(name):
        (directory := tmp_path / name / phase).mkdir(parents=True, exist_ok=True)
        return loop.train_branch(trainer_type, data, directory, recipe, initial_branch).state_dict()

    if initial_branch:
        expected = train_branch("whole")
        assert torch.allclose(expected["output.weight"], initial_branch.output.weight, atol=0.01)
    else:
        expected = torch.load(run[1] / phase / "checkpoint.pt")[2]
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Trainer, "save_checkpoint", save_then_interrupt)
        train_branch("interrupted")
    resumed = train_branch("interrupted")
    assert all(torch.equal(resumed[name], expected[name]) for name in expected)


def test_frozen_filters_are_exact_in_bfloat16_and_ignore_a_flat_colour(photos):
    torch.manual_seed(0)
    trainable, tiles = build_trainable_sensitive_branch(), split_tiles(torch.tensor(photos[:8]).float())
    frozen, layout = freeze_branch(trainable), compute_layout(tiles)
    for layer in (frozen.screen.coarse_filters, frozen.detail.coarse_filters):
        assert torch.equal(layer.weight.bfloat16().float(), layer.weight)
        assert not layer.weight.view(len(layer.weight), -1, 3).sum(1).any()
    assert torch.allclose(frozen(tiles, layout).logit, trainable(tiles, layout).logit, atol=0.01)


def test_encoder_gradient_matches_finite_differences():
    torch.manual_seed(0)
    encoder, tiles = TileEncoder(3, 2, [8], 4).double(), torch.rand(1, 2, 192, dtype=torch.float64) * 255
    assert torch.autograd.gradcheck(encoder.summarize_tiles, tiles.requires_grad_(), atol=1e-8)
