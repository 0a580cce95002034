"""Regenerates the bundled weights and calibration. `make residual` and `make builtin` run this."""

import argparse
import sys
from pathlib import Path

import torch

from a4d.cores import count_available_cores
from a4d.errors import A4dError
from a4d_export import builtin
from a4d_export.clip import CLIP_MODELS
from a4d_export.graph.residual import WEIGHTS_FILE, load_weights
from a4d_export.sources import list_sources
from a4d_export.tensors import retain_freed_memory
from a4d_export.training.loop import TrainingConfig, train_network

CLIP_IMAGE_STEP = 7  # CLIP is far slower than the residual network, so it encodes every seventh image


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m a4d_export", description=__doc__)
    parser.add_argument("task", choices=("train", "builtin"), help="train and calibrate, or only calibrate")
    parser.add_argument("--data", type=Path, required=True, help="the directory with the sources of sources.toml")
    parser.add_argument("--weights", type=Path, default=WEIGHTS_FILE, help="the file to write; default: the bundled")
    parser.add_argument("--work", type=Path, default=Path("build/training"), help="for patterns and checkpoints")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--rounds", type=int, default=TrainingConfig.rounds, help="of fresh training pairs")
    parser.add_argument("--clip", choices=CLIP_MODELS, help="with builtin: measure this CLIP model instead")
    options = parser.parse_args()
    retain_freed_memory()
    torch.set_num_threads(max(count_available_cores() // 2, 1))  # the other cores generate pairs
    images = [path for source in list_sources(options.data, "calibration") for path in source.paths]
    if options.task == "train":
        config = TrainingConfig(seed=options.seed, rounds=options.rounds)
        weights = train_network(list_sources(options.data, "training"), options.work / f"seed-{options.seed}", config)
        builtin.write_weights_file(options.weights, weights, images)
    elif options.clip:
        builtin.write_clip_features(options.clip, images[::CLIP_IMAGE_STEP])
    else:
        builtin.write_weights_file(options.weights, load_weights(options.weights), images)


if __name__ == "__main__":
    try:
        main()
    except A4dError as error:
        sys.exit(str(error))
