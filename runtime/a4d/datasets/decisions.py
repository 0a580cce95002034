"""The reviewer's list of images to keep or drop."""

from a4d.datasets.row_formats import read_records
from a4d.errors import A4dError
from a4d.escaping import escape_csv_cell
from a4d.storage import StrPath

ImageKey = tuple[str, ...]


def build_image_key(path: str, member: str | int | None, column: str | None) -> ImageKey:
    """Return a key that is equal for a name in JSON and for its escaped form in a CSV."""
    return tuple(escape_csv_cell(str(part)) for part in (path, member, column) if part is not None)


def read_decisions(path: StrPath) -> dict[tuple[ImageKey, str | None], bool]:
    """Return whether to keep each listed image, by its key and its optional checksum. A later row takes precedence."""
    decisions = {}
    for number, record in enumerate(read_records(path), 1):
        decision = str(record.get("decision")).strip().lower()
        if decision not in ("keep", "drop") or "path" not in record:
            raise A4dError(f"{path}: row {number} needs a path, and a decision of keep or drop: {str(record)[:120]}")
        key = build_image_key(record["path"], record.get("member"), record.get("column"))
        decisions[key, record.get("checksum") and str(record["checksum"])] = decision == "keep"
    return decisions
