"""The threat model's tables for attackers who have the detector file."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from a4d.image.decode import read_native_frame
from a4d_eval.attacks.evasion import LEVEL, evade_by_transfer, evade_with_gradients, evade_with_queries
from a4d_eval.attacks.registry import ATTACKS
from a4d_eval.attacks.sets import check_sanitized_success, make_attack_set
from a4d_eval.attacks.white_box import WhiteBoxDetector
from a4d_eval.cache import compute_cached_in_chunks, compute_code_digest
from a4d_eval.detector_under_test import DetectorUnderTest
from a4d_eval.reporting.metrics import compute_flagged_percent
from a4d_eval.studies.attack_sets import AttackedImages, load_study_classifier
from a4d_eval.studies.config import StudyConfig
from a4d_export.tensors import to_pixel_values, to_tensor
from a4d_export.training.edits import round_to_pixels

PUBLISHED_EPS_16 = ("agent-clip", "diff-protect")
Images = Sequence[np.ndarray] | np.ndarray


@dataclass(frozen=True)
class EvasionRow:
    """The percent of `count` finished attacks that is still flagged after each way to change them by `levels`."""

    images: str
    count: int
    levels: int
    unchanged: float | None
    transferred: float | None
    gradient_free: float | None
    white_box: float | None
    lowest: float | None  # flagged after every one of them


@dataclass(frozen=True)
class BypassRow:
    """The percent of `count` images on which the attack works and passes, without and with `sanitize` after it."""

    attacker: str
    count: int
    flagged: float | None
    bypassed: float | None
    sanitized_bypassed: float | None


@dataclass(frozen=True)
class FusedRow:
    """Of `count` attacks that were made to evade `fast`, the percent that `fused` flags."""

    images: str
    attempt_count: int
    count: int
    flagged: float | None


class Evader:
    """Runs each evasion method on images of mixed sizes, with a cache. Verdicts come from the runtime."""

    def __init__(self, config: StudyConfig) -> None:
        self.detector, self.step_count = config.open_detector(), config.budget.adaptive_steps
        self.white_box: WhiteBoxDetector = self.detector.build_white_box(low_precision=False)

    def compute_flags(self, images: Images) -> np.ndarray:
        return self.detector.score_sources(images)["adversarial"].astype(bool)

    def evade_by_transfer(self, images: Images, levels: int) -> list[np.ndarray]:
        return self._apply(partial(evade_by_transfer, radius=levels * LEVEL), images, levels)

    def evade_with_queries(self, images: Images, levels: int) -> list[np.ndarray]:
        evade = partial(evade_with_queries, self.white_box, radius=levels * LEVEL, query_count=self.step_count)
        return self._apply(evade, images, levels, self.white_box.fingerprint, self.step_count)

    def evade_with_gradients(self, images: Images, all_levels: Sequence[int]) -> Iterator[list[np.ndarray]]:
        """Yield the result for each bound. An image that passed within a lower bound is not attacked again."""
        evaded = list(images)
        for levels in all_levels:
            indices = np.flatnonzero(self.compute_flags(evaded))
            evade = partial(evade_with_gradients, self.white_box, radius=levels * LEVEL, step_count=self.step_count)
            key = levels, self.white_box.fingerprint, self.step_count
            for index, image in zip(indices, self._apply(evade, [images[int(index)] for index in indices], *key)):
                evaded[index] = image
            yield list(evaded)

    def _apply(self, evade: Callable[[Tensor], Tensor], images: Images, *key: object) -> list[np.ndarray]:
        def evade_chunk(chunk: np.ndarray) -> dict[str, np.ndarray]:
            torch.manual_seed(0)
            return {"evaded": round_to_pixels(to_pixel_values(evade(to_tensor(chunk))))}

        groups = (np.stack(list(group)) for _, group in groupby(images, np.shape))
        results = (compute_cached_in_chunks(evade_chunk, group, compute_code_digest(evade), key) for group in groups)
        return [image for result in results for image in result["evaded"]]


def _read_published_attacks(config: StudyConfig, sources: Sequence[str]) -> list[np.ndarray]:
    return [read_native_frame(path) for source in sources for path in config.list_optional_files(f"attacked/{source}")]


def _select_working_attacks(config: StudyConfig, name: str) -> AttackedImages:
    """Return the first `adaptive_images` successful attacks; on the classifier, only those on a correct prediction."""
    stored = config.attack_sets.load_set(name)
    works = stored.success if ATTACKS[name].check_success else config.attack_sets.find_induced_errors(stored)
    indices = np.flatnonzero(works)[: config.budget.adaptive_images]
    return AttackedImages(stored.clean[indices], stored.attacked[indices], stored.success[indices])


def measure_evasion(config: StudyConfig) -> Iterator[EvasionRow]:
    evader = Evader(config)
    sets: tuple[tuple[str, Images, Sequence[int]], ...] = (
        ("Published, ε = 16", _read_published_attacks(config, PUBLISHED_EPS_16), (1, 2, 4)),
        ("PGD, ε = 8", _select_working_attacks(config, "pgd").attacked, (1, 2)),
        (ATTACKS["clip-b32"].title, _select_working_attacks(config, "clip-b32").attacked, (1, 2, 4)),
    )
    for title, images, all_levels in (each for each in sets if len(each[1])):
        for levels, white_box in zip(all_levels, evader.evade_with_gradients(images, all_levels)):
            variants = (
                images,
                evader.evade_by_transfer(images, levels),
                evader.evade_with_queries(images, levels),
                white_box,
            )
            flags = np.array([evader.compute_flags(variant) for variant in variants])
            yield EvasionRow(
                title, len(images), levels, *map(compute_flagged_percent, [*flags, np.asarray(flags.all(0))])
            )


def measure_bypass(config: StudyConfig) -> Iterator[BypassRow]:
    evader, classifier, finished = Evader(config), load_study_classifier(), _select_working_attacks(config, "pgd")
    clean, labels = finished.clean, classifier.predict(finished.clean)

    def measure_row(title: str, attacked: np.ndarray) -> BypassRow:
        flags, works = evader.compute_flags(attacked), classifier.predict(attacked) != labels
        survives = check_sanitized_success(classifier, attacked, labels)
        return BypassRow(title, len(flags), *map(compute_flagged_percent, (flags, works & ~flags, survives & ~flags)))

    yield measure_row("Ignores the detector", finished.attacked)
    *_, evaded = evader.evade_with_gradients(finished.attacked, (1, config.budget.evasion_levels))
    yield measure_row(ATTACKS["evasion"].title, np.stack(evaded))
    for attack in (ATTACKS["adaptive"], ATTACKS["adaptive-sanitizer"]):
        attack_set = make_attack_set(attack, classifier, clean, config.budget, detector=evader.white_box)
        yield measure_row(attack.title, attack_set.attacked)


def measure_fused(config: StudyConfig) -> Iterator[FusedRow]:
    """Evade `fast` within the lowest bound that suffices, up to 8 levels, and score what passes with `fused`."""
    evader, fused = Evader(config), DetectorUnderTest("fused", config.get_model_path("fused"))
    sets: dict[str, Images] = {"Published: agent-clip": _read_published_attacks(config, ["agent-clip"])}
    names = filter(config.attack_sets.is_available, ("clip-b32", "clip-b16"))
    sets |= {ATTACKS[name].title: _select_working_attacks(config, name).attacked for name in names}
    for title, images in (each for each in sets.items() if len(each[1])):
        *_, evaded = evader.evade_with_gradients(images, (1, 2, 4, 8))
        passing = [image for image, flagged in zip(evaded, evader.compute_flags(evaded)) if not flagged]
        flags = fused.score_sources(passing)["adversarial"]
        yield FusedRow(title, len(images), len(passing), compute_flagged_percent(flags))
