"""The threat model's tables: attacks that ignore the detector, also after handling, and false alarms."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from a4d.image.decode import Source, read_native_frame
from a4d.image.resize import SIZE, read_first_frame
from a4d_eval.attacks.delivery import read_at_size
from a4d_eval.attacks.handling import HANDLINGS, paste_at_random_position
from a4d_eval.attacks.registry import ATTACKS
from a4d_eval.detector_under_test import DetectorUnderTest
from a4d_eval.reporting.false_alarms import list_synthetic_sets
from a4d_eval.reporting.metrics import compute_flagged_percent, compute_strict_flagged_percent
from a4d_eval.studies.attack_sets import IMAGE_COUNT, RECIPES, list_test_photos, read_large_crop
from a4d_eval.studies.config import StudyConfig
from a4d_eval.studies.scaling_sets import FILTERS, generate_scaling_attacks
from a4d_export.sources import list_sources
from a4d_export.training.edits import RESIZERS, add_white_noise, compress_jpeg


@dataclass(frozen=True)
class DetectionRow:
    """The percent of `count` images that is flagged at the file's own rate, and at 0.1%."""

    images: str
    count: int
    flagged: float | None
    strict_flagged: float | None
    success_count: int | None = None  # None where the victim was not run
    successful_flagged: float | None = None


def _measure_row(
    detector: DetectorUnderTest, title: str, images: Iterable[Source], success: Iterable[bool] | None = None
) -> DetectionRow:
    verdicts = detector.score_sources(images)
    flags, strict = verdicts["adversarial"], compute_strict_flagged_percent(verdicts["p_value"], detector.metadata)
    if success is None:
        return DetectionRow(title, len(flags), compute_flagged_percent(flags), strict)
    successful = flags[np.fromiter(success, bool)]
    return DetectionRow(
        title, len(flags), compute_flagged_percent(flags), strict, len(successful), compute_flagged_percent(successful)
    )


def _measure_handled_rows(detector: DetectorUnderTest, title: str, images: list[np.ndarray]) -> Iterator[DetectionRow]:
    for name, handle in HANDLINGS.items():
        rng = np.random.default_rng(0)
        yield _measure_row(detector, f"{title}, {name}", (handle(image, rng) for image in images))


def measure_attack_detection(config: StudyConfig) -> Iterator[DetectionRow]:
    detector = config.open_detector()
    for name in filter(config.attack_sets.is_available, RECIPES):
        yield _measure_stored_set(config, detector, name)
    yield from _measure_delivered_pgd(config, detector)
    for filter_name in FILTERS:
        yield _measure_scaling_attacks(config, detector, filter_name)
    caption_attacks = list(config.attack_sets.load_set("clip-b32").attacked)
    yield from _measure_handled_rows(detector, "Caption attack on CLIP B/32", caption_attacks)
    published = config.list_optional_files("attacked")
    for directory, paths in groupby(published, lambda path: path.parent.name):
        yield _measure_row(detector, f"Published: {directory}", paths)
    if published:
        yield from _measure_handled_rows(detector, "Published", [read_native_frame(path) for path in published])
    for path in config.list_optional_files("hard/attacked"):
        yield _measure_row(detector, f"Hard: {path.stem}", [path])


def _measure_stored_set(config: StudyConfig, detector: DetectorUnderTest, name: str) -> DetectionRow:
    """An image that the attack returned unchanged, as CW does when it fails, is clean and is not counted."""
    success: list[bool] = []

    def generate_changed_images() -> Iterator[np.ndarray]:
        for chunk in config.attack_sets.iterate_chunks(name):
            changed = (chunk.attacked != chunk.clean).any((1, 2, 3))
            success.extend(chunk.success[changed])
            yield from chunk.attacked[changed]

    return _measure_row(detector, ATTACKS[name].title, generate_changed_images(), success)


def _measure_delivered_pgd(config: StudyConfig, detector: DetectorUnderTest) -> Iterator[DetectionRow]:
    attacked, rng = config.attack_sets.load_set("pgd").attacked, np.random.default_rng(0)
    yield _measure_row(detector, ATTACKS["pgd-jpeg"].title, (compress_jpeg(image, 85) for image in attacked))
    photos = list_test_photos(config.data_directory)[IMAGE_COUNT:]
    backgrounds = {
        "pgd-pasted": (read_at_size(path, (640, 480)) for path in photos),
        "pgd-pasted-1080p": (read_large_crop(config.data_directory, i, (1920, 1080)) for i in range(len(attacked))),
    }
    for name, canvases in backgrounds.items():
        pasted = (paste_at_random_position(image, canvas, rng) for image, canvas in zip(attacked, canvases))
        yield _measure_row(detector, ATTACKS[name].title, pasted)


def _measure_scaling_attacks(config: StudyConfig, detector: DetectorUnderTest, filter_name: str) -> DetectionRow:
    success: list[bool] = []

    def generate_images() -> Iterator[np.ndarray]:
        for attack in generate_scaling_attacks(config.data_directory, filter_name, IMAGE_COUNT):
            success.append(attack.reveals_payload(attack.attacked))
            yield attack.attacked

    return _measure_row(detector, f"Scaling attack, {filter_name}", generate_images(), success)


def measure_false_alarms(config: StudyConfig) -> Iterator[DetectionRow]:
    detector = config.open_detector()
    sources = list_sources(config.data_directory, "test")
    for kind in dict.fromkeys(source.kind for source in sources):
        pooled = [source for source in sources if source.kind == kind]
        title = f"{kind}: {', '.join(source.name for source in pooled)}"
        yield _measure_row(detector, title, (path for source in pooled for path in source.paths))
    hard = config.list_optional_files("hard/clean")
    for kind, paths in groupby(hard, lambda path: path.stem.rpartition("-")[0]):
        yield _measure_row(detector, f"Hard: {kind}", paths)
    photos = [read_native_frame(path) for path in list_test_photos(config.data_directory)[: config.budget.edited]]
    aliased = (RESIZERS["Pillow nearest"](photo, (SIZE, SIZE)) for photo in photos)
    yield _measure_row(detector, "Resized to 224, Pillow nearest", aliased)
    resized = [read_first_frame(photo) for photo in photos]
    yield _measure_row(detector, "Resized to 224, Pillow bicubic", resized)
    yield _measure_row(detector, "White noise, σ = 1, at 224 pixels", (add_white_noise(x, 1.0) for x in resized))
    yield from _measure_handled_rows(detector, "At 224 pixels", resized)
    for title, generate_images in list_synthetic_sets(photos, drawing_count=max(len(photos) // 3, 1)).items():
        yield _measure_row(detector, title, generate_images())
