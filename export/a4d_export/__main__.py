"""Trains the residual network and measures its built-in calibration. `make residual` runs this."""

import argparse
import sys
from pathlib import Path

import torch

from a4d.cores import count_available_cores
from a4d.errors import A4dError
from a4d_export.measure import write_weights_file
from a4d_export.sources import TRAINING_ROLES, list_sources
from a4d_export.tensors import retain_freed_memory
from a4d_export.training.loop import train_network
from a4d_export.training.recipe import Recipe
from a4d_export.weights_file import WEIGHTS_FILE


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m a4d_export", description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the directory that `make data` filled")
    parser.add_argument("--weights", type=Path, default=WEIGHTS_FILE, help="the file to write; default: the bundled")
    parser.add_argument("--work", type=Path, default=Path("build/training"), help="for caches, checkpoints and the log")
    parser.add_argument("--seed", type=int, default=Recipe.seed)
    parser.add_argument("--rounds", type=int, default=Recipe.rounds, help="each adds fresh training pairs")
    options = parser.parse_args()
    retain_freed_memory()
    torch.set_flush_denormal(True)
    torch.set_num_threads(max(count_available_cores() // 2, 1))  # the other cores generate pairs
    images = [path for source in list_sources(options.data, "calibration") for path in source.paths]
    recipe = Recipe(seed=options.seed, rounds=options.rounds)
    sources = {role: list_sources(options.data, role) for role in TRAINING_ROLES}
    network = train_network(sources, options.work / f"seed-{options.seed}", recipe)
    write_weights_file(options.weights, network, recipe.to_json(), images)


if __name__ == "__main__":
    try:
        main()
    except A4dError as error:
        sys.exit(str(error))
