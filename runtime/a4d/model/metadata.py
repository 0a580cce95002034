"""A detector file's metadata. docs/file-format.md specifies the format."""

import json
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from a4d.errors import DetectorFileError, format_error
from a4d.image.resize import Resizer
from a4d.image.views import Preprocessing
from a4d.model.checksum import CHECKSUM_KEY, compute_checksum
from a4d.model.protobuf import read_properties

FORMAT_VERSION = 3
METHODS = ("paper", "fused", "fast")
CLIP_METHODS, RESIDUAL_METHODS = ("paper", "fused"), ("fused", "fast")
RESIDUAL_HEADS = ("sensitive", "robust")
PRECISIONS = ("fp32", "fp16", "int8")
CLIP_HEADS = ("paper", "consistency")
KEY_PREFIX = "a4d."


@dataclass(frozen=True)
class Metadata:
    """What a detector file records about its export and calibration. docs/file-format.md describes each field."""

    method: str
    precision: str
    resize: str
    clip: str
    prompts: list[str]
    residual_network: str  # a digest of the weights
    heads: list[str]
    threshold: float  # a higher score is flagged
    false_alarm: float
    false_alarm_upper_bound: float
    calibration_count: int
    calibration_backend: str
    calibration_source: str
    calibration_digests: list[str]
    clean_deviation: float
    head_parameters: dict[str, list[Any]]
    reference_tile: str
    reference_outputs: list[float]  # the score, then each head
    reference_tolerances: list[float]
    format_version: int

    @property
    def has_clip(self) -> bool:
        """Whether the graph contains CLIP's image encoder."""
        return self.method in CLIP_METHODS

    @property
    def has_residual(self) -> bool:
        """Whether the graph contains the residual network."""
        return self.method in RESIDUAL_METHODS

    @property
    def has_crops(self) -> bool:
        """Whether the graph takes native-resolution crops below the resized view."""
        return self.has_residual and self.format_version >= 2

    @property
    def has_per_file_rate(self) -> bool:
        """Whether alpha composites are scored, and the false-alarm rate holds for a file with several views."""
        return self.format_version >= 2

    @property
    def preprocessing(self) -> Preprocessing:
        """How the runtime turns an image into graph inputs."""
        resizer: Resizer = "pillow" if self.has_clip else "box"
        if self.format_version < 3:
            resizer = "fixed_point" if self.has_crops else "pillow"
        return Preprocessing(self.resize, self.has_crops, self.has_per_file_rate, resizer)

    def to_dict(self) -> dict[str, Any]:
        """Return each value under its name."""
        return dict(vars(self))

    def to_properties(self) -> dict[str, str]:
        """Return the ONNX `metadata_props`: strings unchanged, and other values as JSON."""
        items = self.to_dict().items()
        return {KEY_PREFIX + key: value if isinstance(value, str) else json.dumps(value) for key, value in items}

    def format_summary(self) -> str:
        """Return the table that `a4d info` prints."""
        bound = f"the real rate is under {self.false_alarm_upper_bound:.2%} with 95% confidence"
        rows = {
            "method": f"{self.method} (heads: {', '.join(self.heads)})",
            "CLIP model": self.clip or "none",
            "precision": self.precision,
            "resize": self.resize,
            "calibration": f"{self.calibration_count} {self.calibration_source} images, on {self.calibration_backend}",
            "false alarms": f"{self.false_alarm * 100:g}%; on images like the calibration's, {bound}",
            "format version": self.format_version,
        }
        return "\n".join(f"{name:<16}{value}" for name, value in rows.items())


def read_metadata(path: Path) -> Metadata:
    """Raise DetectorFileError unless `path` is a complete, unaltered file in a supported format version."""
    try:
        with path.open("rb") as file:
            properties = read_properties(file)
            version = int(properties[KEY_PREFIX + "format_version"])
            if version > FORMAT_VERSION:
                raise DetectorFileError(
                    f"{path}: format_version={version} is newer than the supported {FORMAT_VERSION}; upgrade a4d"
                )
            if compute_checksum(file) != properties.get(CHECKSUM_KEY):
                raise DetectorFileError(f"{path}: corrupt or altered: checksum mismatch; copy or export it again")
        texts = {declared: properties[KEY_PREFIX + declared.name] for declared in fields(Metadata)}
        values: dict[str, Any] = {
            declared.name: text if declared.type is str else json.loads(text) for declared, text in texts.items()
        }
        return Metadata(**values)
    except OSError as error:
        raise DetectorFileError(f"{path}: cannot read it: {format_error(error)}") from error
    except (KeyError, ValueError) as error:
        raise DetectorFileError(f"{path}: truncated, or not an a4d detector file; `a4d export` makes one") from error
