"""The `export`, `compile` and `package` subcommands. Nothing heavy is imported until one runs."""

from argparse import Namespace
from importlib.util import find_spec
from pathlib import Path

from a4d.cli.options import (
    Subcommands,
    add_backend_option,
    add_command,
    add_device_option,
    add_false_alarm_option,
    add_model_argument,
    parse_positive_int,
)
from a4d.errors import A4dError, format_install_hint
from a4d.escaping import escape_unprintable
from a4d.image.resize import RESIZE_MODES
from a4d.model.false_alarm import DEFAULT_FALSE_ALARM
from a4d.model.metadata import CLIP_METHODS, METHODS, PRECISIONS
from a4d.storage import check_not_an_input
from a4d_calibrate.commands import add_suspect_options, print_result


def register(subcommands: Subcommands) -> None:
    example = "a4d export --method fused --precision int8 -o detector.onnx"
    parser = add_command(subcommands, "export", run_export, extra="calibrate", example=example)
    add_option = parser.add_argument
    add_option(
        "--clean", action="append", metavar="DIR", help="clean images; repeatable (default: the built-in calibration)"
    )
    add_option("--method", choices=METHODS, default="fused", help="CLIP, the residual network (fast), or both (fused)")
    add_option("--precision", choices=PRECISIONS, default="fp32", help="the encoder's number type")
    add_option("--clip", metavar="NAME", help="the CLIP model: B/32, B/16 or L/14 (default: B/32)")
    add_option("--prompts", type=Path, metavar="FILE", help="one prompt on each line (default: the paper's ten)")
    add_option("--resize", choices=RESIZE_MODES, default="squash", help="resize both sides, or crop the centre")
    add_option("--weights", type=Path, metavar="FILE", help="your own residual network (default: the bundled one)")
    add_option(
        "--false-alarm",
        type=float,
        default=DEFAULT_FALSE_ALARM,
        metavar="RATE",
        help="the fraction of clean images to flag",
    )
    add_suspect_options(parser)
    add_backend_option(parser)
    add_option("-o", "--output", type=Path, required=True, metavar="OUT.onnx", help="the file to write")

    example = "a4d compile --gpu sm89 -o detector.engine"
    parser = add_command(subcommands, "compile", run_compile, extra="tensorrt", example=example)
    add_model_argument(parser)
    add_option = parser.add_argument
    add_option("--gpu", metavar="smNN", help="a compute capability, such as sm89 (default: TensorRT's own choice)")
    add_device_option(parser)
    add_option("--max-batch", type=parse_positive_int, default=64, metavar="N", help="the largest batch")
    add_option("-o", "--output", type=Path, required=True, metavar="OUT.engine", help="the file to write")

    parser = add_command(subcommands, "package", run_package, extra="", example="a4d package --triton models/")
    add_model_argument(parser)
    add_false_alarm_option(parser)
    add_backend_option(parser)
    parser.add_argument("--triton", type=Path, required=True, metavar="DIR", help="the model repository to write into")


def run_package(options: Namespace) -> int:
    """Write a model repository for Triton Inference Server."""
    from a4d_export.triton import write_triton_repository

    directory = write_triton_repository(options.model, options.triton, options.backend, options.false_alarm)
    print(f"wrote {escape_unprintable(str(directory))}")
    return 0


def run_export(options: Namespace) -> int:
    """Create a detector file."""
    if options.method in CLIP_METHODS and not find_spec("open_clip"):
        raise A4dError(
            f"method {options.method!r} needs CLIP: {format_install_hint('export')}, or use --method fast, "
            "which needs only the calibrate extra"
        )
    from a4d_export import clip, exporter

    check_not_an_input(options.output, [options.prompts] if options.prompts else [])
    result = exporter.export(
        options.output,
        clean=options.clean or (),
        method=options.method,
        precision=options.precision,
        clip=options.clip,
        prompts=clip.read_prompts(options.prompts) if options.prompts else None,
        resize=options.resize,
        false_alarm=options.false_alarm,
        backend=options.backend,
        weights=options.weights,
        suspects=options.suspects,
    )
    print_result(options.output, result.metadata, result.notes)
    return 0


def run_compile(options: Namespace) -> int:
    """Compile a detector file into a TensorRT FP16 engine."""
    from a4d_export import engine

    engine.compile_engine(options.model, options.output, options.gpu, options.max_batch, options.device)
    print(f"wrote {escape_unprintable(str(options.output))} ({options.output.stat().st_size / 1e6:.1f} MB)")
    return 0
