"""Writes a scanned data set again, without its flagged and unscored images."""

import os
import shutil
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator, Sequence, Set
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO

from a4d.datasets.captions import expand_to_samples, get_webdataset_key, is_caption_table, remove_caption_rows
from a4d.datasets.images import import_shard_format, name_member
from a4d.datasets.inputs import InputFile
from a4d.datasets.kinds import SHARD_KINDS, Kind
from a4d.datasets.locations import describe_read_error, open_stream, read_version, resolve_path
from a4d.datasets.manifest import Manifest, get_manifest_path, read_manifest
from a4d.datasets.members import Member, TruncatedMemberError
from a4d.datasets.output_paths import check_outside_inputs, list_relative_paths
from a4d.datasets.row_index import IndexedRow, Outcome, index_rows
from a4d.errors import A4dError, ImageError, format_error
from a4d.image.limits import Limits
from a4d.progress import track_progress
from a4d.storage import StrPath, create_directory_atomically

Name = str | int


@dataclass
class FilterReport:
    """What `filter_dataset` did.

    Attributes:
        kept_count: The images that were written.
        dropped_counts: The other images, by reason: `flagged`, `unscored`, `rejected` by the reviewer, or
            `same sample` as one of those.
        notes: One line for each shard that could not be read to its end.
    """

    kept_count: int = 0
    dropped_counts: Counter[str] = field(default_factory=Counter)
    notes: list[str] = field(default_factory=list)

    def add_image(self, outcome: Outcome, is_dropped: bool) -> None:
        if is_dropped:
            self.dropped_counts["same sample" if outcome is Outcome.KEPT else outcome.value] += 1
        else:
            self.kept_count += 1

    def format_summary(self) -> str:
        reasons = ", ".join(f"{reason}: {count}" for reason, count in sorted(self.dropped_counts.items()))
        summary = f"images kept: {self.kept_count}, dropped: {self.dropped_counts.total()}"
        return f"{summary} ({reasons})" if reasons else summary


def filter_dataset(scores: StrPath, output_directory: StrPath, decisions: StrPath | None = None) -> FilterReport:
    """Copy a scanned data set in its own format, without the samples that hold a flagged or unscored image.

    Args:
        scores: The file that `a4d score -o` wrote. Its manifest must be beside it.
        output_directory: A new or empty directory outside the data set. It appears only once it is complete.
        decisions: The reviewer's list, which overrides the verdicts.

    Returns:
        The number of images that were kept and dropped.

    Raises:
        A4dError: The scan is unfinished, a file changed after it, or `output_directory` cannot be used.
    """
    Path(scores).stat()
    if (manifest := read_manifest(scores)) is None:
        raise A4dError(f"{scores}: {get_manifest_path(scores)} is missing; write both with `a4d score -o FILE`")
    if not manifest.is_complete:
        raise A4dError(f"{scores}: the scan is unfinished; repeat its `a4d score` command with --resume")
    check_outside_inputs(Path(output_directory), manifest)
    files, report = dict(zip(list_relative_paths(manifest), manifest.files, strict=True)), FilterReport()
    shards = {name: file for name, file in files.items() if file.kind in SHARD_KINDS}
    with create_directory_atomically(output_directory) as directory, index_rows(scores, decisions) as find_rows:
        for file in shards.values():
            _check_version(file, manifest)
        _filter_loose_files({n: f for n, f in files.items() if n not in shards}, manifest, find_rows, directory, report)
        for name, file in track_progress(shards.items(), len(shards), "filtering shards"):
            _filter_shard(file, manifest, find_rows(manifest.encode_name(file.path)), directory / name, report)
    return report


def _filter_loose_files(
    files: dict[str, InputFile],
    manifest: Manifest,
    find_rows: Callable[[str], list[IndexedRow]],
    directory: Path,
    report: FilterReport,
) -> None:
    outcomes = {}
    for name, file in files.items():
        row_outcomes = [row.outcome for row in find_rows(manifest.encode_name(file.path))] or [Outcome.UNSCORED]
        # A caption that the command line named has an error row, and is still only a caption.
        if file.kind is not Kind.OTHER or row_outcomes != [Outcome.UNSCORED]:
            # A video has many rows, and is kept only if all of them are.
            outcome = next((outcome for outcome in row_outcomes if outcome is not Outcome.KEPT), Outcome.KEPT)
            outcomes[name] = outcome if file.version else Outcome.UNSCORED
    rejected = {name for name, outcome in outcomes.items() if outcome is not Outcome.KEPT}
    dropped = expand_to_samples(files, outcomes.keys(), rejected)
    for name, file in track_progress(files.items(), len(files), "copying files"):
        if name in outcomes:
            report.add_image(outcomes[name], name in dropped)
        if name in dropped or not file.version:
            continue
        with _create_output(directory / name, file) as output, open_stream(_locate_file(file, manifest)) as source:
            if is_caption_table(name):
                output.writelines(remove_caption_rows(name, source, dropped))
            else:
                shutil.copyfileobj(source, output)
        if name in outcomes:
            _check_version(file, manifest)


def _filter_shard(
    file: InputFile, manifest: Manifest, rows: Sequence[IndexedRow], target: Path, report: FilterReport
) -> None:
    members, outcomes, failure = _verify_members(file, manifest, rows)
    rejected = {name for name, outcome in outcomes if outcome is not Outcome.KEPT}
    if isinstance(failure, TruncatedMemberError):
        rejected.add(failure.name)
    elif failure and members and file.kind is not Kind.PARQUET:  # the rest of this member's sample may be lost
        rejected.add(members[-1].name)
    dropped = _expand_to_shard_samples(file.kind, members, rejected)
    for name, outcome in outcomes:
        report.add_image(outcome, name in dropped)
    if failure:
        action = "only the samples before the damage were written" if members else "not written"
        report.notes.append(f"{file.path}: {action}: {describe_read_error(failure)}")
        if not members:
            return
    with _create_output(target, file) as output:
        if dropped or failure:
            import_shard_format(file.kind).write_shard(_locate_file(file, manifest), output, members, dropped)
        else:
            with open_stream(_locate_file(file, manifest)) as source:
                shutil.copyfileobj(source, output)
    _check_version(file, manifest)


def _verify_members(
    file: InputFile, manifest: Manifest, rows: Sequence[IndexedRow]
) -> tuple[list[Member], list[tuple[Name, Outcome]], Exception | None]:
    """Read a shard, and match each image to its row by name and checksum.

    Return the members without their bytes, each image's name and outcome, and the error that ended a damaged shard.
    """
    unmatched: defaultdict[tuple[str | None, ...], deque[Outcome]] = defaultdict(deque)
    for row in rows:
        if row.member is not None:
            unmatched[row.member, row.column, row.checksum].append(row.outcome)
    members, outcomes, failure = [], [], None
    try:
        for member in import_shard_format(file.kind).read_members(_locate_file(file, manifest), Limits.max_bytes):
            members.append(replace(member, content=member.content and b""))
            if member.has_row:
                column = member.column and manifest.encode_name(member.column)
                matches = unmatched[manifest.encode_name(member.name), column, name_member(file.path, member).checksum]
                outcomes.append((member.name, matches.popleft() if matches else Outcome.UNSCORED))
    except Exception as error:  # each decompressor and file system raises its own types
        if all(row.member is not None for row in rows):  # the scan read it to its end
            raise A4dError(
                f"{file.path}: changed or unreadable since the scan: {describe_read_error(error)}"
            ) from error
        failure = error
    if missing := next((key[0] for key, matches in unmatched.items() if matches), None):
        raise A4dError(f"{file.path}: it changed since the scan: member {missing} differs; scan it again")
    return members, outcomes, failure


def _expand_to_shard_samples(kind: Kind, members: Sequence[Member], rejected: Set[Name]) -> Set[Name]:
    if kind is Kind.PARQUET:
        return rejected
    names, rejected_names = [str(member.name) for member in members], set(map(str, rejected))
    if kind is Kind.ZIP:
        image_names = {str(member.name) for member in members if member.has_row}
        return expand_to_samples(names, image_names | rejected_names, rejected_names)
    keys = set(map(get_webdataset_key, rejected_names))
    return {name for name in names if get_webdataset_key(name) in keys}


def _locate_file(file: InputFile, manifest: Manifest) -> str:
    return resolve_path(file.path, manifest.working_directory)


def _check_version(file: InputFile, manifest: Manifest) -> None:
    try:
        version = read_version(_locate_file(file, manifest))
    except Exception as error:  # each file system raises its own types
        raise A4dError(f"{file.path}: {describe_read_error(error)}") from error
    if version != file.version:
        raise A4dError(f"{file.path}: it changed since the scan (size, modification time or ETag); scan it again")


@contextmanager
def _create_output(target: Path, source: InputFile) -> Iterator[IO[bytes]]:
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with target.open("xb") as output:
            yield output
            if source.kind in SHARD_KINDS:  # a sync for each of a million loose files would take hours
                output.flush()
                os.fsync(output.fileno())
    except Exception as error:  # each decompressor and file system raises its own types
        if isinstance(error, A4dError) and not isinstance(error, ImageError):
            raise
        raise A4dError(f"{source.path}: cannot copy it: {format_error(error)}") from error
