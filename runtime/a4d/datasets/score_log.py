"""Writes a scan's rows to a file as they finish, and resumes a scan that was killed."""

import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO

from a4d.datasets.inputs import InputFile
from a4d.datasets.manifest import Manifest, get_manifest_path, read_manifest, write_manifest
from a4d.datasets.row_formats import ROW_FORMATS, RowFormat, read_rows
from a4d.datasets.rows import Row, Totals
from a4d.errors import A4dError

# The manifest fields that a resumed scan must repeat, each with its name in an error message.
RESUME_SETTINGS = {
    "detector_checksum": "the detector's checksum",
    "false_alarm": "the false-alarm rate",
    "frame_step": "--frame-step",
    "row_format": "--format",
    "columns": "the list of CSV columns",
}


@dataclass(frozen=True)
class Remainder:
    """The work that is left: `files`, of which the first already has `skip_count` rows."""

    files: list[InputFile]
    skip_count: int = 0
    totals: Totals = field(default_factory=Totals)  # of the earlier rows


@dataclass(frozen=True)
class ScoreLog:
    file: IO[bytes]
    row_format: RowFormat
    remainder: Remainder

    def write_rows(self, rows: Iterable[Row]) -> Iterator[Row]:
        """Yield each row after it is written."""
        for row in rows:
            self.file.write(f"{self.row_format.format_row(row)}\n".encode())
            self.file.flush()
            yield row


@contextmanager
def open_score_log(path: Path, manifest: Manifest, resume: bool) -> Iterator[ScoreLog]:
    """Open `path` for the scan that `manifest` describes. Leaving the context without an error marks it complete."""
    if path.exists() and not path.is_file():
        raise A4dError(f"{path}: cannot write it: it is not a regular file")
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab") as file:
        _lock_file(file, path)
        previous, remainder = read_manifest(path) if file.tell() else None, Remainder(manifest.files)
        if resume and file.tell():
            if previous is None:
                raise A4dError(f"{path}: cannot resume: {get_manifest_path(path)} is missing; scan without --resume")
            _check_settings(path, previous, manifest)
            file.truncate(_measure_complete_lines(path))
            remainder = _find_remainder(path, previous, manifest)
        elif previous and not previous.is_complete:
            raise A4dError(f"{path}: it holds an unfinished scan; add --resume, or delete the file")
        else:
            get_manifest_path(path).unlink(missing_ok=True)  # first, so that it never describes other rows
            file.truncate(0)
        write_manifest(path, manifest)
        row_format = ROW_FORMATS[manifest.row_format](manifest.columns)
        if row_format.header and not file.seek(0, os.SEEK_END):
            file.write(f"{row_format.header}\n".encode())
        yield ScoreLog(file, row_format, remainder)
        file.flush()
        os.fsync(file.fileno())
        write_manifest(path, replace(manifest, is_complete=True))


def _lock_file(file: IO[bytes], path: Path) -> None:
    if sys.platform != "win32":
        import fcntl

        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise A4dError(f"{path}: another scan is writing it") from None


def _check_settings(path: Path, previous: Manifest, current: Manifest) -> None:
    for name, label in RESUME_SETTINGS.items():
        if (before := getattr(previous, name)) != (now := getattr(current, name)):
            raise A4dError(f"{path}: cannot resume: {label} was {before} and is now {now}; repeat the first command")


def _measure_complete_lines(path: Path) -> int:
    """Return the file's size without its last line, if a kill left that incomplete."""
    with path.open("rb") as file:
        return sum(len(line) for line in file if line.endswith(b"\n"))


def _find_remainder(path: Path, previous: Manifest, current: Manifest) -> Remainder:
    """Rows are written file by file, so only the file of the last row can be unfinished."""
    totals, row_counts, last_row = Totals(), dict[str, int](), None
    for last_row in read_rows(path):
        totals.add_row(last_row)
        row_counts[last_row.path] = row_counts.get(last_row.path, 0) + 1
    old_files, files = ({m.encode_name(file.path): file for file in m.files} for m in (previous, current))
    for name in row_counts:
        if name not in files or name not in old_files:
            raise A4dError(f"{path}: cannot resume: {name} has rows and is not an input; repeat the first command")
        if files[name].version != old_files[name].version:
            raise A4dError(f"{path}: cannot resume: {name} changed after it was scanned; delete {path} and scan again")
    unread = [file for file in current.files if current.encode_name(file.path) not in row_counts]
    if last_row is None or (last_row.member is None and last_row.frame is None):
        return Remainder(unread, 0, totals)
    return Remainder([files[last_row.path], *unread], row_counts[last_row.path], totals)
