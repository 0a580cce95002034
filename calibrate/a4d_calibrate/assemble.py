"""Joins an encoder and a freshly fitted head into a detector file."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from onnx import ModelProto, helper

from a4d.backends.onnx_runtime import open_session
from a4d.cores import count_available_cores
from a4d.errors import A4dError
from a4d.model.checksum import CHECKSUM_DIGITS, CHECKSUM_KEY
from a4d.model.false_alarm import check_calibration_count, compute_threshold, compute_upper_bound
from a4d.model.metadata import FORMAT_VERSION, Metadata
from a4d.model.reference_input import REFERENCE_TILE_SIZE, build_reference_image
from a4d.storage import write_atomically
from a4d_calibrate.fitting import EMPTY, compute_cross_fitted_scores, fit_head, infer_method, list_head_names
from a4d_calibrate.head import Features, Head

# The self-test's tolerances for a similarity and a residual logit. bfloat16 determines the first pair.
FLOAT_TOLERANCES, INT8_TOLERANCES = (0.006, 0.6), (0.025, 2.0)


@dataclass(frozen=True)
class EncoderConfig:
    """The export settings of an encoder."""

    precision: str
    resize: str
    clip: str
    prompts: Sequence[str]
    residual_network: str
    format_version: int = FORMAT_VERSION


@dataclass(frozen=True)
class Calibration:
    features: Features
    backend: str
    source: str
    digests: Sequence[str] = ()
    prior_offsets: np.ndarray = field(default_factory=EMPTY.copy)


def write_detector(
    model: ModelProto, config: EncoderConfig, calibration: Calibration, false_alarm: float, output: Path
) -> Metadata:
    """Fit a head to `calibration`, replace any head that `model` has with it, and save the file."""
    features = calibration.features
    count = len(next(iter(features.values())))
    check_calibration_count(count, false_alarm)
    if not all(np.isfinite(values).all() for values in features.values()):
        raise A4dError("the encoder returned non-finite values; use another precision or backend")
    head = fit_head(features, calibration.prior_offsets)
    scores = compute_cross_fitted_scores(features, calibration.prior_offsets)
    _replace_head(model, head, scores, false_alarm)

    tile = _make_reference_tile()
    session = open_session(model.SerializeToString(), count_available_cores())
    reference = np.append(*session.run(["score", "heads"], {"image": build_reference_image(tile)}))

    metadata = Metadata(
        method=infer_method(features),
        precision=config.precision,
        resize=config.resize,
        clip=config.clip,
        prompts=list(config.prompts),
        residual_network=config.residual_network,
        heads=list_head_names(features),
        threshold=compute_threshold(scores, false_alarm),
        false_alarm=false_alarm,
        false_alarm_upper_bound=compute_upper_bound(false_alarm, count),
        calibration_count=count,
        calibration_backend=calibration.backend,
        calibration_source=calibration.source,
        calibration_digests=list(calibration.digests),
        clean_deviation=float(scores.std()),
        head_parameters=head.to_parameters(),
        reference_tile=tile,
        reference_outputs=reference.tolist(),
        reference_tolerances=_compute_tolerances(head, config.precision),
        format_version=config.format_version,
    )
    save_with_checksum(model, metadata.to_properties(), output)
    return metadata


def save_with_checksum(model: ModelProto, properties: dict[str, str], output: Path) -> None:
    """Metadata is serialized last, so the checksum of all that comes before it is the file's last bytes."""
    helper.set_model_props(model, properties | {CHECKSUM_KEY: "0" * CHECKSUM_DIGITS})
    body = memoryview(model.SerializeToString())[:-CHECKSUM_DIGITS]
    write_atomically(output, body, b"%08x" % zlib.crc32(body))


def _replace_head(model: ModelProto, head: Head, scores: np.ndarray, false_alarm: float) -> None:
    graph = model.graph
    for entries in (graph.node, graph.initializer):
        while entries[-1].name.startswith("head/"):
            entries.pop()
    builder, outputs = head.build_nodes(scores, false_alarm)
    outputs += [output for output in graph.output if output.name not in {new.name for new in outputs}]
    graph.node.extend(builder.nodes)
    graph.initializer.extend(builder.constants)
    graph.ClearField("output")
    graph.output.extend(outputs)


def _make_reference_tile() -> str:
    """Return smooth colour waves with faint noise, which saturate no layer."""
    rows, columns = np.mgrid[:REFERENCE_TILE_SIZE, :REFERENCE_TILE_SIZE][..., None] * 2 * np.pi / REFERENCE_TILE_SIZE
    waves = 128 + 50 * np.sin(rows + [0, 1, 2]) + 30 * np.cos(columns * [1, 1, 2])
    return (waves + np.random.default_rng(0).normal(0, 0.4, waves.shape)).round().astype(np.uint8).tobytes().hex()


def _compute_tolerances(head: Head, precision: str) -> list[float]:
    similarity, logit = INT8_TOLERANCES if precision == "int8" else FLOAT_TOLERANCES
    tolerances = [similarity * float(np.abs(head.pc1 / head.deviation).sum())] if len(head.pc1) else []
    if len(head.scales):
        tolerances = (np.array([*tolerances, *[logit] * (len(head.scales) - len(tolerances))]) / head.scales).tolist()
    return [max(tolerances), *tolerances]
