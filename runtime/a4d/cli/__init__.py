"""The `a4d` command."""

import argparse
import importlib
import io
import logging
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from a4d import __version__
from a4d.errors import A4dError, format_error, format_install_hint
from a4d.escaping import escape_unprintable

EXIT_USAGE_ERROR, EXIT_INTERRUPTED, EXIT_BROKEN_PIPE = 2, 130, 141
COMMANDS = ("score", "sanitize", "review", "filter", "serve", "info", "drift")  # each is a module of this package


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    # A stream that the caller closed is None.
    sys.stdout, sys.stderr = (stream or Path(os.devnull).open("w") for stream in (sys.stdout, sys.stderr))  # noqa: SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    logging.basicConfig(format="%(name)s: %(levelname)s: %(message)s")
    parser = build_parser(arguments)
    options, remaining = parser.parse_known_args(arguments)
    # argparse matches [MODEL] [PATH...] only once, so paths that follow an option are left over.
    if remaining and (not hasattr(options, "paths") or any(word != "-" and word.startswith("-") for word in remaining)):
        parser.error(f"unrecognized arguments: {' '.join(remaining)}")
    if remaining:
        options.paths = [*options.paths, *remaining]
    try:
        status = options.run(options)
        sys.stdout.flush()
        return status
    except KeyboardInterrupt:
        return EXIT_INTERRUPTED
    except BrokenPipeError:
        os.dup2(
            os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno()
        )  # otherwise Python reports the error again at exit
        return EXIT_BROKEN_PIPE
    except ModuleNotFoundError as error:
        message = f"`a4d {options.command}` needs {error.name}; {format_install_hint(options.extra)}"
    except A4dError as error:
        message = str(error)
    except OSError as error:
        message = f"{error.filename}: {format_error(error)}" if error.filename else format_error(error)
    print(f"a4d: {escape_unprintable(message)}", file=sys.stderr)
    return EXIT_USAGE_ERROR


def build_parser(arguments: Sequence[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="a4d", description="Tell whether images carry adversarial perturbations.")
    parser.add_argument("--version", action="version", version=f"a4d {__version__}")
    subcommands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    # Importing only the named command's module keeps the start-up short.
    named = [name for name in COMMANDS if name in arguments[:1]]
    for name in named or COMMANDS:
        importlib.import_module(f"{__name__}.{name}").register_command(subcommands)
    if not named:
        from importlib.metadata import entry_points

        for entry in sorted(entry_points(group="a4d.commands"), key=lambda entry: entry.name not in arguments[:1]):
            entry.load()(subcommands)
            if arguments and arguments[0] in subcommands.choices:
                break
    return parser
