"""The formats in which `a4d score` prints rows: those of a scores file, and a table."""

from collections.abc import Callable, Sequence

from a4d.datasets.row_formats import ROW_FORMATS, RowFormat
from a4d.datasets.rows import Row
from a4d.escaping import escape_unprintable


def _format_table_row(row: Row) -> str:
    name, result = row.name, row.result
    if row.frame is not None:
        name += f", frame {row.frame}" + ("" if row.timestamp is None else f" at {row.timestamp:.3f} s")
    if result.error is not None:
        return escape_unprintable(f"{'ERROR':<11} {'':>8} {'':>8}  {name}: {result.error}")
    if row.figure is not None:
        name += f" -> {row.figure}"
    verdict = "ADVERSARIAL" if result.adversarial else "clean"
    return escape_unprintable(f"{verdict:<11} {result.score:8.2f} {result.p_value:8.4f}  {name}")


OUTPUT_FORMATS: dict[str, Callable[[Sequence[str]], RowFormat]] = {
    "table": lambda _: RowFormat(f"{'verdict':<11} {'score':>8} {'p-value':>8}  path", _format_table_row),
    **ROW_FORMATS,
}
