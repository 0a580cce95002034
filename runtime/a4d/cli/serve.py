"""The `serve` command."""

from argparse import ArgumentTypeError, Namespace
from dataclasses import fields

from a4d.cli.options import Subcommands, add_command, add_detector_arguments, open_detector, parse_positive_int
from a4d.image.limits import Limits
from a4d.server import DEFAULT_MAX_REQUESTS, UPLOAD_LIMITS

LIMIT_HELP = {
    "max_bytes": "the size of one request's body",
    "max_pixels": "the pixels in one frame",
    "max_frames": "the frames in one file",
    "max_total_pixels": "the pixels in all frames of one file",
    "max_aspect_ratio": "the longer side divided by the shorter",
}


def register_command(subcommands: Subcommands) -> None:
    parser = add_command(subcommands, "serve", run_serve, extra="serve", example="a4d serve --port 8224")
    add_detector_arguments(parser)
    add_option = parser.add_argument
    add_option("--host", default="127.0.0.1", help="the address to listen on; there is no authentication")
    add_option("--port", type=_parse_port, default=8224, help="the port to listen on; 0 takes a free one")
    add_option("--expose-scores", action="store_true", help="also return scores, which can guide an attacker's search")
    add_option(
        "--max-requests", type=parse_positive_int, default=DEFAULT_MAX_REQUESTS, metavar="N", help="uploads in progress"
    )
    for name, description in LIMIT_HELP.items():
        option, default = f"--{name.replace('_', '-')}", getattr(UPLOAD_LIMITS, name)
        add_option(option, type=parse_positive_int, default=default, metavar="N", help=f"the limit on {description}")


def run_serve(options: Namespace) -> int:
    """Score uploaded images over HTTP."""
    from a4d.server.app import create_app
    from a4d.server.runner import run_server

    limits = Limits(**{limit.name: getattr(options, limit.name) for limit in fields(Limits)})
    with open_detector(options, limits=limits) as detector:
        run_server(create_app(detector, options.expose_scores, options.max_requests), options.host, options.port)
    return 0


def _parse_port(text: str) -> int:
    if not text.isdecimal() or int(text) > 65535:
        raise ArgumentTypeError(f"{text!r} is not a port number from 0 to 65535")
    return int(text)
