"""Runs detectors and baselines against each attack on each classifier."""

import multiprocessing
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from scipy import ndimage

from a4d.cores import count_available_cores
from a4d.errors import A4dError
from a4d.image.resize import SIZE, compute_pixel_digest, read_first_frame
from a4d.image.views import read_first_view
from a4d.model.metadata import read_metadata
from a4d.progress import track_progress
from a4d_eval.attacks.classifiers import Classifier, load_classifier
from a4d_eval.attacks.delivery import apply_compression, paste_into_canvases, read_attack_input
from a4d_eval.attacks.registry import ATTACKS, DEFAULT_EPS, LARGE_SIZE, PAPER_ATTACKS, Attack
from a4d_eval.attacks.sets import AttackSet, check_sanitized_success, make_attack_set, select_correctly_classified
from a4d_eval.baselines.mahalanobis import Mahalanobis
from a4d_eval.baselines.registry import BASELINES, BaselineContext
from a4d_eval.budgets import Budget
from a4d_eval.cache import Arrays
from a4d_eval.datasets.layouts import MIN_IMAGES, Dataset, Sample, list_samples
from a4d_eval.detector_under_test import DetectorUnderTest
from a4d_eval.reporting.mistakes import Mistake, list_mistakes
from a4d_export.tensors import DEVICE, retain_freed_memory

NO_CLASSIFIER = "No classifier"
EXTERNAL_ATTACK = "Attacked elsewhere"


@dataclass(frozen=True)
class Plan:
    detectors: dict[str, Path]
    dataset: Dataset
    classifiers: Sequence[str] = ("ResNet34",)
    attacks: Sequence[str] = PAPER_ATTACKS
    budget: Budget = Budget()
    eps: float = DEFAULT_EPS
    backend: str = "auto"
    baselines: bool = True
    edits: bool = True
    unrounded: Sequence[str] = ()  # attacks to score as floats too
    external_attacks: Mapping[str, Path] = field(default_factory=dict)  # a title, and a directory of attacked images
    clean_sources: Mapping[str, Sequence[Path]] = field(default_factory=dict)  # further sets for false alarms
    adaptive_targets: Sequence[str] = ()  # the detectors that the adaptive attack knows; the default is each in turn
    distinct_images: bool = False  # each classifier is attacked on other images
    input_size: int | None = None  # of the classifiers; see `load_classifier`

    def open_detectors(self) -> list[DetectorUnderTest]:
        return [DetectorUnderTest(name, path, self.backend) for name, path in self.detectors.items()]


@dataclass(frozen=True)
class Scores:
    clean: np.ndarray
    attacked: np.ndarray
    verdicts: Arrays | None = None  # a detector file's `adversarial` and `p_value` for the attacked images


@dataclass(frozen=True)
class Trial:
    """One attack on one classifier, as every method scored it."""

    classifier: str
    attack: str
    success: np.ndarray | None  # unknown for images attacked elsewhere
    scores: dict[str, Scores]
    ablations: dict[str, Scores] = field(default_factory=dict)
    examples: tuple[np.ndarray, np.ndarray] | None = None  # clean and attacked, successes first
    edge_correlations: np.ndarray | None = None
    missed: dict[str, list[Mistake]] = field(default_factory=dict)  # for each detector
    sanitized_success: np.ndarray | None = None  # only for the attacks that know the detector


def filter_usable_images(plan: Plan) -> Plan:
    """Return `plan` without unreadable images, and without test images that a detector was calibrated on."""
    files = [read_metadata(path) for path in plan.detectors.values()]
    if len({file.resize for file in files}) > 1:
        raise A4dError("the detector files differ in resize mode, and so see other pixels; evaluate them one at a time")
    dataset = replace(plan.dataset, resize=files[0].resize)
    digests = {digest for file in files for digest in file.calibration_digests}
    unseen = (
        sample
        for sample in dataset.select_readable(dataset.test, plan.budget.clean + len(digests))
        if not any(
            compute_pixel_digest(read_first_view(sample.path, file.preprocessing).resized) in digests
            for file in files
            if file.calibration_digests
        )
    )
    test = list(islice(unseen, plan.budget.clean))
    calibration = dataset.select_readable(dataset.calibration, len(dataset.calibration))
    if len(test) < MIN_IMAGES // 2 or not calibration:
        raise A4dError(f"{dataset.name}: only {len(test)} test images are readable and new to the detector; add more")
    return replace(plan, dataset=replace(dataset, test=test, calibration=calibration))


def run_trials(plan: Plan) -> list[Trial]:
    classifiers = plan.classifiers if plan.attacks else ()
    worker_count = min(len(classifiers), count_available_cores()) if DEVICE.type == "cpu" else 1
    if worker_count > 1:  # one classifier on each core is faster than PyTorch's own threads
        threads, context = count_available_cores() // worker_count, multiprocessing.get_context("spawn")
        with ProcessPoolExecutor(worker_count, context, _initialize_worker, (threads,)) as pool:
            groups = list(pool.map(partial(_run_classifier_trials, plan), classifiers))
    else:
        groups = [_run_classifier_trials(plan, name) for name in classifiers]
    trials = [trial for group in groups for trial in group]
    return trials + [_run_external_trial(plan, *item) for item in plan.external_attacks.items()]


def _initialize_worker(threads: int) -> None:
    torch.set_num_threads(threads)
    retain_freed_memory()


def _run_classifier_trials(plan: Plan, name: str) -> list[Trial]:
    classifier, detectors = load_classifier(name, plan.dataset, plan.input_size), plan.open_detectors()
    context, index = _build_baseline_context(plan, detectors, classifier), plan.classifiers.index(name)

    def is_applicable(attack: Attack) -> bool:
        if classifier.input_size != SIZE and attack.classifier_size != SIZE:  # it needs the model at another size
            return False
        # An attack that targets no classifier runs once. So does one without a resize, which costs 16 times as much.
        if attack.classifier_size is None:
            return index == 0 and (classifier.accepts_any_size or not classifier.is_timm_model)
        return index == 0 or attack.check_success is None

    attacks = [attack for attack in plan.attacks if is_applicable(ATTACKS[attack])]
    trials: list[Trial] = []
    for attack in track_progress(attacks, len(attacks), f"attacks on {classifier.name}"):
        trials += _run_attack_trials(plan, detectors, context, classifier, index, attack)
    return trials


def _run_attack_trials(
    plan: Plan, detectors: list[DetectorUnderTest], context: BaselineContext, base: Classifier, index: int, name: str
) -> Iterator[Trial]:
    attack, dataset, classifier = ATTACKS[name].fit_to_input_size(base.input_size), plan.dataset, base
    if attack.classifier_size not in (base.input_size, None) and not attack.check_success:
        classifier = load_classifier(base.name, dataset, attack.classifier_size)
    classifier = classifier.replace_resize(attack.classifier_size, attack.antialias)
    large_samples = dataset.large_test or dataset.test
    samples = large_samples if attack.image_size == LARGE_SIZE else dataset.test
    count = plan.budget.get_attacked_count(base.name, name in PAPER_ATTACKS)
    count = plan.budget.adaptive_images if attack.needs_detector else count
    start = index * count if plan.distinct_images else 0
    if not (targets := select_correctly_classified(base, dataset, samples[start:], count)):
        raise A4dError(f"{base.name} classifies no test image of {dataset.name} correctly, so none can be attacked")

    def read_inputs(selected: Sequence[Sample]) -> np.ndarray:
        return np.stack([read_attack_input(attack, sample.path, dataset.resize) for sample in selected])

    paste = partial(paste_into_canvases, attack, backgrounds=[sample.path for sample in large_samples[start:]])
    is_large = attack.canvas_size or attack.image_size == LARGE_SIZE
    clean = paste(apply_compression(attack, read_inputs(samples[: plan.budget.clean_large if is_large else None])))
    craft = partial(make_attack_set, attack, classifier, read_inputs(targets), plan.budget, plan.eps)
    target_name = NO_CLASSIFIER if attack.check_success else base.name

    def build_trial(title: str, attack_set: AttackSet) -> Trial:
        attacked = paste(attack_set.attacked)
        scores, ablations = _compute_detector_scores(detectors, clean, attacked)
        scores |= _compute_baseline_scores(plan, context, name, clean, attacked)
        order = np.argsort(~attack_set.success, kind="stable")[: len(attacked) if name == "fgsm" else 1]
        examples = attack_set.clean[order], attack_set.attacked[order]
        correlations = compute_edge_correlations(attack_set)
        missed = _list_missed_attacks(scores, targets, attacked, attack_set.success)
        trial = Trial(target_name, title, attack_set.success, scores, ablations, examples, correlations, missed)
        if not attack.needs_detector:
            return trial
        sanitized_success = check_sanitized_success(classifier, attack_set.attacked, attack_set.clean_predictions)
        return replace(trial, sanitized_success=sanitized_success)

    if attack.needs_detector:  # every detector scores each attack, which also measures transfer between them
        for detector in (d for d in detectors if d.name in (plan.adaptive_targets or plan.detectors)):
            attack_set = craft(detector=detector.build_white_box(plan.budget.bfloat16))
            yield build_trial(f"{attack.title} against {detector.name}", attack_set)
        return
    yield build_trial(attack.title, attack_set := craft())
    if name in plan.unrounded and clean.shape[1:3] == (SIZE, SIZE) and attack.jpeg_quality is None:
        unrounded = attack_set.unrounded
        scores = {d.name: Scores(d.score_unrounded(clean), d.score_unrounded(unrounded)) for d in detectors}
        changed = classifier.predict(unrounded) != attack_set.clean_predictions
        yield Trial(
            target_name, f"{attack.title}, unrounded", attack_set.success if attack.check_success else changed, scores
        )


def _run_external_trial(plan: Plan, title: str, directory: Path) -> Trial:
    """Score the files as they are: each at its own size, with all its views."""
    dataset, detectors = plan.dataset, plan.open_detectors()
    if not directory.is_dir() or not (samples := dataset.select_readable(list_samples(directory), count=10**9)):
        raise A4dError(f"{directory}: not a directory with readable images")
    scores = {}
    for detector in detectors:
        clean, attacked = (detector.score_sources(s.path for s in selected) for selected in (dataset.test, samples))
        scores[detector.name] = Scores(clean["score"], attacked["score"], attacked)
    context = _build_baseline_context(plan, detectors, None)
    scores |= _compute_baseline_scores(plan, context, "", *map(dataset.read_pixels, (dataset.test, samples)))
    missed = _list_missed_attacks(scores, samples, [sample.path for sample in samples], np.ones(len(samples), bool))
    return Trial(NO_CLASSIFIER, title, None, scores, missed=missed)


def _list_missed_attacks(
    scores: Mapping[str, Scores], samples: Sequence[Sample], images: Sequence[Path] | np.ndarray, success: np.ndarray
) -> dict[str, list[Mistake]]:
    paths = [sample.path for sample in samples]
    return {
        name: list_mistakes(paths, images, each.attacked, success & ~each.verdicts["adversarial"])
        for name, each in scores.items()
        if each.verdicts
    }


def _build_baseline_context(
    plan: Plan, detectors: list[DetectorUnderTest], classifier: Classifier | None
) -> BaselineContext:
    dataset, mahalanobis = plan.dataset, None
    if plan.baselines and classifier and Mahalanobis.is_applicable(classifier, dataset):
        mahalanobis = Mahalanobis(classifier, dataset, plan.budget)
    clip = next((detector for detector in detectors if detector.metadata.has_clip), None)
    return BaselineContext(
        dataset, plan.budget, dataset.read_pixels(dataset.calibration), clip, classifier, mahalanobis
    )


def _compute_detector_scores(
    detectors: list[DetectorUnderTest], clean: np.ndarray, attacked: np.ndarray
) -> tuple[dict[str, Scores], dict[str, Scores]]:
    """Return each detector's scores, and for a fused detector those of each head alone and of each omitted."""
    scores, ablations = {}, {}
    for detector in detectors:
        clean_outputs, attacked_outputs = detector.compute_outputs(clean), detector.compute_outputs(attacked)
        verdicts = {name: attacked_outputs[name] for name in ("adversarial", "p_value")}
        scores[detector.name] = Scores(clean_outputs["score"], attacked_outputs["score"], verdicts)
        heads = np.array(detector.metadata.heads)
        for head in heads if detector.metadata.has_clip and detector.metadata.has_residual else ():
            for label, selected in (("only", heads == head), ("without", heads != head)):
                values = (outputs["heads"][:, selected].max(1) for outputs in (clean_outputs, attacked_outputs))
                ablations[f"{detector.name}, {label} {head}"] = Scores(*values)
    return scores, ablations


def _compute_baseline_scores(
    plan: Plan, context: BaselineContext, attack: str, clean: np.ndarray, attacked: np.ndarray
) -> dict[str, Scores]:
    if not plan.baselines:
        return {}
    clean, attacked = (np.stack([read_first_frame(image) for image in images]) for images in (clean, attacked))
    scorers = {name: build_scorer(context, attack) for name, build_scorer in BASELINES.items()}
    return {name: Scores(scorer(clean), scorer(attacked)) for name, scorer in scorers.items() if scorer}


def compute_edge_correlations(attack_set: AttackSet) -> np.ndarray:
    """For each changed image, return the correlation of its Sobel edges with its perturbation's."""

    def compute_edges(image: np.ndarray) -> np.ndarray:
        grey = image.astype(np.float32).mean(2)
        return np.hypot(ndimage.sobel(grey, 0), ndimage.sobel(grey, 1)).ravel()

    pairs = zip(map(compute_edges, attack_set.clean), map(compute_edges, attack_set.perturbation))
    return np.array([np.corrcoef(image, change)[0, 1] for image, change in pairs if image.std() and change.std()])
