"""Finds the captions and labels that belong to dropped images."""

import csv
import json
import posixpath
import re
from collections.abc import Iterable, Iterator, Set

from a4d.errors import A4dError

CAPTION_TABLES = ("metadata.jsonl", "metadata.csv")  # of a Hugging Face image folder
FILE_NAME_COLUMN = re.compile(r"(.*_)?file_names?")


def get_webdataset_key(name: str) -> str:
    """WebDataset groups the members whose names are equal up to the first dot of the base name."""
    directory, _, base_name = name.rpartition("/")
    return f"{directory}/{base_name.partition('.')[0] or base_name}"


def expand_to_samples(names: Iterable[str], image_names: Set[str], dropped: Set[str]) -> set[str]:
    """Return `dropped`, and the `names` in the same samples, for loose files and zip members.

    A file belongs to the image with the longest stem that its name extends: `a.txt` and `a.jpg.json` belong to `a.jpg`,
    and `a.v2.txt` belongs to `a.v2.jpg`.
    """
    image_stems, dropped_stems = ({_remove_suffix(name) for name in group} for group in (image_names, dropped))

    def find_sample(name: str) -> str:
        stem = _remove_suffix(name)
        while stem not in image_stems and (shorter := _remove_suffix(stem)) != stem:
            stem = shorter
        return stem

    return {*dropped, *(name for name in names if find_sample(name) in dropped_stems and not is_caption_table(name))}


def is_caption_table(name: str) -> bool:
    return posixpath.basename(name) in CAPTION_TABLES


def remove_caption_rows(name: str, lines: Iterable[bytes], dropped: Set[str | int]) -> Iterator[bytes]:
    """Yield the rows of the caption table `name`, byte for byte, except those that name a file in `dropped`."""
    try:
        for content, row in _parse_csv_rows(lines) if name.endswith(".csv") else _parse_json_rows(lines):
            cells = [cell for column, cell in row.items() if FILE_NAME_COLUMN.fullmatch(column)]
            file_names = (str(item) for cell in cells for item in (cell if isinstance(cell, list) else [cell]))
            paths = (posixpath.join(posixpath.dirname(name), item.replace("\\", "/")) for item in file_names)
            if not any(posixpath.normpath(path) in dropped for path in paths):
                yield content
    except (ValueError, csv.Error, AttributeError) as error:
        raise A4dError(f"{name}: cannot remove the captions of dropped images: {error}") from error


def _parse_json_rows(lines: Iterable[bytes]) -> Iterator[tuple[bytes, dict[str, object]]]:
    return ((line, json.loads(line) if line.strip() else {}) for line in lines)


def _parse_csv_rows(lines: Iterable[bytes]) -> Iterator[tuple[bytes, dict[str, object]]]:
    row_lines: list[bytes] = []  # a quoted cell may span several lines

    def decode_lines() -> Iterator[str]:
        for line in lines:
            row_lines.append(line)
            yield line.decode("utf-8-sig", "surrogateescape")

    header: list[str] = []
    for cells in csv.reader(decode_lines()):
        yield b"".join(row_lines), dict(zip(header, cells))
        row_lines.clear()
        header = header or cells


def _remove_suffix(name: str) -> str:
    return posixpath.splitext(name)[0]
