"""The built-in calibration: the encoders' features for a set of public clean images. No image ships."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from a4d.backends.onnx_runtime import open_session
from a4d.cores import count_available_cores
from a4d.image.arrays import Pixels
from a4d.image.decode import read_native_frame
from a4d.image.resize import RESIZE_MODES, read_first_frame
from a4d.image.views import Preprocessing, read_first_view
from a4d.progress import track_progress
from a4d_calibrate.assemble import Calibration
from a4d_calibrate.head import Features
from a4d_export.arrays import save_arrays
from a4d_export.clip import load_vision_weights
from a4d_export.graph.encoder import ClipBranch, build_encoder
from a4d_export.graph.quantization import Ranges
from a4d_export.graph.ranges import measure_ranges
from a4d_export.graph.residual import Weights

# A branch's file holds "range.<layer>" for the INT8 scales; "float" and "int8", with a row of features for each
# distinct view; and for each resize mode, the row of each image. The residual network's are in its weights file.
CLIP_DATA_DIRECTORY = Path(__file__).with_name("builtin_data")
RANGE_IMAGE_COUNT = 48
RESIDUAL_COUNT = 4  # the residual network's rows hold `residuals`, then `kinds`
Arrays = dict[str, np.ndarray]


def get_clip_data_path(clip: str) -> Path:
    return CLIP_DATA_DIRECTORY / f"{clip}.npz"


def load_builtin_ranges(*paths: Path) -> Ranges:
    items = (item for path in paths for item in _load_arrays(path).items())
    return {key.removeprefix("range."): values for key, values in items if key.startswith("range.")}


def load_builtin_calibration(
    clip: str, prompt_matrix: np.ndarray | None, weights_file: Path | None, int8: bool, resize: str
) -> Calibration:
    """Whole embeddings are stored, so that they serve any prompts."""

    def load_rows(path: Path) -> np.ndarray:
        arrays = _load_arrays(path)
        return arrays["int8" if int8 else "float"][arrays[resize]].astype(np.float32)

    features: Features = {}
    if prompt_matrix is not None:
        features["similarities"] = load_rows(get_clip_data_path(clip)) @ prompt_matrix.T
    if weights_file:
        rows = load_rows(weights_file)
        # CLIP may have fewer rows, which then repeat. Its head's margin keeps it from setting any clean score.
        features = {name: np.resize(values, (len(rows), values.shape[1])) for name, values in features.items()}
        features |= {"residuals": rows[:, :RESIDUAL_COUNT], "kinds": rows[:, RESIDUAL_COUNT:]}
    return Calibration(features, "cpu", "built-in")


def write_weights_file(path: Path, weights: Weights, images: Sequence[Path]) -> None:
    """Save the residual network with its calibration on `images`, none of which it may have trained on."""
    features = _measure_branch(None, weights, ["residuals", "kinds"], list(render_images(images)))
    save_arrays(path, weights | features)


def write_clip_features(clip: str, images: Sequence[Path]) -> None:
    weights = load_vision_weights(clip)
    branch = ClipBranch(weights, np.ones((1, weights["proj"].shape[1])))
    readers = [partial(read_native_frame, path) for path in images]
    save_arrays(get_clip_data_path(clip), _measure_branch(branch, None, ["embedding"], readers))


def render_images(paths: Sequence[Path]) -> Iterator[Callable[[], Pixels]]:
    """Yield a reader for each image. About half are edited, so that every kind of image is represented."""
    from a4d_export.training import edits  # needs OpenCV

    def read_square(path: Path) -> Pixels:
        return read_first_frame(path)

    renditions: list[Callable[[Path], Pixels]] = [
        *[read_native_frame] * 7,
        lambda path: edits.dither_to_mode(read_native_frame(path)),
        *[read_square] * 3,
        lambda path: edits.compress_jpeg(read_square(path), 85),
        lambda path: edits.convert_to_grey(read_square(path)),
        lambda path: edits.convert_to_grey(read_native_frame(path)),
        lambda path: edits.make_thumbnail(read_native_frame(path), 64),
        lambda path: edits.make_thumbnail(read_native_frame(path), 32),
    ]
    rng = np.random.default_rng(0)
    for path in paths:
        yield partial(renditions[rng.integers(len(renditions))], path)


def _measure_branch(
    clip: ClipBranch | None, residual: Weights | None, outputs: list[str], readers: Sequence[Callable[[], Pixels]]
) -> Arrays:
    sample = np.stack([read_first_frame(read()) for read in readers[:: max(len(readers) // RANGE_IMAGE_COUNT, 1)]])
    ranges = measure_ranges(build_encoder(clip, residual), sample)
    models = {"float": build_encoder(clip, residual).model, "int8": build_encoder(clip, residual, ranges).model}
    sessions = {name: open_session(m.SerializeToString(), count_available_cores()) for name, m in models.items()}
    features: dict[str, list[np.ndarray]] = {name: [] for name in sessions}
    row_indices: dict[str, list[int]] = {mode: [] for mode in RESIZE_MODES}
    for read in track_progress(readers, len(readers), "encoding"):
        pixels, previous = read(), None
        for mode in RESIZE_MODES:
            view = read_first_view(
                pixels, Preprocessing(mode, crops=residual is not None, composites=False, resizer="fixed_point")
            ).pixels
            if previous is None or not np.array_equal(view, previous):  # a square image is the same in both modes
                for name, session in sessions.items():
                    features[name].append(np.hstack(session.run(outputs, {"image": view[None]}))[0])
            row_indices[mode].append(len(features["float"]) - 1)
            previous = view
    arrays = {f"range.{name}": values for name, values in ranges.items()}
    arrays |= {mode: np.array(indices, np.int32) for mode, indices in row_indices.items()}
    return arrays | {name: np.stack(rows).astype(np.float16) for name, rows in features.items()}


def _load_arrays(path: Path) -> Arrays:
    with np.load(path) as stored:
        return dict(stored)
