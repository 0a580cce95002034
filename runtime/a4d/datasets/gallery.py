"""Writes the static page on which a reviewer decides which flagged images to keep."""

import hashlib
import json
import shutil
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from a4d.datasets.decisions import build_image_key
from a4d.datasets.images import read_images
from a4d.datasets.inputs import list_files
from a4d.datasets.kinds import SHARD_KINDS, Kind, classify_name
from a4d.datasets.locations import resolve_path
from a4d.datasets.manifest import Manifest, read_detector_checksum, read_manifest
from a4d.datasets.output_paths import check_outside_inputs
from a4d.datasets.previews import RESIDUAL_GAIN, draw_previews
from a4d.datasets.row_formats import read_rows
from a4d.datasets.rows import Row, Totals
from a4d.datasets.scan_statistics import DEFAULT_ENTRY_LIMIT, ScanStatistics, compute_statistics
from a4d.detector import Detector
from a4d.errors import A4dError, ImageError
from a4d.escaping import escape_csv_cell, escape_unprintable
from a4d.image.decode import Source
from a4d.image.limits import DEFAULT_ADMISSION
from a4d.image.video import read_video_frames
from a4d.progress import track_progress
from a4d.storage import StrPath, create_directory_atomically

ASSETS = Path(__file__).with_name("gallery_assets")


def write_gallery(
    scores: StrPath, output_directory: StrPath, model: StrPath | None = None, limit: int = DEFAULT_ENTRY_LIMIT
) -> Totals:
    """Write `index.html` and its images: the flagged images, most suspicious first, and then the unscored ones.

    Args:
        scores: The JSON lines or CSV of `a4d score`.
        output_directory: A new or empty directory. It appears only once it is complete.
        model: The detector that locates each suspicious region. The default is the one that the scan's manifest names,
            or without a manifest the bundled one.
        limit: The largest number of flagged images to show, and of unscored ones.

    Returns:
        The number of scored, flagged and unscored images in `scores`.

    Raises:
        A4dError: `scores` holds no rows of a scan, or `output_directory` cannot be used.
    """
    manifest, statistics = read_manifest(scores), compute_statistics(read_rows(scores), limit)
    if not statistics.totals_by_source:
        raise A4dError(f"{scores}: it has no rows; write it with `a4d score -o FILE`")
    if manifest:
        check_outside_inputs(Path(output_directory), manifest)
    entries = [_describe_row(row) for row in (*statistics.flagged, *statistics.unscored)]
    with create_directory_atomically(output_directory) as directory, _open_detector(model, manifest) as detector:
        (directory / "images").mkdir()
        sources = _read_flagged_images(statistics.flagged, manifest)
        for rank, source in track_progress(sources, len(statistics.flagged), "drawing"):
            entries[rank] |= _save_previews(detector, source, directory, rank)
        for name in ("gallery.css", "gallery.js"):
            shutil.copyfile(ASSETS / name, directory / name)
        data = _describe_scan(statistics, manifest) | {"entries": entries}
        # The browser stores the decisions under this key, which stays the same if the gallery is written again.
        data["storageKey"] = hashlib.sha256(json.dumps([entry["key"] for entry in entries]).encode()).hexdigest()
        page = (ASSETS / "index.html").read_text("utf-8").replace("@DATA@", json.dumps(data).replace("<", "\\u003c"))
        (directory / "index.html").write_text(page, "utf-8")
    return statistics.totals


def _open_detector(model: StrPath | None, manifest: Manifest | None) -> Detector:
    if model is None and manifest and manifest.detector:
        model = Path(manifest.detector)
        if not model.is_file() or read_detector_checksum(model) != manifest.detector_checksum:
            raise A4dError(f"{model}: the scan's detector is missing or has changed; name it with --model")
    return Detector(model, "cpu")


def _describe_scan(statistics: ScanStatistics, manifest: Manifest | None) -> dict[str, Any]:
    sources = [
        {"name": escape_unprintable(name), **vars(totals)} for name, totals in statistics.totals_by_source.items()
    ]
    return {
        "totals": vars(statistics.totals),
        "falseAlarm": manifest and manifest.false_alarm,
        "isUnfinished": bool(manifest and not manifest.is_complete),
        "residualGain": RESIDUAL_GAIN,
        "histogram": statistics.histogram,
        "sources": sources,
    }


def _describe_row(row: Row) -> dict[str, Any]:
    """`key` is what the decisions file says of the image. It is None for an error that concerns a whole shard."""
    fields = {"path": row.path, "member": row.member, "column": row.column, "checksum": row.checksum}
    is_shard_error = row.member is None and classify_name(row.path) in SHARD_KINDS
    return {
        "name": escape_unprintable(row.name + ("" if row.frame is None else f", frame {row.frame}")),
        "key": None if is_shard_error else {name: value for name, value in fields.items() if value is not None},
        **row.result.to_dict(),
    }


def _read_flagged_images(rows: Sequence[Row], manifest: Manifest | None) -> Iterator[tuple[int, Source | ImageError]]:
    """Yield the index and the image of each row. Each shard or video is read once, up to its last flagged image."""
    ranks_by_path: dict[str, dict[object, list[int]]] = defaultdict(lambda: defaultdict(list))
    for rank, row in enumerate(rows):
        position = (build_image_key("", row.member, row.column), row.checksum) if row.frame is None else row.frame
        ranks_by_path[row.path][position].append(rank)
    scanned = {escape_csv_cell(file.path): file for file in manifest.files} if manifest else {}
    for path, ranks in ranks_by_path.items():
        error = ImageError("it changed since the scan")
        try:
            scanned_file = scanned.get(escape_csv_cell(path))
            location = (
                resolve_path(scanned_file.path, manifest.working_directory) if scanned_file and manifest else path
            )
            for position, source in _read_positions(location, scanned_file.version if scanned_file else None):
                yield from ((rank, source) for rank in ranks.pop(position, []))
                if not ranks:
                    break
        except ImageError as read_error:
            error = read_error
        yield from ((rank, error) for group in ranks.values() for rank in group)


def _read_positions(path: str, version: str | None) -> Iterator[tuple[Any, Source]]:
    """A member is identified by its checksum. Any other file must still have the scanned `version`, if known."""
    if len(files := list_files([path])) != 1 or files[0].error or not files[0].version:
        raise ImageError(files[0].error if files and files[0].error else "it is missing, or not a regular file")
    (file,) = files
    if file.kind not in SHARD_KINDS and version not in (None, file.version):
        return
    if file.kind is Kind.VIDEO:
        with closing(read_video_frames(path, 1, DEFAULT_ADMISSION)) as frames:
            yield from ((frame.index, frame.pixels) for frame in frames)
        return
    for image in read_images(files):
        if image.error and image.member is None:
            raise ImageError(image.error)
        key = build_image_key("", image.member, image.column)
        yield (key, image.checksum), image.source


def _save_previews(detector: Detector, source: Source | ImageError, directory: Path, rank: int) -> dict[str, Any]:
    if isinstance(source, ImageError):
        return {"previewError": str(source)}
    try:
        previews = draw_previews(detector, source)
    except ImageError as error:
        return {"previewError": str(error)}
    prefix = f"images/{rank + 1:06}"
    previews.thumbnail.save(directory / f"{prefix}-thumbnail.jpg", quality=85)
    previews.region.save(directory / f"{prefix}-region.png", compress_level=1)
    previews.residual.save(directory / f"{prefix}-residual.png", compress_level=1)
    return {"prefix": prefix, "frameSize": previews.frame_size}
