"""Escapes users' text for a terminal or a spreadsheet, so that it remains plain text."""

import csv
import io
from unicodedata import category


def escape_unprintable(text: str) -> str:
    """Replace control characters, and bytes that were not UTF-8, with escape sequences."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or category(c) == "Zs" else c.encode("unicode_escape").decode() for c in text)


def escape_csv_cell(text: str) -> str:
    """A leading apostrophe keeps a spreadsheet from reading text as a formula. A second call changes nothing."""
    text = escape_unprintable(text)
    return "'" + text if text.lstrip().startswith(tuple("=+-@")) else text


def format_csv_line(*cells: object) -> str:
    guarded = [escape_csv_cell(cell) if isinstance(cell, str) else cell for cell in cells]
    line = io.StringIO()
    # Quoting all text keeps a semicolon from starting a new cell in the locales that split on it.
    has_semicolon = any(isinstance(text, str) and ";" in text for text in guarded)
    csv.writer(line, lineterminator="", quoting=csv.QUOTE_NONNUMERIC if has_semicolon else csv.QUOTE_MINIMAL).writerow(
        guarded
    )
    return line.getvalue()
