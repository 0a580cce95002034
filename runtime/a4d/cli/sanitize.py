"""The `sanitize` command."""

import sys
from argparse import ArgumentTypeError, Namespace
from pathlib import Path

from a4d.cli.options import Subcommands, add_command, expand_paths
from a4d.escaping import escape_unprintable
from a4d.image.sanitize import DEFAULT_STRENGTH, MAX_STRENGTH, check_strength
from a4d.image.sanitized_files import sanitize_files
from a4d.progress import track_progress


def register_command(subcommands: Subcommands) -> None:
    parser = add_command(subcommands, "sanitize", run_sanitize, extra="", example="a4d sanitize uploads/ -o sanitized/")
    parser.add_argument("paths", nargs="+", metavar="PATH", help="images, or directories to search")
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="DIR", help="receives a PNG for each image")
    parser.add_argument(
        "--strength", type=_parse_strength, default=DEFAULT_STRENGTH, help=f"above 0 and at most {MAX_STRENGTH:g}"
    )
    parser.add_argument("--seed", type=_parse_seed, metavar="N", help="makes the output repeatable, for tests only")


def _parse_strength(text: str) -> float:
    try:
        check_strength(strength := float(text))
    except ValueError:
        raise ArgumentTypeError(f"{text!r} is not a number above 0 and at most {MAX_STRENGTH:g}") from None
    return strength


def _parse_seed(text: str) -> int:
    if not text.isdecimal():
        raise ArgumentTypeError(f"{text!r} is not a non-negative integer")
    return int(text)


def run_sanitize(options: Namespace) -> int:
    """Remove faint perturbations from images that passed. It does not remove strong attacks."""
    paths = expand_paths(options.paths)
    files = sanitize_files(paths, options.output, options.strength, seed=options.seed)
    written_count = error_count = 0
    for file in track_progress(files, len(paths), "sanitizing"):
        written_count += len(file.outputs)
        if file.error is not None:
            error_count += 1
            print(escape_unprintable(f"skipped {file.source}: {file.error}"), file=sys.stderr)
    print(escape_unprintable(f"wrote {written_count} PNG file{'s' * (written_count != 1)} to {options.output}"))
    return int(error_count > 0)
