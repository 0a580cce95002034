"""The `score` command."""

import sys
from argparse import Namespace
from collections.abc import Iterable, Iterator, Sequence
from contextlib import redirect_stdout
from itertools import groupby
from pathlib import Path
from typing import TextIO

from a4d.cli.options import (
    Subcommands,
    add_command,
    add_detector_arguments,
    expand_paths,
    open_detector,
    parse_positive_int,
    separate_model_argument,
)
from a4d.cli.output_formats import ROW_FORMATS, Row
from a4d.detector import Detector
from a4d.errors import A4dError, ImageError
from a4d.image.decode import Source, read_stream
from a4d.image.video import find_container
from a4d.progress import track_progress
from a4d.result import Result

EXIT_UNSCORED, EXIT_FLAGGED = 1, 3
STDIN_PATH = "-"


def register_command(subcommands: Subcommands) -> None:
    parser = add_command(subcommands, "score", run_score, extra="ray", example="a4d score photos/ --format csv")
    add_detector_arguments(parser)
    parser.add_argument(
        "paths", nargs="*", metavar="PATH", help="images, videos, directories to search, or - for an image on stdin"
    )
    parser.add_argument("--format", choices=ROW_FORMATS, default="table", help="the format of the output rows")
    parser.add_argument(
        "--batch", type=parse_positive_int, metavar="N", help="images in a batch (default: 16, or a GPU's largest)"
    )
    parser.add_argument(
        "--frame-step", type=parse_positive_int, default=1, metavar="N", help="score every Nth frame of a video"
    )
    parser.add_argument("--explain", type=Path, metavar="DIR", help="write a heat map for each still image into DIR")
    parser.add_argument("--ray", action="store_true", help="distribute the scan over a Ray cluster")
    parser.add_argument("--fail-on-adversarial", action="store_true", help="exit with 3 if any image is flagged")


def run_score(options: Namespace) -> int:
    """Score images and videos."""
    separate_model_argument(options)
    paths = expand_paths(options.paths)
    videos = {path for path in options.paths if path != STDIN_PATH and find_container(path)}
    if options.ray:
        if options.explain or options.engine or options.device is not None or videos or STDIN_PATH in paths:
            raise A4dError("--ray takes image files only, and none of --explain, --engine and --device")
        from setproctitle import setproctitle

        from a4d.ray_scan import score_on_ray

        setproctitle("a4d score --ray")  # Ray records the command line, and fails on a file name that is not UTF-8
        settings = options.backend, options.threads or 1, options.batch, options.false_alarm
        output = sys.stdout
        with redirect_stdout(sys.stderr):  # Ray prints events, such as a worker failure, to stdout
            rows = (Row(*pair) for pair in zip(paths, score_on_ray(options.model, paths, *settings), strict=True))
            return _print_rows(track_progress(rows, len(paths), "scoring"), options, output, has_frames=False)
    with open_detector(options, batch_size=options.batch) as detector:
        total = None if videos else len(paths)
        progress = track_progress(_generate_rows(detector, paths, videos, options), total, "scoring")
        return _print_rows(progress, options, sys.stdout, has_frames=bool(videos))


def _generate_rows(detector: Detector, paths: Sequence[str], videos: set[str], options: Namespace) -> Iterator[Row]:
    for is_video, group in groupby(paths, videos.__contains__):
        if is_video:
            for path in group:
                yield from _generate_video_rows(detector, path, options.frame_step)
            continue
        names = list(group)
        sources: list[Source] = [_read_stdin() if name == STDIN_PATH else name for name in names]
        for name, source, result in zip(names, sources, detector.score_many(sources), strict=True):
            if options.explain and result.error is None:
                from a4d.explain import write_explanation

                write_explanation(detector, source, name, options.explain)
            yield Row(name, result)


def _generate_video_rows(detector: Detector, path: str, frame_step: int) -> Iterator[Row]:
    try:
        for frame in detector.score_video(path, frame_step):
            yield Row(path, frame.result, frame.index, frame.timestamp)
    except ImageError as error:
        yield Row(path, Result(error=str(error)))


def _read_stdin() -> bytes:
    return read_stream(sys.stdin.buffer) if sys.stdin else b""


def _print_rows(rows: Iterable[Row], options: Namespace, output: TextIO, has_frames: bool) -> int:
    row_format = ROW_FORMATS[options.format](has_frames)
    if row_format.header:
        print(row_format.header, file=output)
    failed = flagged = False
    for row in rows:
        output.write(row_format.format_row(row) + "\n")
        output.flush()
        failed |= row.result.error is not None
        flagged |= row.result.error is None and row.result.adversarial
    return EXIT_FLAGGED if flagged and options.fail_on_adversarial else EXIT_UNSCORED if failed else 0
