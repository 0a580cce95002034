"""Calibrates a detector file on clean images."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import compress
from pathlib import Path
from typing import get_args

import onnx

from a4d.detector import Detector
from a4d.errors import A4dError
from a4d.image.decode import Source
from a4d.model.metadata import FORMAT_VERSION, Metadata
from a4d.storage import StrPath
from a4d_calibrate.assemble import Calibration, EncoderConfig, write_detector, write_reranked_detector
from a4d_calibrate.clean_images import encode_images, list_clean_images
from a4d_calibrate.fitting import FEATURE_NAMES, select_rows
from a4d_calibrate.suspects import SuspectPolicy, check_suspect_count, find_suspects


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
    *,
    suspects: SuspectPolicy = "refuse",
) -> CalibrationResult:
    """Write a copy of a detector file whose threshold is fitted to your own clean images.

    Args:
        model: The detector file, or None for the bundled detector. The copy keeps its format version.
        clean: Any iterable of what `Detector.score` takes. A path may also be a directory, a shard or a URL.
        output: The file to write. It may be `model`.
        false_alarm: The fraction of clean images to flag. The default is the rate of `model`.
        backend: The backend that runs the encoder.
        suspects: What to do with images that look attacked: `drop` them, `keep` them, or `refuse` to write the file if
            they would set its threshold.

    Returns:
        The new metadata, and notes on skipped or suspected images.

    Raises:
        A4dError: There are too few distinct images for the rate, `suspects` refuses them, or a file cannot be
            read or written.
    """
    if suspects not in get_args(SuspectPolicy):
        raise A4dError(f"{suspects=} is not one of {', '.join(get_args(SuspectPolicy))}")
    with Detector(model, backend) as detector:
        old = detector.metadata
        false_alarm = old.false_alarm if false_alarm is None else false_alarm
        names = list(compress(FEATURE_NAMES, (old.has_clip, "consistency" in old.heads, old.has_residual)))
        images = encode_images(detector, list_clean_images(clean, false_alarm, output), ["score", *names], false_alarm)
    is_suspect = find_suspects(images.outputs)
    suspect_names = list(compress(images.names, is_suspect))
    if suspects == "refuse":
        check_suspect_count(suspect_names, len(images.names), false_alarm)
    is_kept = ~is_suspect | (suspects != "drop")
    outputs, digests = select_rows(images.outputs, is_kept), list(compress(images.digests, is_kept))

    graph = onnx.load_model_from_string(detector.path.read_bytes())
    if old.format_version == FORMAT_VERSION:
        config = EncoderConfig(old.precision, old.resize, old.clip, old.prompts, old.residual_network)
        calibration = Calibration({name: outputs[name] for name in names}, detector.backend, "own", digests)
        metadata = write_detector(graph, config, calibration, false_alarm, Path(output))
    else:
        calibration = Calibration(outputs, detector.backend, "own", digests)
        metadata = write_reranked_detector(graph, old, calibration, false_alarm, Path(output))
    note = "skipped: it looks attacked" if suspects == "drop" else "looks attacked, and raises the threshold"
    return CalibrationResult(metadata, images.notes + [f"{name}: {note}" for name in suspect_names])
