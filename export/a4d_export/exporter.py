"""Creates a detector file."""

from collections.abc import Iterable, Sequence, Sized
from pathlib import Path
from tempfile import TemporaryDirectory

from a4d.errors import A4dError
from a4d.image.decode import Source
from a4d.image.resize import RESIZE_MODES
from a4d.model.false_alarm import DEFAULT_FALSE_ALARM
from a4d.model.metadata import CLIP_METHODS, METHODS, PRECISIONS, RESIDUAL_METHODS
from a4d.storage import StrPath, check_not_an_input
from a4d_calibrate.assemble import EncoderConfig, write_detector
from a4d_calibrate.calibration import CalibrationResult, calibrate
from a4d_calibrate.clean_images import list_clean_images
from a4d_calibrate.suspects import SuspectPolicy
from a4d_export.builtin import get_clip_data_path, load_builtin_calibration, load_builtin_ranges
from a4d_export.clip import CLIP_MODELS, PROMPTS, embed_prompts, load_vision_weights, resolve_clip_name
from a4d_export.graph.encoder import ClipBranch, build_encoder
from a4d_export.graph.fp16 import lower_to_fp16
from a4d_export.weights_file import WEIGHTS_FILE, compute_graph_digest, load_residual_graph


def export(
    output: StrPath,
    *,
    clean: Iterable[Source] | StrPath = (),
    method: str = "fused",
    precision: str = "fp32",
    clip: str | None = None,
    prompts: Sequence[str] | None = None,
    resize: str = "squash",
    false_alarm: float = DEFAULT_FALSE_ALARM,
    backend: str = "auto",
    weights: StrPath | None = None,
    suspects: SuspectPolicy = "refuse",
) -> CalibrationResult:
    """Write a detector file.

    Args:
        output: The file to write.
        clean: Images to calibrate on, as `calibrate` takes them. The default is the built-in calibration.
        method: `fused`, `fast` or `paper`.
        precision: `fp32`, `fp16` or `int8`.
        clip: `B/32` (the default), `B/16` or `L/14`.
        prompts: CLIP prompts. The default is the paper's ten.
        resize: `squash` or `crop`.
        false_alarm: The fraction of clean images to flag.
        backend: The backend that runs the encoder on `clean`.
        weights: A residual network from `make residual`. The default is the bundled one.
        suspects: What to do with images of `clean` that look attacked, as for `calibrate`.

    Returns:
        The file's metadata, and notes on skipped or suspected calibration images.

    Raises:
        A4dError: An argument is invalid, CLIP cannot be loaded, or there are too few images for the rate.
    """
    for name, value, choices in (
        ("method", method, METHODS),
        ("precision", precision, PRECISIONS),
        ("resize", resize, RESIZE_MODES),
    ):
        if value not in choices:
            raise A4dError(f"{name}={value!r} is not one of {', '.join(choices)}")
    has_clip, has_residual = method in CLIP_METHODS, method in RESIDUAL_METHODS
    if not has_clip and (clip or prompts):
        raise A4dError(f"method {method!r} has no CLIP model and no prompts; omit --clip and --prompts")
    if not has_residual and weights:
        raise A4dError(f"method {method!r} has no residual network; omit --weights")
    weights_file = Path(weights or WEIGHTS_FILE) if has_residual else None
    check_not_an_input(output, [weights_file] if weights_file else [])
    config = EncoderConfig(
        precision,
        resize,
        resolve_clip_name(clip or CLIP_MODELS[0]) if has_clip else "",
        (prompts or PROMPTS) if has_clip else (),
        compute_graph_digest(load_residual_graph(weights_file)) if weights_file else "",
    )
    if isinstance(clean, Sized) and not isinstance(clean, str) and not len(clean):
        return _export_with_builtin_calibration(Path(output), config, weights_file, false_alarm)
    list_clean_images(clean, false_alarm, output)  # refuses too few images before the slow export
    with TemporaryDirectory() as directory:
        _export_with_builtin_calibration(
            draft := Path(directory, "draft.onnx"), config, weights_file, DEFAULT_FALSE_ALARM
        )
        return calibrate(draft, clean, output, false_alarm, backend, suspects=suspects)


def _export_with_builtin_calibration(
    output: Path, config: EncoderConfig, weights_file: Path | None, false_alarm: float
) -> CalibrationResult:
    int8 = config.precision == "int8"
    prompt_matrix = embed_prompts(config.clip, config.prompts) if config.clip else None
    calibration = load_builtin_calibration(config.clip, prompt_matrix, weights_file, int8)
    clip = None
    if prompt_matrix is not None:
        clip = ClipBranch(load_vision_weights(config.clip), prompt_matrix, "consistency" in calibration.features)
    data_files = filter(None, [get_clip_data_path(config.clip) if clip else None, weights_file])
    residual = load_residual_graph(weights_file) if weights_file else None
    model = build_encoder(clip, residual, load_builtin_ranges(*data_files) if int8 else None).model
    if config.precision == "fp16":
        lower_to_fp16(model)
    return CalibrationResult(write_detector(model, config, calibration, false_alarm, output))
