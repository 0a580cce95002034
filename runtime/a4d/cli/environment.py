"""Takes the default of each option from an environment variable: `--max-bytes` from `A4D_MAX_BYTES`."""

import os
from argparse import Action, ArgumentParser, ArgumentTypeError
from functools import partial
from typing import Any

BOOLEANS = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(("0", "false", "no", "off"), False)


def apply_environment_defaults(parser: ArgumentParser) -> None:
    """argparse converts a default only if it is used, so a variable's errors affect no other command."""
    for action in parser._actions:
        variable = f"A4D_{action.dest.upper()}"
        if action.dest != "help" and (text := os.environ.get(variable, "").strip()):
            convert = _parse_boolean if action.nargs == 0 else action.type or str
            action.default, action.type = text, partial(_convert_value, action, convert, variable)


def _convert_value(action: Action, convert: Any, variable: str, text: str) -> Any:
    try:
        value = convert(text)
        if action.choices and value not in action.choices:
            raise ArgumentTypeError(f"{text!r} is not one of {', '.join(action.choices)}")
    except (ArgumentTypeError, ValueError) as error:
        raise ArgumentTypeError(f"{variable}: {error}" if text is action.default else str(error)) from None
    return value


def _parse_boolean(text: str) -> bool:
    if text.lower() not in BOOLEANS:
        raise ArgumentTypeError(f"{text!r} is not one of {', '.join(BOOLEANS)}")
    return BOOLEANS[text.lower()]
