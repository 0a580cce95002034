"""The file beside a scan's rows that records what was scanned, and with which detector."""

import json
from dataclasses import dataclass, replace
from pathlib import Path

from a4d.datasets.inputs import InputFile
from a4d.datasets.kinds import Kind
from a4d.errors import A4dError
from a4d.escaping import escape_csv_cell
from a4d.model.checksum import compute_checksum
from a4d.storage import StrPath, write_atomically


@dataclass(frozen=True)
class Manifest:
    detector: str | None  # an absolute path, or None for the bundled detector
    detector_checksum: str
    false_alarm: float
    frame_step: int
    row_format: str
    columns: list[str]  # of a CSV
    working_directory: str
    arguments: list[str]
    files: list[InputFile]
    is_complete: bool = False

    def encode_name(self, name: str | int) -> str:
        """Return a path or a member's name as `read_rows` returns it."""
        return escape_csv_cell(str(name)) if self.row_format == "csv" else str(name)


def get_manifest_path(scores: StrPath) -> Path:
    return Path(f"{scores}.manifest")


def read_detector_checksum(detector: Path) -> str:
    with detector.open("rb") as file:
        return compute_checksum(file)


def write_manifest(scores: StrPath, manifest: Manifest) -> None:
    files = [(file.path, file.kind, file.is_named, file.version) for file in manifest.files]
    write_atomically(get_manifest_path(scores), json.dumps(vars(manifest) | {"files": files}).encode())


def read_manifest(scores: StrPath) -> Manifest | None:
    """Return the manifest of `scores`, or None if it has none, as after a shell redirection."""
    path = get_manifest_path(scores)
    try:
        stored = json.loads(path.read_bytes())
        files = [InputFile(name, Kind(kind), is_named, version) for name, kind, is_named, version in stored["files"]]
        return replace(Manifest(**stored), files=files)
    except FileNotFoundError:
        return None
    except (KeyError, TypeError, ValueError):
        raise A4dError(f"{path}: corrupt, or not written by this version of a4d; delete it and scan again") from None
