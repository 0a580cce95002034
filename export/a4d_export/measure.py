"""Measures the built-in calibration on the calibration sources: `python -m a4d_export.measure --data DIR`."""

import argparse
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from onnx import ModelProto

from a4d.backends.onnx_runtime import open_session
from a4d.cores import count_available_cores
from a4d.errors import A4dError
from a4d.image.arrays import Pixels
from a4d.image.resize import SIZE
from a4d_export.arrays import save_arrays
from a4d_export.builtin import RANGE_PREFIX, get_clip_data_path
from a4d_export.calibration_views import generate_calibration_views
from a4d_export.clip import CLIP_MODELS, load_vision_weights
from a4d_export.graph.encoder import ClipBranch, build_encoder
from a4d_export.graph.quantization import Ranges
from a4d_export.graph.ranges import measure_ranges
from a4d_export.network import ResidualNetwork
from a4d_export.network.onnx_export import export_network
from a4d_export.network.weights import load_network, to_weight_arrays
from a4d_export.sources import list_sources
from a4d_export.weights_file import WEIGHTS_FILE, read_weights_file

CLIP_IMAGE_COUNT = 400  # CLIP takes a hundred times as long as the residual network
CLIP_RANGE_IMAGE_COUNT, RESIDUAL_RANGE_IMAGE_COUNT = 48, 300


def write_weights_file(path: Path, network: ResidualNetwork, recipe: str, images: Sequence[Path]) -> None:
    """Save `network` with its exported graph and its built-in calibration.

    Args:
        path: The file to write, which `a4d export --weights` reads.
        network: The trained network.
        recipe: Its training configuration, as JSON.
        images: Clean images, none of which the network trained on.
    """
    graph = export_network(network)
    sample = generate_calibration_views(_select_evenly(images, RESIDUAL_RANGE_IMAGE_COUNT))
    arrays = to_weight_arrays(network) | _name_ranges(measure_ranges(build_encoder(None, graph), list(sample)))
    (logits,) = _encode_views(build_encoder(None, graph).model, generate_calibration_views(images), ["residuals"])
    serialized = np.frombuffer(graph.SerializeToString(), np.uint8)
    save_arrays(path, arrays | {"recipe": np.array(recipe), "graph": serialized, "clean_logits": logits})


def write_clip_features(clip: str, images: Sequence[Path]) -> None:
    """Replace the packaged data of the CLIP model `clip`, from CLIP_IMAGE_COUNT of `images`."""
    weights = load_vision_weights(clip)
    branch = ClipBranch(weights, np.ones((1, weights["proj"].shape[1])), has_consistency=True)
    views = [view[:SIZE].copy() for view in generate_calibration_views(_select_evenly(images, CLIP_IMAGE_COUNT))]
    ranges = measure_ranges(build_encoder(branch, None), views[:: max(len(views) // CLIP_RANGE_IMAGE_COUNT, 1)])
    arrays, names = _name_ranges(ranges), ["embedding", "consistency"]
    for prefix, layer_ranges in (("float", None), ("int8", ranges)):
        outputs = _encode_views(build_encoder(branch, None, layer_ranges).model, views, names)
        arrays |= {f"{prefix}.{name}": values.astype(np.float16) for name, values in zip(names, outputs)}
    save_arrays(get_clip_data_path(clip), arrays)


def _encode_views(model: ModelProto, views: Iterable[Pixels], names: list[str]) -> list[np.ndarray]:
    session = open_session(model.SerializeToString(), count_available_cores())
    return [np.concatenate(rows) for rows in zip(*(session.run(names, {"image": view[None]}) for view in views))]


def _select_evenly(images: Sequence[Path], count: int) -> list[Path]:
    return [images[index] for index in np.unique(np.linspace(0, len(images) - 1, count).astype(int))]


def _name_ranges(ranges: Ranges) -> dict[str, np.ndarray]:
    return {RANGE_PREFIX + name: values for name, values in ranges.items()}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m a4d_export.measure", description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the directory with the sources of sources.toml")
    parser.add_argument("--weights", type=Path, default=WEIGHTS_FILE, help="the file to update; default: the bundled")
    parser.add_argument("--clip", choices=CLIP_MODELS, help="measure this CLIP model instead of the residual network")
    options = parser.parse_args()
    images = [path for source in list_sources(options.data, "calibration") for path in source.paths]
    if options.clip:
        write_clip_features(options.clip, images)
    else:
        recipe = str(read_weights_file(options.weights, ["recipe"])["recipe"])
        write_weights_file(options.weights, load_network(options.weights), recipe, images)


if __name__ == "__main__":
    try:
        main()
    except A4dError as error:
        sys.exit(str(error))
