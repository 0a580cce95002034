"""The `score` command."""

import sys
from argparse import ArgumentTypeError, Namespace
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout
from functools import partial
from pathlib import Path

from a4d.cli.options import (
    Subcommands,
    add_command,
    add_detector_arguments,
    open_detector,
    parse_positive_int,
    separate_model_argument,
)
from a4d.cli.output_formats import OUTPUT_FORMATS
from a4d.datasets.inputs import STDIN_PATH, InputFile, count_images, list_files
from a4d.datasets.manifest import Manifest, get_manifest_path, read_detector_checksum
from a4d.datasets.row_formats import list_csv_columns
from a4d.datasets.rows import Row
from a4d.datasets.score_log import Remainder, open_score_log
from a4d.datasets.scoring import score_files
from a4d.errors import A4dError
from a4d.model.bundled import BUNDLED_DETECTOR
from a4d.progress import track_progress
from a4d.scan import is_url
from a4d.storage import check_not_an_input

EXIT_UNSCORED, EXIT_FLAGGED = 1, 3
ScoreFiles = Callable[..., Iterator[Row]]  # takes the files and `skip_count`


def register_command(subcommands: Subcommands) -> None:
    parser = add_command(subcommands, "score", run_score, extra="ray", example="a4d score photos/ --format csv")
    add_detector_arguments(parser)
    parser.add_argument(
        "paths",
        nargs="*",
        metavar="PATH",
        help="images, videos, PDFs, shards (tar, zip, Parquet), directories, URLs, or - for an image on stdin",
    )
    parser.add_argument(
        "--format",
        choices=OUTPUT_FORMATS,
        help="the format of the rows (default: table; for -o, csv or jsonl by its name)",
    )
    parser.add_argument(
        "-o", "--output", type=parse_local_path, metavar="FILE", help="write every row to FILE (default: print them)"
    )
    parser.add_argument("--resume", action="store_true", help="continue the scan whose rows are in the -o file")
    parser.add_argument("--flagged-only", action="store_true", help="print only flagged images and errors")
    parser.add_argument(
        "--batch", type=parse_positive_int, metavar="N", help="images in a batch (default: 16, or a GPU's largest)"
    )
    parser.add_argument(
        "--frame-step", type=parse_positive_int, default=1, metavar="N", help="score every Nth frame of a video"
    )
    parser.add_argument("--explain", type=Path, metavar="DIR", help="write a heat map for each still image into DIR")
    parser.add_argument("--ray", action="store_true", help="distribute the scan over a Ray cluster")
    parser.add_argument("--fail-on-adversarial", action="store_true", help="exit with 3 if any image is flagged")


def parse_local_path(text: str) -> Path:
    if not text or text == STDIN_PATH or is_url(text):
        raise ArgumentTypeError(f"{text!r} is not a local path")
    return Path(text)


def list_input_files(paths: Sequence[str]) -> list[InputFile]:
    """Return the files that `paths` name or contain, and report those without images on standard error."""
    files = list_files(paths)
    if skipped_count := sum(not file.has_rows for file in files):
        noun = "file that is not an image" if skipped_count == 1 else "files that are not images"
        print(f"skipped {skipped_count} {noun}", file=sys.stderr)
    if skipped_count == len(files):
        raise A4dError(f"no images in {', '.join(paths)}" if paths else "give at least one image or directory")
    return files


def run_score(options: Namespace) -> int:
    """Score images, videos and data sets."""
    separate_model_argument(options)
    if options.resume and not options.output:
        raise A4dError("--resume needs -o FILE, the file that holds the earlier rows")
    if options.output and options.format == "table":
        raise A4dError("-o writes jsonl or csv; for a table, omit -o and redirect the output")
    files, stdout = list_input_files(options.paths), sys.stdout
    columns = list_csv_columns(files, has_figures=bool(options.explain))
    with ExitStack() as stack:
        score, false_alarm = stack.enter_context(_open_cluster(options, files) if options.ray else _open_local(options))
        remainder, log = Remainder(files), None
        if options.output:
            manifest = _build_manifest(options, files, false_alarm, columns)
            log = stack.enter_context(open_score_log(options.output, manifest, options.resume))
            remainder = log.remainder
        rows = track_progress(
            score(remainder.files, skip_count=remainder.skip_count), count_images(remainder.files), "scoring"
        )
        totals, row_format = remainder.totals, OUTPUT_FORMATS[options.format or "table"](columns)
        prints_rows = options.flagged_only or log is None
        if prints_rows and row_format.header:
            print(row_format.header, file=stdout)
        for row in log.write_rows(rows) if log else rows:
            totals.add_row(row)
            if prints_rows and not (options.flagged_only and row.is_clean):
                stdout.write(row_format.format_row(row) + "\n")
                stdout.flush()
    if not totals.scored_count + totals.error_count:
        raise A4dError(f"no images in {', '.join(options.paths)}")
    if log or options.flagged_only or count_images(files) != 1:
        print(totals.format_summary(false_alarm), file=sys.stderr)
    if totals.flagged_count and options.fail_on_adversarial:
        return EXIT_FLAGGED
    return EXIT_UNSCORED if totals.error_count else 0


@contextmanager
def _open_local(options: Namespace) -> Iterator[tuple[ScoreFiles, float]]:
    with open_detector(options, batch_size=options.batch) as detector:
        score = partial(score_files, detector, frame_step=options.frame_step, figure_directory=options.explain)
        yield score, detector.metadata.false_alarm


@contextmanager
def _open_cluster(options: Namespace, files: Sequence[InputFile]) -> Iterator[tuple[ScoreFiles, float]]:
    is_local = any(file.is_scored_as_video or file.path == STDIN_PATH for file in files)
    if options.explain or options.engine or options.device is not None or is_local:
        raise A4dError("--ray takes image files and shards only, and none of --explain, --engine and --device")
    from setproctitle import setproctitle

    from a4d.ray_scan import connect_to_cluster

    setproctitle("a4d score --ray")  # Ray records the command line, and fails on a file name that is not UTF-8
    with redirect_stdout(sys.stderr):  # Ray prints events, such as a worker failure, to stdout
        cluster = connect_to_cluster(
            options.model, options.backend, options.threads or 1, options.batch, options.false_alarm
        )
        yield cluster.score_files, cluster.false_alarm


def _build_manifest(options: Namespace, files: list[InputFile], false_alarm: float, columns: list[str]) -> Manifest:
    """List each file once, without the scan's own outputs, which may be inside a scanned directory."""
    outputs = [options.output, get_manifest_path(options.output)]
    is_own_output = outputs[1].exists() or not (options.output.exists() and options.output.stat().st_size)
    protected = [file.path for file in files if not is_url(file.path) and (file.has_rows or not is_own_output)]
    for output in outputs:
        check_not_an_input(output, [options.model, *protected])
    names = {output.name for output in outputs}
    resolved = {output.resolve() for output in outputs}
    inputs = {
        file.path: file
        for file in files
        if not (file.path.endswith(tuple(names)) and Path(file.path).resolve() in resolved)
    }
    row_format = options.format or ("csv" if options.output.suffix.lower() == ".csv" else "jsonl")
    return Manifest(
        detector=None if options.model == BUNDLED_DETECTOR else str(options.model.absolute()),
        detector_checksum=read_detector_checksum(options.model),
        false_alarm=false_alarm,
        frame_step=options.frame_step,
        row_format=row_format,
        columns=columns if row_format == "csv" else [],
        working_directory=str(Path.cwd()),
        arguments=options.paths,
        files=list(inputs.values()),
    )
