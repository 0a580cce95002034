"""The `serve` command."""

from argparse import ArgumentTypeError, Namespace
from dataclasses import fields

from a4d.cli.environment import apply_environment_defaults
from a4d.cli.options import Subcommands, add_command, add_detector_arguments, open_detector, parse_positive_int
from a4d.image.limits import Limits
from a4d.server import API_KEY_VARIABLE, DEFAULT_MAX_IMAGES, DEFAULT_MAX_REQUESTS, UPLOAD_LIMITS

LIMIT_HELP = {
    "max_bytes": "the size of one request's body",
    "max_pixels": "the pixels in one frame",
    "max_frames": "the frames in one file, or the pages and images in one PDF",
    "max_total_pixels": "the pixels in all frames of one file",
    "max_aspect_ratio": "the longer side divided by the shorter",
    "max_pdf_seconds": "the time to parse and render one PDF",
}


def register_command(subcommands: Subcommands) -> None:
    parser = add_command(subcommands, "serve", run_serve, extra="serve", example="a4d serve --port 8224")
    add_detector_arguments(parser)
    add_option = parser.add_argument
    add_option(
        "--host", default="127.0.0.1", help=f"the address to listen on; beyond loopback it needs {API_KEY_VARIABLE}"
    )
    add_option("--port", type=_parse_port, default=8224, help="the port to listen on; 0 takes a free one")
    add_option("--allow-unauthenticated", action="store_true", help="listen beyond loopback without an API key")
    add_option(
        "--block-rate",
        type=float,
        metavar="RATE",
        help="block a flagged image only at this stricter rate, and sanitize the others (default: block all)",
    )
    add_option("--sanitize-all", action="store_true", help="also sanitize the images that were not flagged")
    add_option("--allow-unscored", action="store_true", help="let remote URLs, file ids and unknown parts pass")
    add_option(
        "--max-images", type=parse_positive_int, default=DEFAULT_MAX_IMAGES, metavar="N", help="in one chat request"
    )
    add_option("--expose-scores", action="store_true", help="also return scores, which can guide an attacker's search")
    add_option(
        "--max-requests", type=parse_positive_int, default=DEFAULT_MAX_REQUESTS, metavar="N", help="uploads in progress"
    )
    for name, description in LIMIT_HELP.items():
        option, default = f"--{name.replace('_', '-')}", getattr(UPLOAD_LIMITS, name)
        add_option(option, type=parse_positive_int, default=default, metavar="N", help=f"the limit on {description}")
    parser.epilog = f"{parser.epilog}\n\nEach option can also be a variable: A4D_MAX_BYTES for --max-bytes, and so on."
    apply_environment_defaults(parser)


def run_serve(options: Namespace) -> int:
    """Score uploaded images and guard chat requests over HTTP."""
    from a4d.guard import Policy
    from a4d.server.app import create_app
    from a4d.server.runner import run_server

    limits = Limits(**{limit.name: getattr(options, limit.name) for limit in fields(Limits)})
    policy = Policy(**{field.name: getattr(options, field.name) for field in fields(Policy)})
    with open_detector(options, limits=limits) as detector:
        app = create_app(detector, options.expose_scores, options.max_requests, policy=policy)
        run_server(app, options.host, options.port, options.allow_unauthenticated)
    return 0


def _parse_port(text: str) -> int:
    if not text.isdecimal() or int(text) > 65535:
        raise ArgumentTypeError(f"{text!r} is not a port number from 0 to 65535")
    return int(text)
