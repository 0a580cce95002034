"""The `verify`, `attack`, `eval` and `bench` subcommands. Nothing heavy is imported until one runs."""

import re
import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from a4d.backends import BACKENDS, GPU_BACKENDS
from a4d.cli.options import (
    Subcommands,
    add_backend_option,
    add_command,
    add_detector_arguments,
    add_device_option,
    add_model_argument,
    expand_paths,
    open_detector,
    parse_positive_int,
    separate_model_argument,
)
from a4d.cores import count_available_cores
from a4d.errors import A4dError, BackendError, ImageError, format_install_hint
from a4d.escaping import escape_unprintable
from a4d.image.arrays import Pixels
from a4d.model.bundled import BUNDLED_DETECTOR
from a4d.pipeline.prefetch import load_batches
from a4d.progress import track_progress
from a4d_eval.budgets import BUDGETS

DEFAULT_ATTACKS = "fgsm,pgd,autoattack,cw,square,pgd-eps2,pgd-jpeg,patch,pgd-64,pgd-resized,pgd-grey"


def register(subcommands: Subcommands) -> None:
    for register_command in (_register_verify, _register_attack, _register_eval, _register_bench):
        register_command(subcommands)


def _register_verify(subcommands: Subcommands) -> None:
    parser = add_command(subcommands, "verify", run_verify, extra="eval", example="a4d verify --backend cpu")
    add_detector_arguments(parser)
    parser.add_argument("paths", nargs="*", metavar="PATH", help="images or directories (default: sample photos)")


def _register_attack(subcommands: Subcommands) -> None:
    example = "a4d attack photo.jpg --attack pgd --classifier ResNet34 -o attacked/"
    parser = add_command(subcommands, "attack", run_attack, extra="eval", example=example)
    add_option = parser.add_argument
    add_option("paths", nargs="+", metavar="PATH", help="images, or directories to search")
    add_option("--attack", required=True, metavar="NAME", help="the attack, such as fgsm, pgd, cw or patch")
    add_option("--classifier", required=True, metavar="NAME", help="a timm name, or module:callable")
    add_option(
        "--detector",
        type=Path,
        default=BUNDLED_DETECTOR,
        metavar="MODEL",
        help="the file that an adaptive attack evades (default: the bundled detector)",
    )
    add_option("--steps", type=parse_positive_int, metavar="N", help="steps or queries (default: the budget's)")
    add_option("--target", type=int, metavar="CLASS", help="the index of the class to reach (default: any wrong one)")
    add_option("--seed", type=int, default=0, help="the random seed")
    _add_attack_settings(parser)


def _register_eval(subcommands: Subcommands) -> None:
    parser = add_command(subcommands, "eval", run_eval, extra="eval", example="a4d eval --data photos/ -o report/")
    add_option = parser.add_argument
    add_option(
        "models",
        nargs="*",
        type=Path,
        default=[BUNDLED_DETECTOR],
        metavar="MODEL",
        help="detector files to compare (default: the bundled detector)",
    )
    add_option("--data", type=Path, required=True, metavar="DIR", help="clean images")
    add_option("--attacks", type=_parse_names, metavar="NAME,...", help=f"attacks, or all (default: {DEFAULT_ATTACKS})")
    add_option("--classifier", type=_parse_names, default="ResNet34", metavar="NAME,...", help="the models to attack")
    add_option("--attacked", type=Path, metavar="DIR", help="images attacked elsewhere")
    add_option("--adaptive", action="store_true", help="also run the three attackers who know the detector")
    add_option("--unrounded", action="store_true", help="also score attacks before rounding to 8 bits")
    add_option("--no-baselines", action="store_true", help="skip the other detectors")
    add_option("--no-edits", action="store_true", help="skip the false alarms after harmless edits")
    add_backend_option(parser)
    _add_attack_settings(parser)


def _register_bench(subcommands: Subcommands) -> None:
    parser = add_command(subcommands, "bench", run_bench, extra="eval", example="a4d bench --size 1920x1080")
    add_model_argument(parser)
    add_option = parser.add_argument
    add_option("--backend", choices=["auto", *BACKENDS], help="the backend to time (default: each one that works)")
    add_device_option(parser)
    add_option(
        "--size", type=_parse_sizes, default="1920x1080,500x375", metavar="WxH,...", help="the frame sizes to time"
    )
    add_option("--batch", type=_parse_batch_sizes, default="1,16", metavar="N,...", help="the batch sizes to time")
    add_option("--threads", type=parse_positive_int, default=count_available_cores(), metavar="N", help="CPU threads")
    add_option("--files", metavar="DIR", help="the images to time (default: synthetic JPEGs)")
    add_option("--beside", nargs="+", type=Path, default=[], metavar="MODEL", help="more files (default: none)")
    add_option("--peers", action="store_true", help="also time the paper's detector on stock runtimes; needs PyTorch")
    add_option("--rounds", type=parse_positive_int, default=10, metavar="N", help="timing rounds for each entry")
    add_option("-o", "--output", type=Path, default=Path("bench"), metavar="DIR", help="for the JSON and the plot")


def _add_attack_settings(parser: ArgumentParser) -> None:
    parser.add_argument("--eps", type=_parse_eps, default=8.0, help="the largest change, in 8-bit levels")
    parser.add_argument(
        "--input-size",
        type=parse_positive_int,
        metavar="N",
        help="the side of the classifier's input (default: detected)",
    )
    parser.add_argument("--budget", choices=BUDGETS, default="default", help="how many images and steps to use")
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="DIR", help="the directory to write to")


def _parse_batch_sizes(text: str) -> list[int]:
    return list(map(parse_positive_int, _parse_names(text)))


def _parse_sizes(text: str) -> list[tuple[int, int]]:
    matches = [re.fullmatch(r"([1-9]\d{0,3})\s*[x×]\s*([1-9]\d{0,3})", name.lower()) for name in _parse_names(text)]
    if not all(matches):
        raise ArgumentTypeError(f"{text!r} is not WIDTHxHEIGHT, such as 1920x1080, with sides up to 9999")
    return [(int(match[1]), int(match[2])) for match in matches if match]


def _parse_eps(text: str) -> float:
    if not 0.5 < (eps := float(text.removesuffix("/255"))) <= 255:
        raise ArgumentTypeError("specify it in 8-bit levels, from 1 to 255: 8 means 8/255")
    return eps


def _parse_names(text: str) -> list[str]:
    if not (names := list(dict.fromkeys(name.strip() for name in text.split(",") if name.strip()))):
        raise ArgumentTypeError("name at least one")
    return names


def run_verify(options: Namespace) -> int:
    """Compare a detector file with the same score in plain PyTorch."""
    from a4d_eval import verify as parity
    from a4d_eval.datasets import samples
    from a4d_eval.environment import format_report

    separate_model_argument(options)
    paths = expand_paths(options.paths) if options.paths else [str(path) for path in samples.list_sample_photos()]
    compared: list[str] = []

    def generate_batches() -> Iterator[Pixels]:
        names = iter(track_progress(paths, len(paths), "verifying"))
        for batch in load_batches(paths, detector.load_image, detector.batch_size, detector.threads):
            for item, path in zip(batch, names):
                if isinstance(item, ImageError):
                    print(escape_unprintable(f"skipped {path}: {item}"), file=sys.stderr)
                else:
                    compared.append(path)
                    yield item.view.pixels[None]

        if not compared:
            raise A4dError("none of the images could be read")

    try:
        with open_detector(options) as detector:
            result = parity.verify(detector, generate_batches())
    except BackendError as error:
        if options.backend in GPU_BACKENDS:
            print(
                format_report([f"FAILED on {options.backend}: {error}".replace(str(options.model.absolute()), "MODEL")])
            )
        raise
    print(summary := f"{'OK' if result.passed else 'MISMATCH'} on {detector.backend}: {result.format_summary()}")
    for index in np.flatnonzero(result.verdict_differs):
        print(escape_unprintable(f"verdict differs: {compared[index]}"))
    if detector.backend in GPU_BACKENDS:
        print(format_report([f"detector: {detector.metadata.method}, {detector.metadata.precision}", summary]))
    return int(not result.passed or len(compared) < len(paths))


def run_attack(options: Namespace) -> int:
    """Attack images, and write them as PNGs with a manifest."""
    from a4d_eval.attacks.files import MANIFEST, write_attacked_images
    from a4d_eval.attacks.registry import find_attack
    from a4d_export.tensors import retain_freed_memory

    retain_freed_memory()
    attack, budget = find_attack(options.attack), BUDGETS[options.budget]
    budget = attack.replace_step_count(budget, options.steps) if options.steps else budget
    settings = budget, options.eps, options.seed, options.detector, options.target, options.input_size
    rows = write_attacked_images(expand_paths(options.paths), attack, options.classifier, options.output, *settings)
    failed = [row for row in rows if row["status"] == "error"]
    for row in failed:
        print(escape_unprintable(f"skipped {row['source']}: {row['error']}"), file=sys.stderr)
    succeeded = sum(bool(row.get("success")) for row in rows)
    print(
        escape_unprintable(
            f"{succeeded} of {len(rows) - len(failed)} attacks succeeded; see {options.output / MANIFEST}"
        )
    )
    return int(bool(failed))


def run_eval(options: Namespace) -> int:
    """Measure detector files against attacks on your images, and write a report."""
    from a4d_eval import report
    from a4d_eval.attacks.registry import ADAPTIVE_ATTACKS, ATTACKS, find_attack
    from a4d_eval.datasets.layouts import load_dataset
    from a4d_eval.evaluation import EXTERNAL_ATTACK, Plan
    from a4d_export.tensors import retain_freed_memory

    attacks = [name.lower() for name in options.attacks or ([] if options.attacked else _parse_names(DEFAULT_ATTACKS))]
    attacks = list(ATTACKS) if attacks == ["all"] else attacks
    attacks += [name for name in ADAPTIVE_ATTACKS if options.adaptive and name not in attacks]
    for name in attacks:
        find_attack(name)
    if options.attacked and not options.attacked.is_dir():
        raise A4dError(f"{options.attacked}: not a directory")
    retain_freed_memory()
    distinct = len({model.name for model in options.models}) == len(options.models)
    plan = Plan(
        {model.name if distinct else str(model): model for model in options.models},
        load_dataset(options.data),
        options.classifier,
        attacks,
        BUDGETS[options.budget],
        options.eps,
        options.backend,
        baselines=not options.no_baselines,
        edits=not options.no_edits,
        unrounded=attacks if options.unrounded else (),
        external_attacks={EXTERNAL_ATTACK: options.attacked} if options.attacked else {},
        input_size=options.input_size,
    )
    print(report.format_summary(report.evaluate(plan, options.output)))
    print(escape_unprintable(f"wrote {options.output / 'report.html'} and report.json"))
    return 0


def run_bench(options: Namespace) -> int:
    """Time a detector file: from input to verdict, throughput, memory and cold start."""
    from a4d_eval.bench import output, run

    files = expand_paths([options.files]) if options.files else []
    settings = run.Settings(options.batch, options.threads, options.rounds, files, options.size, options.device)
    result = run.run_benchmark([options.model, *options.beside], options.backend, options.peers, settings)
    print(output.format_table(result))
    output.save_json(result, options.output / "bench.json")
    if has_plot := find_spec("matplotlib"):
        from a4d_eval.bench.plot import save_plot

        save_plot(result, options.output / "bench.png")
    suffix = " and bench.png" if has_plot else f"; for a plot, {format_install_hint('plot')}"
    print(escape_unprintable(f"wrote {options.output / 'bench.json'}{suffix}"))
    return 0
