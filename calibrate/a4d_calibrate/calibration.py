"""Calibrates a detector file on clean images."""

import os
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np
import onnx
from PIL import Image

from a4d.detector import Detector
from a4d.errors import A4dError, ImageError
from a4d.image.decode import Source
from a4d.image.resize import compute_pixel_digest
from a4d.image.views import View, read_first_view
from a4d.model.false_alarm import check_calibration_count
from a4d.model.metadata import Metadata
from a4d.pipeline.prefetch import load_batches
from a4d.progress import track_progress
from a4d.scan import find_images
from a4d.storage import StrPath, check_not_an_input
from a4d_calibrate.assemble import Calibration, EncoderConfig, write_detector
from a4d_calibrate.fitting import FEATURE_NAMES, fit_head
from a4d_calibrate.head import Features, Head

# Thumbnails that differ by fewer 8-bit levels than this show the same scene, or nothing.
MIN_THUMBNAIL_DIFFERENCE = 1.0
# An image above one of these logits, for the spread and the local heads, is reported as a suspected attack.
SUSPECT_LOGITS = (4.0, 10.0)
SUSPECT_DEVIATIONS = 4.0  # for the paper method


@dataclass
class EncodedImages:
    """The distinct calibration images, and a note on each file that was skipped."""

    names: list[str] = field(default_factory=list)
    digests: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    features: Features = field(default_factory=dict)


@dataclass(frozen=True)
class CalibrationResult:
    """The metadata of the file that was written, and a note on each skipped or suspected image."""

    metadata: Metadata
    notes: Sequence[str] = ()


def calibrate(
    model: StrPath | None,
    clean: Iterable[Source] | StrPath,
    output: StrPath,
    false_alarm: float | None = None,
    backend: str = "auto",
) -> CalibrationResult:
    """Write a copy of a detector file whose head is fitted to your own clean images.

    Args:
        model: The detector file, or None for the bundled detector. The copy keeps its format version.
        clean: Any iterable of what `Detector.score` takes. A path may also be a directory to search.
        output: The file to write. It may be `model`.
        false_alarm: The fraction of clean images to flag. The default is the rate of `model`.
        backend: The backend that runs the encoder.

    Returns:
        The new metadata, and notes on skipped or suspected images.

    Raises:
        A4dError: There are too few distinct images for the rate, or a file cannot be read or written.
    """
    with Detector(model, backend) as detector:
        old = detector.metadata
        false_alarm = old.false_alarm if false_alarm is None else false_alarm
        images = _encode_images(detector, list_clean_images(clean, false_alarm, output), false_alarm)
    config = EncoderConfig(old.precision, old.resize, old.clip, old.prompts, old.residual_network, old.format_version)
    prior_offsets = Head.from_parameters(old.head_parameters).prior_offsets
    calibration = Calibration(images.features, detector.backend, "own", images.digests, prior_offsets)
    graph = onnx.load_model_from_string(detector.path.read_bytes())
    metadata = write_detector(graph, config, calibration, false_alarm, Path(output))
    suspects = [path for path, suspected in zip(images.names, _find_suspected_attacks(images.features)) if suspected]
    advice = "looks attacked or very noisy, and raises the threshold; remove it unless it is typical"
    return CalibrationResult(metadata, images.notes + [f"{path}: {advice}" for path in suspects])


def list_clean_images(clean: Iterable[Source] | StrPath, false_alarm: float, output: StrPath) -> Iterable[Source]:
    """Expand directories. If `clean` is a sequence, too few images are refused here, before any slow work."""

    def expand_directories(sources: Iterable[Source]) -> Iterator[Source]:
        for source in sources:
            if not isinstance(source, str | os.PathLike):
                yield source
                continue
            if not source or not Path(source).exists():  # an empty name would mean the working directory
                raise A4dError(f"{str(source)!r}: no such directory")
            paths = find_images([source]).paths
            check_not_an_input(output, paths)
            yield from paths

    sources = [clean] if isinstance(clean, str | os.PathLike) else clean
    if not isinstance(sources, Sequence):
        return expand_directories(sources)
    images = list(expand_directories(sources))
    check_calibration_count(len(images), false_alarm)
    return images


def _encode_images(detector: Detector, sources: Iterable[Source], false_alarm: float) -> EncodedImages:
    pending_names: deque[str] = deque()

    def record_names() -> Iterator[Source]:
        for index, source in enumerate(sources):
            pending_names.append(source if isinstance(source, str) else f"image {index}")
            yield source

    metadata, images = detector.metadata, EncodedImages()
    present = (metadata.has_clip, metadata.has_residual, metadata.has_crops)
    names = [name for name, is_present in zip(FEATURE_NAMES, present) if is_present]
    load = partial(read_first_view, preprocessing=metadata.preprocessing)
    views = chain.from_iterable(load_batches(record_names(), load, detector.batch_size, detector.threads))
    name_by_digest: dict[str, str] = {}
    thumbnails, outputs = [], []
    batch: list[View] = []
    for view in track_progress(views, len(sources) if isinstance(sources, Sequence) else None, "calibrating"):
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
    images.features = {name: np.concatenate(parts) for name, parts in zip(names, zip(*outputs))}
    return images


def _check_variety(thumbnails: np.ndarray) -> None:
    for baseline in (thumbnails.mean((1, 2), keepdims=True), np.median(thumbnails, axis=0)):
        if np.median(np.abs(thumbnails - baseline).mean((1, 2, 3))) < MIN_THUMBNAIL_DIFFERENCE:
            raise A4dError("the clean images are all alike, or blank; calibration needs different images")


def _find_suspected_attacks(features: Features) -> np.ndarray:
    if (logits := features.get("residuals")) is not None:  # absolute, so other attacked images cannot shift the test
        return (logits - np.resize(SUSPECT_LOGITS, logits.shape[1])).max(1) > 0
    scores = fit_head(features).compute_scores(features)[0]
    offsets = scores - np.median(scores)
    return offsets > SUSPECT_DEVIATIONS * 1.4826 * np.median(np.abs(offsets))
