"""Directory layouts, each split into calibration, tuning and test images that never overlap."""

import random
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from a4d.errors import A4dError, ImageError
from a4d.image.resize import SIZE, read_first_frame
from a4d.scan import find_images
from a4d.storage import read_text_lines
from a4d.tables import parse_table

MIN_IMAGES = 10
CALIBRATION_IMAGES, TUNING_IMAGES = 200, 800
SURFACE_TABLE = "streetSurfaceVis_v1_0.csv"


@dataclass(frozen=True)
class Sample:
    path: Path
    label: int | None = None


@dataclass(frozen=True)
class Dataset:
    name: str
    calibration: Sequence[Sample]
    tuning: Sequence[Sample]
    test: Sequence[Sample]
    classes: Sequence[str] = ()
    train: Sequence[Sample] = ()  # for linear probes and class means
    resize: str = "squash"
    large_test: Sequence[Sample] = ()  # replaces `test` for attacks at 1024×768, and as canvases

    def read_pixels(self, samples: Sequence[Sample], size: int = SIZE) -> np.ndarray:
        return np.stack([read_first_frame(sample.path, self.resize, size) for sample in samples])

    def select_readable(self, samples: Sequence[Sample], count: int) -> list[Sample]:
        """The first `count` samples that decode. The others are named on standard error."""
        readable: list[Sample] = []
        for sample in samples:
            if len(readable) == count:
                break
            try:
                read_first_frame(sample.path, "squash", 1)
                readable.append(sample)
            except ImageError as error:
                print(f"skipped {str(sample.path)!r}: {error}", file=sys.stderr)
        return readable

    def select_train_samples(self, per_class: int) -> list[Sample]:
        groups = ([s for s in self.train if s.label == label] for label in range(len(self.classes)))
        return [sample for group in groups for sample in self.select_readable(group, per_class)]


def load_dataset(directory: Path) -> Dataset:
    if not directory.is_dir():
        raise A4dError(f"{directory}: not a directory")
    return next(load(directory) for matches, load in LAYOUTS if matches(directory))


def list_samples(directory: Path, label: int | None = None) -> list[Sample]:
    return [Sample(Path(path), label) for path in find_images([directory]).paths]


def _load_tiny_imagenet(directory: Path) -> Dataset:
    classes = sorted(read_text_lines(directory / "wnids.txt"))
    annotations = directory / "val" / "val_annotations.txt"
    samples = []
    for fields in sorted(line.split() for line in read_text_lines(annotations)):
        if len(fields) < 2 or fields[1] not in classes:
            raise A4dError(f"{annotations}: {' '.join(fields)!r} is not a file name and a class of wnids.txt")
        samples.append(Sample(directory / "val" / "images" / fields[0], classes.index(fields[1])))
    train = [
        s for label, name in enumerate(classes) for s in list_samples(directory / "train" / name / "images", label)
    ]
    return _split_samples("Tiny-ImageNet", samples, classes, train, tuning_share=0.4)


def _load_street_surface_vis(directory: Path) -> Dataset:
    table = directory / SURFACE_TABLE
    sizes = [directory / name for name in ("s_256", "s_1024", "s_2048", "s_original") if (directory / name).is_dir()]
    if not sizes:
        raise A4dError(f"{directory}: it needs one of the image directories s_256, s_1024, s_2048 or s_original")
    rows = _read_table_rows(table, ("mapillary_image_id", "surface_type", "train"))
    classes = sorted({row["surface_type"] for row in rows})
    train: list[Sample] = []
    test: list[Sample] = []
    for row in rows:
        sample = Sample(sizes[0] / f"{row['mapillary_image_id']}.jpg", classes.index(row["surface_type"]))
        (train if row["train"] in ("true", "1") else test).append(sample)
    train = _shuffle_samples(train)
    count = min(CALIBRATION_IMAGES, len(train) // 4)
    calibration, tuning, rest = train[:count], train[count : 2 * count], train[2 * count :]
    return Dataset("StreetSurfaceVis", calibration, tuning, _shuffle_samples(test), classes, rest)


def _read_table_rows(table: Path, required_columns: Sequence[str]) -> list[dict[str, str]]:
    rows = parse_table(read_text_lines(table), required_columns[0])
    if not rows or not all(row.get(column) for row in rows for column in required_columns):
        raise A4dError(
            f"{table}: it needs a line naming {', '.join(required_columns)}, and those values in each row below"
        )
    return rows


def _list_class_names(directory: Path) -> list[str]:
    return sorted(c.name for c in directory.iterdir() if c.is_dir() and c.name[0] != "." and list_samples(c))


def _has_class_directories(directory: Path) -> bool:
    has_top_level_images = any(sample.path.parent == directory for sample in list_samples(directory))
    return not has_top_level_images and len(_list_class_names(directory)) > 1


def _load_class_directories(directory: Path) -> Dataset:
    classes = _list_class_names(directory)
    train, rest = [], []
    for label, name in enumerate(classes):
        samples = _shuffle_samples(list_samples(directory / name, label))
        count = max(1, len(samples) // 3)
        train += samples[:count]
        rest += samples[count:]
    return _split_samples(directory.resolve().name, _shuffle_samples(rest), classes, train)


def _load_flat_directory(directory: Path) -> Dataset:
    return _split_samples(directory.resolve().name, _shuffle_samples(list_samples(directory)))


def _shuffle_samples(samples: list[Sample]) -> list[Sample]:
    """Names often follow class or date; a seeded shuffle gives each split the same mix."""
    return random.Random(0).sample(samples, len(samples))


def _split_samples(
    name: str,
    samples: list[Sample],
    classes: Sequence[str] = (),
    train: Sequence[Sample] = (),
    tuning_share: float = 0.1,
) -> Dataset:
    if len(samples) < MIN_IMAGES:
        raise A4dError(f"{name}: found {len(samples)} images to evaluate on; it needs at least {MIN_IMAGES}")
    tuning_start = min(CALIBRATION_IMAGES, len(samples) // 5)
    test_start = tuning_start + (min(TUNING_IMAGES, int(len(samples) * tuning_share)) if classes else 0)
    calibration, tuning, test = samples[:tuning_start], samples[tuning_start:test_start], samples[test_start:]
    return Dataset(name, calibration, tuning, test, classes, train)


LAYOUTS: list[tuple[Callable[[Path], bool], Callable[[Path], Dataset]]] = [
    (lambda directory: (directory / "wnids.txt").exists(), _load_tiny_imagenet),
    (lambda directory: (directory / SURFACE_TABLE).exists(), _load_street_surface_vis),
    (_has_class_directories, _load_class_directories),
    (lambda directory: True, _load_flat_directory),
]
