"""Command-line options that several commands share."""

import argparse
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from a4d.backends import BACKENDS
from a4d.detector import Detector
from a4d.errors import A4dError
from a4d.model.bundled import BUNDLED_DETECTOR, is_detector_file
from a4d.scan import find_images

Subcommands = Any  # argparse keeps this class private
MODEL_HELP = "a detector file (default: the bundled detector)"


class HelpFormatter(argparse.RawDescriptionHelpFormatter):
    """Appends each option's default to its help, unless the help already states it."""

    def _get_help_string(self, action: argparse.Action) -> str:
        text = action.help or ""
        if not action.option_strings or action.required or "default" in text or action.default == argparse.SUPPRESS:
            return text
        default = "off" if action.default is False else "none" if action.default is None else "%(default)s"
        return f"{text} (default: {default})"


def add_command(
    subcommands: Subcommands, name: str, run: Callable[[argparse.Namespace], int], extra: str, example: str
) -> argparse.ArgumentParser:
    """Add a subcommand that the docstring of `run` describes. `extra` is the extra to install if an import fails."""
    parser = subcommands.add_parser(
        name, help=run.__doc__, description=run.__doc__, epilog=f"example:\n  {example}", formatter_class=HelpFormatter
    )
    parser.set_defaults(run=run, extra=extra)
    return parser


def parse_positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def add_model_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", nargs="?", type=Path, default=BUNDLED_DETECTOR, metavar="MODEL", help=MODEL_HELP)


def add_backend_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--backend", choices=["auto", *BACKENDS], default="auto", help="where inference runs; auto takes the fastest"
    )


def add_device_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", type=int, metavar="N", help="the index of the GPU (default: the current one)")


def add_false_alarm_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--false-alarm", type=float, metavar="RATE", help="the fraction of clean images to flag (default: the file's)"
    )


def add_detector_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `open_detector`. A command that adds `paths` calls `separate_model_argument`."""
    parser.add_argument("model", nargs="?", metavar="MODEL", help=MODEL_HELP)
    add_false_alarm_option(parser)
    add_backend_option(parser)
    add_device_option(parser)
    parser.add_argument(
        "--engine", type=Path, metavar="FILE", help="an engine from `a4d compile` (default: built on first use)"
    )
    parser.add_argument(
        "--threads", type=parse_positive_int, metavar="N", help="CPU threads (default: every available core)"
    )


def separate_model_argument(options: argparse.Namespace) -> None:
    """The first positional argument is MODEL only if it is a detector file. Otherwise it is the first PATH."""
    arguments = [*([] if options.model is None else [options.model]), *options.paths]
    has_model = bool(arguments) and is_detector_file(arguments[0])
    options.model, options.paths = Path(arguments[0]) if has_model else BUNDLED_DETECTOR, arguments[has_model:]


def open_detector(options: argparse.Namespace, **settings: Any) -> Detector:
    return Detector(
        options.model,
        options.backend,
        options.threads,
        device=options.device,
        engine=options.engine,
        false_alarm=options.false_alarm,
        **settings,
    )


def expand_paths(paths: Sequence[str]) -> list[str]:
    """Return the image files that `paths` name or contain, and report skipped files on standard error."""
    scan = find_images(paths)
    if scan.skipped_count:
        noun = "file that is not an image" if scan.skipped_count == 1 else "files that are not images"
        print(f"skipped {scan.skipped_count} {noun}", file=sys.stderr)
    if not scan.paths:
        raise A4dError(f"no images in {', '.join(paths)}" if paths else "give at least one image or directory")
    return scan.paths
