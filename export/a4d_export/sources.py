"""Reads sources.toml: which public images train the residual network, calibrate it and test it."""

import tomllib
from dataclasses import dataclass
from pathlib import Path

from a4d.errors import A4dError

SOURCES_FILE = Path(__file__).with_name("sources.toml")
TRAINING_ROLES = ("training", "tuning", "refinement")  # in the order in which they join the training
ROLES = (*TRAINING_ROLES, "calibration", "test")


@dataclass(frozen=True)
class SourceEntry:
    """One entry of sources.toml, whose header documents the fields."""

    directory: str
    role: str
    kind: str
    credit: str
    repository: str
    commit: str
    pattern: str
    count: int
    weight: float = 1.0
    start: int = 0
    step: int = 1
    min_side: int = 1
    max_megapixels: float = 25.0
    exclude: str = ""


@dataclass(frozen=True)
class ImageSource:
    name: str
    kind: str
    paths: list[Path]
    weight: float


def read_entries(sources_file: Path = SOURCES_FILE) -> list[SourceEntry]:
    return [SourceEntry(**table) for table in tomllib.loads(sources_file.read_text("utf-8"))["source"]]


def list_files(data_directory: Path, entry: SourceEntry) -> list[Path]:
    """Return the fetched files of `entry` in sorted order, without hidden files such as .DS_Store."""
    return sorted((data_directory / entry.directory).glob("[!.]*"))


def list_sources(data_directory: Path, role: str, sources_file: Path = SOURCES_FILE) -> list[ImageSource]:
    """Return the sources with `role`. Raise A4dError if one is missing from `data_directory` or incomplete."""
    sources = []
    for entry in read_entries(sources_file):
        if entry.role == role:
            paths = list_files(data_directory, entry)
            if len(paths) != entry.count:
                raise A4dError(
                    f"{data_directory / entry.directory}: expected {entry.count} files, found {len(paths)}; "
                    f"run `make data DATA={data_directory}`"
                )
            sources.append(ImageSource(entry.directory, entry.kind, paths, entry.weight))
    return sources
