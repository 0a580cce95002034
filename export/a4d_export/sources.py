"""Reads sources.toml: which public images train the residual network, calibrate it and test it."""

import tomllib
from dataclasses import dataclass
from pathlib import Path

from a4d.errors import A4dError
from a4d.scan import find_images

SOURCES_FILE = Path(__file__).with_name("sources.toml")


@dataclass(frozen=True)
class ImageSource:
    name: str
    kind: str
    paths: list[Path]
    weight: float


def list_sources(data_directory: Path, role: str) -> list[ImageSource]:
    """Return the sources with `role`. Raise A4dError if one is missing from `data_directory`."""
    sources = []
    for entry in tomllib.loads(SOURCES_FILE.read_text("utf-8"))["source"]:
        if entry["role"] == role:
            if not (directory := data_directory / entry["directory"]).is_dir():
                raise A4dError(f"{directory}: no such directory; {SOURCES_FILE} lists the {role} sources")
            paths = [Path(path) for path in find_images([directory]).paths[slice(*entry.get("range", [None]))]]
            sources.append(ImageSource(entry["directory"], entry["kind"], paths, entry.get("weight", 1.0)))
    return sources
