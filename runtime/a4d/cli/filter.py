"""The `filter` command."""

import sys
from argparse import Namespace
from pathlib import Path

from a4d.cli.options import Subcommands, add_command
from a4d.cli.score import parse_local_path
from a4d.escaping import escape_unprintable


def register_command(subcommands: Subcommands) -> None:
    example = "a4d filter scores.jsonl -o filtered/ --decisions decisions.jsonl"
    parser = add_command(subcommands, "filter", run_filter, extra="datasets", example=example)
    parser.add_argument("scores", type=Path, metavar="SCORES", help="the file that `a4d score -o` wrote")
    parser.add_argument(
        "-o", "--output", type=parse_local_path, required=True, metavar="DIR", help="a new or empty directory"
    )
    parser.add_argument("--decisions", type=Path, metavar="FILE", help="the list that the review gallery saved")


def run_filter(options: Namespace) -> int:
    """Write a scanned data set again, without its flagged and unscored images."""
    from a4d.datasets.filtering import filter_dataset

    report = filter_dataset(options.scores, options.output, options.decisions)
    for note in report.notes:
        print(escape_unprintable(note), file=sys.stderr)
    print(escape_unprintable(f"wrote {options.output}: {report.format_summary()}"))
    return 0
