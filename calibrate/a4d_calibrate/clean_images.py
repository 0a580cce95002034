"""Lists a user's clean images, and runs a detector's graph on the distinct ones."""

import os
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain

import numpy as np
from PIL import Image

from a4d.datasets.images import read_images
from a4d.datasets.inputs import InputFile, count_images, list_files
from a4d.detector import Detector
from a4d.errors import A4dError, ImageError
from a4d.image.decode import Source
from a4d.image.resize import compute_pixel_digest
from a4d.image.views import View, read_first_view
from a4d.model.false_alarm import check_calibration_count
from a4d.pipeline.prefetch import load_batches
from a4d.progress import track_progress
from a4d.scan import is_url
from a4d.storage import StrPath, check_not_an_input
from a4d_calibrate.head import Features

# Thumbnails that differ by fewer 8-bit levels than this show the same scene, or nothing.
MIN_THUMBNAIL_DIFFERENCE = 1.0


@dataclass(frozen=True)
class CleanImages:
    """The inputs of a calibration, with each path expanded to its files. `count` is None if it is not yet known."""

    inputs: Iterable[list[InputFile] | Source]
    count: int | None


@dataclass
class EncodedImages:
    """The distinct calibration images, and a note on each that was skipped."""

    names: list[str] = field(default_factory=list)
    digests: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    outputs: Features = field(default_factory=dict)


def list_clean_images(clean: Iterable[Source] | StrPath, false_alarm: float, output: StrPath) -> CleanImages:
    """Expand directories. If the images can be counted, too few are refused here, before any slow work."""

    def expand_path(source: Source) -> list[InputFile] | Source:
        if not isinstance(source, str | os.PathLike):
            return source
        if not is_url(path := os.fspath(source)) and not os.access(path, os.F_OK):
            raise A4dError(f"{path!r}: no such directory")
        files = list_files([path])
        check_not_an_input(output, [file.path for file in files])
        return files

    sources = [clean] if isinstance(clean, str | os.PathLike) else clean
    if not isinstance(sources, Sequence):
        return CleanImages(map(expand_path, sources), None)
    inputs = list(map(expand_path, sources))
    counts = [count_images(entry) if isinstance(entry, list) else 1 for entry in inputs]
    if None in counts:
        return CleanImages(inputs, None)
    check_calibration_count(count := sum(filter(None, counts)), false_alarm)
    return CleanImages(inputs, count)


def encode_images(detector: Detector, clean: CleanImages, names: list[str], false_alarm: float) -> EncodedImages:
    """Return the graph outputs `names` for the first view of each distinct image."""
    images, pending_names = EncodedImages(), deque[str]()

    def generate_sources() -> Iterator[Source]:
        for index, entry in enumerate(clean.inputs):
            if not isinstance(entry, list):
                pending_names.append(f"image {index}")
                yield entry
                continue
            for image in read_images(entry):
                if image.error:
                    images.notes.append(f"{image.name}: skipped: {image.error}")
                else:
                    pending_names.append(image.name)
                    yield image.source

    load = partial(read_first_view, preprocessing=detector.metadata.preprocessing)
    views = chain.from_iterable(load_batches(generate_sources(), load, detector.batch_size, detector.threads))
    name_by_digest: dict[str, str] = {}
    thumbnails, outputs = [], []
    batch: list[View] = []
    for view in track_progress(views, clean.count, "calibrating"):
        name = pending_names.popleft()
        if isinstance(view, ImageError):
            images.notes.append(f"{name}: skipped: {view}")
        elif (digest := compute_pixel_digest(view.resized)) in name_by_digest:
            images.notes.append(f"{name}: skipped: a duplicate of {name_by_digest[digest]}")
        else:
            name_by_digest[digest] = name
            thumbnails.append(np.asarray(Image.fromarray(view.resized).reduce(16)))
            batch.append(view)
        if len(batch) == detector.batch_size:
            outputs.append(detector.infer_views(batch, names))
            batch.clear()
    if batch:
        outputs.append(detector.infer_views(batch, names))
    images.digests, images.names = list(name_by_digest), list(name_by_digest.values())
    try:
        check_calibration_count(len(images.names), false_alarm)
    except A4dError as error:
        raise A4dError(f"{error} (skipped as duplicates or unreadable: {len(images.notes)})") from None
    _check_variety(np.stack(thumbnails).astype(np.float32))
    images.outputs = {name: np.concatenate(parts) for name, parts in zip(names, zip(*outputs))}
    return images


def _check_variety(thumbnails: np.ndarray) -> None:
    for baseline in (thumbnails.mean((1, 2), keepdims=True), np.median(thumbnails, axis=0)):
        if np.median(np.abs(thumbnails - baseline).mean((1, 2, 3))) < MIN_THUMBNAIL_DIFFERENCE:
            raise A4dError("the clean images are all alike, or blank; calibration needs different images")
