"""Writes rows as JSON lines or CSV, and reads them back."""

import csv
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from a4d.datasets.inputs import InputFile
from a4d.datasets.kinds import SHARD_KINDS, Kind
from a4d.datasets.rows import Row
from a4d.errors import A4dError
from a4d.escaping import format_csv_line
from a4d.result import Result
from a4d.storage import StrPath

BASE_COLUMNS = ("path", "status", "score", "p_value", "adversarial", "error")


@dataclass(frozen=True)
class RowFormat:
    header: str | None
    format_row: Callable[[Row], str]


def list_csv_columns(files: Sequence[InputFile], has_figures: bool) -> list[str]:
    """Return BASE_COLUMNS, and then those that only some inputs need."""
    kinds = {file.kind for file in files}
    return [
        *BASE_COLUMNS,
        *("frame", "timestamp") * any(file.is_scored_as_video for file in files),
        *("member", "checksum") * bool(kinds & SHARD_KINDS),
        *("column",) * (Kind.PARQUET in kinds),
        *("figure",) * has_figures,
    ]


def _format_csv_row(columns: Sequence[str], row: Row) -> str:
    fields = row.to_dict()
    cells = (fields.get(column, "") for column in columns)
    return format_csv_line(*(str(cell).lower() if isinstance(cell, bool) else cell for cell in cells))


# Each entry takes the CSV columns.
ROW_FORMATS: dict[str, Callable[[Sequence[str]], RowFormat]] = {
    "jsonl": lambda _: RowFormat(None, lambda row: json.dumps(row.to_dict())),
    "csv": lambda columns: RowFormat(format_csv_line(*columns), partial(_format_csv_row, columns)),
}


def read_rows(path: StrPath) -> Iterator[Row]:
    """Stream the rows that `a4d score` wrote as JSON lines or CSV. Names from a CSV stay escaped."""
    for number, record in enumerate(read_records(path), 1):
        try:
            yield _parse_row(record)
        except (KeyError, TypeError, ValueError):
            raise A4dError(f"{path}: row {number} is not a row of `a4d score`: {str(record)[:120]}") from None


def read_records(path: StrPath) -> Iterator[dict[str, Any]]:
    """Stream JSON lines, or a CSV with a `path` column as a spreadsheet may have saved it. Empty cells are omitted."""
    try:
        with Path(path).open(encoding="utf-8-sig", newline="") as file:
            lines = (line for line in file if line.strip())
            if (first := next(lines, None)) is None:
                return
            if first.lstrip().startswith("{"):
                yield from map(_parse_json_record, chain([first], lines))
            else:
                yield from _parse_csv_records(chain([first], lines))
    except UnicodeDecodeError:
        raise A4dError(f"{path}: not UTF-8 text; save it as UTF-8") from None
    except (ValueError, csv.Error) as error:
        raise A4dError(f"{path}: {error}") from None


def _parse_json_record(line: str) -> dict[str, Any]:
    try:
        return {**json.loads(line)}
    except (TypeError, ValueError):
        raise ValueError(f"{line.strip()[:60]!r} is not a JSON object") from None


def _parse_csv_records(lines: Iterator[str]) -> Iterator[dict[str, str]]:
    for line in lines:  # a title may precede the header
        delimiter = max(",;\t", key=line.count)
        header = [cell.strip().lower() for cell in next(csv.reader([line], delimiter=delimiter))]
        if "path" in header:
            break
    else:
        raise ValueError("expected JSON lines, or a CSV with a `path` column")
    for cells in csv.reader(lines, delimiter=delimiter):
        if record := {column: cell for column, cell in zip(header, cells) if cell}:
            yield record


def _parse_row(record: dict[str, Any]) -> Row:
    if str(record["status"]).strip().lower() == "ok":
        score, p_value = (float(str(record[key]).replace(",", ".")) for key in ("score", "p_value"))
        if not 0 <= p_value <= 1:
            raise ValueError
        result = Result((score, p_value, {"true": True, "false": False}[str(record["adversarial"]).strip().lower()]))
    else:
        result = Result(error=str(record["error"]))
    frame = int(record["frame"]) if "frame" in record else None
    return Row(str(record["path"]), result, record.get("member"), record.get("column"), record.get("checksum"), frame)
