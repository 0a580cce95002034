"""Reads delimited text files as a spreadsheet may have saved them."""

import csv
from collections.abc import Sequence
from itertools import dropwhile


def parse_table(lines: Sequence[str], key_column: str) -> list[dict[str, str]]:
    """Return the non-empty rows below the first line that names `key_column`, in lower case.

    The delimiter is a comma, a semicolon or a tab.
    """
    table = list(dropwhile(lambda line: key_column not in line, map(str.lower, lines))) or [""]
    reader = csv.reader(table, delimiter=max(",;\t", key=table[0].count), skipinitialspace=True)
    header, *body = ([cell.strip() for cell in row] for row in reader)
    return [dict(zip(header, row)) for row in body if any(row) and row != header]
