"""Formats a result as a line of a table, JSON or CSV. File names are escaped, so that they remain plain text."""

import csv
import io
import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from unicodedata import category

from a4d.result import Result

CSV_COLUMNS = ("path", "status", "score", "p_value", "adversarial", "error")
FRAME_COLUMNS = ("frame", "timestamp")  # appended to the CSV only if an input is a video


@dataclass(frozen=True)
class Row:
    path: str
    result: Result
    frame: int | None = None
    timestamp: float | None = None


def escape_unprintable(text: str) -> str:
    """Replace control characters, and bytes that were not UTF-8, with escape sequences."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or category(c) == "Zs" else c.encode("unicode_escape").decode() for c in text)


def format_csv_line(*cells: object) -> str:
    """A leading apostrophe keeps a spreadsheet from reading text as a formula."""
    texts = [escape_unprintable(cell) if isinstance(cell, str) else cell for cell in cells]
    guarded = ["'" + t if isinstance(t, str) and t.lstrip().startswith(tuple("=+-@")) else t for t in texts]
    line = io.StringIO()
    # Quoting all text keeps a semicolon from starting a new cell in the locales that split on it.
    has_semicolon = any(isinstance(text, str) and ";" in text for text in guarded)
    csv.writer(line, lineterminator="", quoting=csv.QUOTE_NONNUMERIC if has_semicolon else csv.QUOTE_MINIMAL).writerow(
        guarded
    )
    return line.getvalue()


def _build_row_fields(row: Row) -> dict[str, object]:
    position = {} if row.frame is None else dict(zip(FRAME_COLUMNS, (row.frame, row.timestamp)))
    return {
        "path": row.path,
        **position,
        "status": "ok" if row.result.error is None else "error",
        **row.result.to_dict(),
    }


def _format_table_row(row: Row) -> str:
    name, result = row.path, row.result
    if row.frame is not None:
        name += f", frame {row.frame}" + ("" if row.timestamp is None else f" at {row.timestamp:.3f} s")
    if result.error is not None:
        return escape_unprintable(f"{'ERROR':<11} {'':>8} {'':>8}  {name}: {result.error}")
    verdict = "ADVERSARIAL" if result.adversarial else "clean"
    return escape_unprintable(f"{verdict:<11} {result.score:8.2f} {result.p_value:8.4f}  {name}")


def _format_csv_row(columns: tuple[str, ...], row: Row) -> str:
    fields = _build_row_fields(row)
    cells = (fields.get(column, "") for column in columns)
    return format_csv_line(*(str(cell).lower() if isinstance(cell, bool) else cell for cell in cells))


@dataclass(frozen=True)
class RowFormat:
    header: str | None
    format_row: Callable[[Row], str]


def _build_csv_format(has_frames: bool) -> RowFormat:
    columns = CSV_COLUMNS + FRAME_COLUMNS * has_frames
    return RowFormat(format_csv_line(*columns), partial(_format_csv_row, columns))


# Each entry takes whether any input is a video.
ROW_FORMATS: dict[str, Callable[[bool], RowFormat]] = {
    "table": lambda _: RowFormat(f"{'verdict':<11} {'score':>8} {'p-value':>8}  path", _format_table_row),
    "jsonl": lambda _: RowFormat(None, lambda row: json.dumps(_build_row_fields(row))),
    "csv": _build_csv_format,
}
