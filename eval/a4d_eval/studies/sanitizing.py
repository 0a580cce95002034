"""What the sanitizer costs in accuracy, and which attacks it undoes, beside plain JPEG."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import open_clip
import torch
from timm.data import ImageNetInfo
from torch.nn.functional import normalize

from a4d.image.resize import read_first_frame
from a4d.image.sanitize import DEFAULT_STRENGTH, sanitize
from a4d_eval.attacks.encoders import CLIP_B32, build_zero_shot_classifier
from a4d_eval.attacks.registry import ATTACKS
from a4d_eval.attacks.scaling import MIN_REVEALED_GAIN
from a4d_eval.cache import Arrays, compute_cached_in_chunks
from a4d_eval.reporting.metrics import compute_flagged_percent
from a4d_eval.studies.attack_sets import list_test_photos, load_study_classifier
from a4d_eval.studies.config import StudyConfig
from a4d_eval.studies.scaling_sets import FILTERS, generate_scaling_attacks
from a4d_export.clip import load_clip
from a4d_export.training.edits import compress_jpeg

Defence = Callable[[np.ndarray, int], np.ndarray]  # from pixels and a seed
STRENGTHS = (2.0, 0.5)  # beside the default
FAINT_ATTACKS = ("cw", "pgd-eps1", "pgd-eps2")
SCALING_ATTACK_COUNT = 28  # for each filter: every factor, with both kinds of payload


def _sanitize_with_seed(strength: float, pixels: np.ndarray, seed: int) -> np.ndarray:
    return sanitize(pixels, strength, seed=seed)


DEFENCES: dict[str, Defence] = {
    "None": lambda pixels, seed: pixels,
    "Strength 1": partial(_sanitize_with_seed, DEFAULT_STRENGTH),
    "JPEG 75": lambda pixels, seed: compress_jpeg(pixels, 75),
    **{f"Strength {strength:g}": partial(_sanitize_with_seed, strength) for strength in STRENGTHS},
}


@dataclass(frozen=True)
class AccuracyRow:
    """Top-1 accuracy in percent, on `count` clean photos that are resized to 224 pixels before the defence."""

    defence: str
    count: int
    resnet34: float | None
    clip_zero_shot: float | None


@dataclass(frozen=True)
class UndoneRow:
    """Of `count` working attacks, the percent that the defence undoes, and that is either flagged or undone."""

    attack: str
    defence: str
    count: int
    undone: float | None
    flagged_or_undone: float | None


@dataclass(frozen=True)
class ScalingRow:
    """The percent of the payload's contrast that the targeted resizer recovers after the defence."""

    filter: str
    defence: str
    count: int
    median_gain: float
    highest_gain: float
    revealed_count: int


def _apply_defence(defence: Defence, images: np.ndarray) -> np.ndarray:
    return np.stack([defence(image, seed) for seed, image in enumerate(images)])


def _embed_class_names() -> np.ndarray:
    prompts = [f"a photo of a {name.split(',')[0]}." for name in ImageNetInfo().label_descriptions()]
    return compute_cached_in_chunks(_embed_short_prompts, open_clip.tokenize(prompts).numpy(), CLIP_B32)["embeddings"]


def _embed_short_prompts(tokens: np.ndarray) -> Arrays:
    """The text encoder is causal, so dropping the padding after the longest prompt changes only the time."""
    model, length = load_clip(CLIP_B32), int(tokens.argmax(1).max()) + 1
    states = model.token_embedding(torch.tensor(tokens[:, :length])) + model.positional_embedding[:length]
    states = model.ln_final(model.transformer(states, attn_mask=model.attn_mask[:length, :length]))
    return {"embeddings": normalize(states[range(len(tokens)), tokens.argmax(1)] @ model.text_projection).numpy()}


def measure_accuracy(config: StudyConfig) -> Iterator[AccuracyRow]:
    photos = np.stack([read_first_frame(path) for path in list_test_photos(config.data_directory)])
    labels = config.attack_sets.read_labels(len(photos))
    classifiers = load_study_classifier(), build_zero_shot_classifier(CLIP_B32, _embed_class_names())
    for name, defence in DEFENCES.items():
        defended = _apply_defence(defence, photos)
        yield AccuracyRow(
            name, len(photos), *(compute_flagged_percent(c.predict(defended) == labels) for c in classifiers)
        )


def measure_undone_attacks(config: StudyConfig) -> Iterator[UndoneRow]:
    """An attack counts if it changed a correct prediction. It is undone if the prediction is correct again."""
    classifier, detector = load_study_classifier(), config.open_detector()
    for name in filter(config.attack_sets.is_available, FAINT_ATTACKS):
        stored = config.attack_sets.load_set(name)
        labels = config.attack_sets.read_labels(len(stored.clean))
        counted = config.attack_sets.find_induced_errors(stored)
        attacked, labels = stored.attacked[counted], labels[counted]
        flags = detector.score_sources(attacked)["adversarial"]
        for defence_name, defence in DEFENCES.items():
            undone = classifier.predict(_apply_defence(defence, attacked)) == labels
            percents = map(compute_flagged_percent, (undone, undone | flags))
            yield UndoneRow(ATTACKS[name].title, defence_name, len(attacked), *percents)


def measure_scaling_defence(config: StudyConfig) -> Iterator[ScalingRow]:
    for filter_name in FILTERS:
        attacks = list(generate_scaling_attacks(config.data_directory, filter_name, SCALING_ATTACK_COUNT))
        for name, defence in DEFENCES.items():
            gains = np.array([a.compute_payload_gain(defence(a.attacked, seed)) for seed, a in enumerate(attacks)])
            median, highest = (round(100 * float(gain), 1) for gain in (np.median(gains), gains.max()))
            yield ScalingRow(filter_name, name, len(gains), median, highest, int((gains >= MIN_REVEALED_GAIN).sum()))
