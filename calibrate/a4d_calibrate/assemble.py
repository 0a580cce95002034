"""Joins an encoder, a fitted head and the ranking of its score into a detector file."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from onnx import ModelProto, ValueInfoProto, helper

from a4d.backends.onnx_runtime import open_session
from a4d.cores import count_available_cores
from a4d.errors import A4dError
from a4d.model.checksum import CHECKSUM_DIGITS, CHECKSUM_KEY
from a4d.model.false_alarm import check_calibration_count, compute_threshold, compute_upper_bound
from a4d.model.graph import GraphBuilder
from a4d.model.metadata import FORMAT_VERSION, RESIDUAL_HEADS, Metadata
from a4d.model.reference_input import REFERENCE_TILE_SIZE, build_reference_image
from a4d.storage import write_atomically
from a4d_calibrate import head as scoring
from a4d_calibrate import ranking
from a4d_calibrate.fitting import compute_clean_scores, fit_head, infer_method, list_head_names
from a4d_calibrate.head import Features, Head

# The self-test's tolerances for a similarity, the consistency and a residual logit. bfloat16 determines the first.
FLOAT_TOLERANCES, INT8_TOLERANCES = (0.006, 0.01, 0.6), (0.025, 0.05, 2.0)


@dataclass(frozen=True)
class EncoderConfig:
    """The export settings of an encoder."""

    precision: str
    resize: str
    clip: str
    prompts: Sequence[str]
    residual_network: str


@dataclass(frozen=True)
class Calibration:
    features: Features
    backend: str
    source: str
    digests: Sequence[str] = ()


def write_detector(
    model: ModelProto, config: EncoderConfig, calibration: Calibration, false_alarm: float, output: Path
) -> Metadata:
    """Fit a head to `calibration`, replace any head that `model` has with it, and save the file."""
    features = calibration.features
    _check_features(features, false_alarm)
    head, scores = fit_head(features), compute_clean_scores(features)
    _replace_outputs(model, scoring.OUTPUT_NAMES + ranking.OUTPUT_NAMES, *head.build_nodes())
    _replace_outputs(model, (), *ranking.build_ranking_nodes(scores, false_alarm))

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
        head_parameters=head.to_parameters(),
        reference_tile=tile,
        reference_outputs=reference.tolist(),
        reference_tolerances=_compute_tolerances(head, features, config.precision),
        format_version=FORMAT_VERSION,
        **_describe_calibration(calibration, scores, false_alarm),
    )
    save_with_checksum(model, metadata.to_properties(), output)
    return metadata


def write_reranked_detector(
    model: ModelProto, metadata: Metadata, calibration: Calibration, false_alarm: float, output: Path
) -> Metadata:
    """Keep the head of `model`, rank its score among the `score` feature of `calibration`, and save the file."""
    _check_features(calibration.features, false_alarm)
    scores = calibration.features["score"]
    _replace_outputs(model, ranking.OUTPUT_NAMES, *ranking.build_ranking_nodes(scores, false_alarm))
    metadata = replace(metadata, **_describe_calibration(calibration, scores, false_alarm))
    save_with_checksum(model, metadata.to_properties(), output)
    return metadata


def save_with_checksum(model: ModelProto, properties: dict[str, str], output: Path) -> None:
    """Metadata is serialized last, so the checksum of all that comes before it is the file's last bytes."""
    helper.set_model_props(model, properties | {CHECKSUM_KEY: "0" * CHECKSUM_DIGITS})
    body = memoryview(model.SerializeToString())[:-CHECKSUM_DIGITS]
    write_atomically(output, body, b"%08x" % zlib.crc32(body))


def _check_features(features: Features, false_alarm: float) -> None:
    check_calibration_count(max(map(len, features.values())), false_alarm)
    if not all(np.isfinite(values).all() for values in features.values()):
        raise A4dError("the encoder returned non-finite values; use another precision or backend")


def _describe_calibration(calibration: Calibration, scores: np.ndarray, false_alarm: float) -> dict[str, Any]:
    """Return the fields of `Metadata` that depend on the clean scores."""
    return {
        "threshold": compute_threshold(scores, false_alarm),
        "false_alarm": false_alarm,
        "false_alarm_upper_bound": compute_upper_bound(false_alarm, len(scores)),
        "calibration_count": len(scores),
        "calibration_backend": calibration.backend,
        "calibration_source": calibration.source,
        "calibration_digests": list(calibration.digests),
        "clean_deviation": float(scores.std()),
    }


def _replace_outputs(
    model: ModelProto, old_names: Sequence[str], builder: GraphBuilder, outputs: list[ValueInfoProto]
) -> None:
    """Remove the outputs `old_names`, with the nodes and constants that only they need, and append `builder`'s."""
    graph = model.graph
    kept_outputs = [output for output in graph.output if output.name not in old_names]
    required = {output.name for output in kept_outputs}
    for index in reversed(range(len(graph.node))):
        if required.intersection(graph.node[index].output):
            required.update(graph.node[index].input)
        else:
            del graph.node[index]
    for index in reversed(range(len(graph.initializer))):
        if graph.initializer[index].name not in required:
            del graph.initializer[index]
    graph.node.extend(builder.nodes)
    graph.initializer.extend(builder.constants)
    graph.ClearField("output")
    graph.output.extend(sorted(outputs + kept_outputs, key=lambda output: output.name != "score"))


def _make_reference_tile() -> str:
    """Return colour waves with enough noise that neither residual logit is near zero, as a broken backend's may be."""
    rows, columns = np.mgrid[:REFERENCE_TILE_SIZE, :REFERENCE_TILE_SIZE][..., None] * 2 * np.pi / REFERENCE_TILE_SIZE
    waves = 128 + 50 * np.sin(rows + [0, 1, 2]) + 30 * np.cos(columns * [1, 1, 2])
    return (waves + np.random.default_rng(0).normal(0, 3, waves.shape)).round().astype(np.uint8).tobytes().hex()


def _compute_tolerances(head: Head, features: Features, precision: str) -> list[float]:
    similarity, consistency, logit = INT8_TOLERANCES if precision == "int8" else FLOAT_TOLERANCES
    tolerances = [similarity * float(np.abs(head.pc1 / head.deviation).sum())] if len(head.pc1) else []
    if len(head.scales):
        tolerances = [tolerance / scale for tolerance, scale in zip([*tolerances, consistency], head.scales.tolist())]
    tolerances += [logit] * len(RESIDUAL_HEADS) * ("residuals" in features)
    return [max(tolerances), *tolerances]
