"""The `info` command."""

import json
from argparse import Namespace

from a4d.cli.options import Subcommands, add_command, add_model_argument
from a4d.escaping import escape_unprintable
from a4d.model.metadata import read_metadata

INTERNAL_KEY_PREFIXES = ("reference_", "calibration_digests")


def register_command(subcommands: Subcommands) -> None:
    parser = add_command(subcommands, "info", run_info, extra="", example="a4d info --format json")
    add_model_argument(parser)
    parser.add_argument("--format", choices=("table", "json"), default="table", help="the output format")


def run_info(options: Namespace) -> int:
    """Describe a detector file."""
    metadata = read_metadata(options.model)
    if options.format == "json":
        stored = metadata.to_dict()
        print(json.dumps({key: value for key, value in stored.items() if not key.startswith(INTERNAL_KEY_PREFIXES)}))
    else:
        print(metadata.format_summary())
        for number, prompt in enumerate(metadata.prompts, 1):
            print(f"{f'prompt {number}':<16}{escape_unprintable(prompt)}")
    return 0
