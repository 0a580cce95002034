"""The `calibrate` subcommand. Nothing heavy is imported until it runs."""

import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from pathlib import Path

from a4d.cli.options import Subcommands, add_backend_option, add_command, add_false_alarm_option, add_model_argument
from a4d.escaping import escape_unprintable
from a4d.model.metadata import Metadata


def register(subcommands: Subcommands) -> None:
    parser = add_command(
        subcommands, "calibrate", run_calibrate, extra="calibrate", example="a4d calibrate --clean photos/ -o own.onnx"
    )
    add_model_argument(parser)
    parser.add_argument(
        "--clean",
        action="append",
        required=True,
        metavar="DIR",
        help="clean images like those to be scored; repeatable",
    )
    add_false_alarm_option(parser)
    add_suspect_options(parser)
    add_backend_option(parser)
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="OUT.onnx", help="the file to write")


def add_suspect_options(parser: ArgumentParser) -> None:
    group = parser.add_mutually_exclusive_group()
    for policy, action in (("drop", "calibrate without"), ("keep", "calibrate on")):
        help_text = f"{action} the clean images that look attacked (default: refuse if they would set the threshold)"
        group.add_argument(f"--{policy}-suspects", dest="suspects", action="store_const", const=policy, help=help_text)
    parser.set_defaults(suspects="refuse")


def run_calibrate(options: Namespace) -> int:
    """Fit a detector file's threshold to your own clean images."""
    from a4d_calibrate import calibration

    result = calibration.calibrate(
        options.model, options.clean, options.output, options.false_alarm, options.backend, suspects=options.suspects
    )
    print_result(options.output, result.metadata, result.notes)
    return 0


def print_result(output: Path, metadata: Metadata, notes: Sequence[str]) -> None:
    for note in notes:
        print(escape_unprintable(note), file=sys.stderr)
    print(f"{'wrote':<16}{escape_unprintable(str(output))}\n{metadata.format_summary()}")
