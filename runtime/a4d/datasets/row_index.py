"""Looks up a scan's rows by file, with the reviewer's decisions applied."""

import json
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from enum import StrEnum
from typing import NamedTuple

from a4d.datasets.decisions import build_image_key, read_decisions
from a4d.datasets.row_formats import read_rows
from a4d.errors import A4dError
from a4d.storage import StrPath


class Outcome(StrEnum):
    KEPT = "kept"
    FLAGGED = "flagged"
    UNSCORED = "unscored"
    REJECTED = "rejected"  # by the reviewer


class IndexedRow(NamedTuple):
    member: str | None
    column: str | None
    checksum: str | None
    outcome: Outcome


@contextmanager
def index_rows(scores: StrPath, decisions_path: StrPath | None) -> Iterator[Callable[[str], list[IndexedRow]]]:
    """Yield a function from a path to its rows. They are kept in a temporary database, so they can be in any order."""
    with closing(sqlite3.connect("")) as database:
        database.execute("CREATE TABLE rows (path TEXT, fields TEXT)")
        records = ((json.dumps(path), json.dumps(row)) for path, row in _apply_decisions(scores, decisions_path))
        database.executemany("INSERT INTO rows VALUES (?, ?)", records)  # JSON, as a name may not be valid UTF-8
        database.execute("CREATE INDEX rows_by_path ON rows (path)")

        def find_rows(path: str) -> list[IndexedRow]:
            cursor = database.execute("SELECT fields FROM rows WHERE path = ? ORDER BY rowid", [json.dumps(path)])
            stored = (json.loads(fields) for (fields,) in cursor)
            return [IndexedRow(member, column, checksum, Outcome(name)) for member, column, checksum, name in stored]

        yield find_rows


def _apply_decisions(scores: StrPath, decisions_path: StrPath | None) -> Iterator[tuple[str, IndexedRow]]:
    decisions = {} if decisions_path is None else read_decisions(decisions_path)
    unmatched = set(decisions)
    for row in read_rows(scores):
        outcome = Outcome.KEPT if row.is_clean else Outcome.FLAGGED if row.is_flagged else Outcome.UNSCORED
        if decisions:
            image_key = build_image_key(row.path, row.member, row.column)
            for key in ((image_key, row.checksum), (image_key, None)):
                if key in decisions:
                    outcome = Outcome.KEPT if decisions[key] else Outcome.REJECTED
                    unmatched.discard(key)
        yield row.path, IndexedRow(None if row.member is None else str(row.member), row.column, row.checksum, outcome)
    if unmatched:
        name = "::".join(min(image_key for image_key, _ in unmatched))
        raise A4dError(f"{decisions_path}: {name} matches no row of {scores}; use the decisions made for this scan")
