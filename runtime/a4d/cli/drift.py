"""The `drift` command."""

import sys
from argparse import Namespace
from pathlib import Path

from a4d.cli.options import (
    Subcommands,
    add_command,
    add_detector_arguments,
    open_detector,
    separate_model_argument,
)
from a4d.cli.score import list_input_files
from a4d.datasets.inputs import count_images
from a4d.datasets.scoring import score_files
from a4d.drift import measure_drift, read_scores
from a4d.errors import A4dError
from a4d.escaping import escape_unprintable
from a4d.model.false_alarm import override_false_alarm
from a4d.model.metadata import read_metadata
from a4d.progress import track_progress


def register_command(subcommands: Subcommands) -> None:
    parser = add_command(subcommands, "drift", run_drift, extra="", example="a4d drift --scores scores.jsonl")
    add_detector_arguments(parser)
    parser.add_argument("paths", nargs="*", metavar="PATH", help="recent images, or directories to search")
    parser.add_argument(
        "--scores", type=Path, metavar="FILE", help="the JSON lines or CSV of `a4d score` (default: score each PATH)"
    )


def run_drift(options: Namespace) -> int:
    """Test whether images still resemble the calibration set."""
    separate_model_argument(options)
    if bool(options.paths) == bool(options.scores):
        raise A4dError("give either images or --scores FILE")
    skipped_count = 0
    if options.scores:
        (p_values, skipped_count), metadata = read_scores(options.scores), read_metadata(options.model)
        if options.false_alarm is not None:
            metadata = override_false_alarm(options.model, metadata, options.false_alarm)
    else:
        files, p_values = list_input_files(options.paths), []
        with open_detector(options) as detector:
            for row in track_progress(score_files(detector, files), count_images(files), "scoring"):
                if row.result.error is None:
                    p_values.append(row.result.p_value)
                else:
                    skipped_count += 1
                    print(escape_unprintable(f"skipped {row.name}: {row.result.error}"), file=sys.stderr)
        metadata = detector.metadata
    drift = measure_drift(p_values, metadata, skipped_count)
    print(drift.format_summary())
    return int(drift.drifted or skipped_count > 0)
