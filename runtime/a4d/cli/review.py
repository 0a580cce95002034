"""The `review` command."""

from argparse import Namespace
from pathlib import Path

from a4d.cli.options import Subcommands, add_command, parse_positive_int
from a4d.cli.score import parse_local_path
from a4d.datasets.scan_statistics import DEFAULT_ENTRY_LIMIT
from a4d.escaping import escape_unprintable


def register_command(subcommands: Subcommands) -> None:
    parser = add_command(
        subcommands, "review", run_review, extra="datasets", example="a4d review scores.jsonl -o review/"
    )
    parser.add_argument("scores", type=Path, metavar="SCORES", help="the JSON lines or CSV of `a4d score`")
    parser.add_argument(
        "-o", "--output", type=parse_local_path, required=True, metavar="DIR", help="a new or empty directory"
    )
    parser.add_argument(
        "--model", type=Path, metavar="FILE", help="the detector that locates each region (default: the scan's)"
    )
    parser.add_argument(
        "--limit",
        type=parse_positive_int,
        default=DEFAULT_ENTRY_LIMIT,
        metavar="N",
        help="show at most the N most suspicious images",
    )


def run_review(options: Namespace) -> int:
    """Write a gallery of a scan's flagged images, in which to mark those to keep."""
    from a4d.datasets.gallery import write_gallery

    totals = write_gallery(options.scores, options.output, options.model, options.limit)
    print(escape_unprintable(f"wrote {options.output / 'index.html'}: {totals.format_summary(None)}"))
    return 0
