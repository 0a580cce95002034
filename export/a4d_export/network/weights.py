"""Converts between a `ResidualNetwork` and the arrays of a weights file."""

from pathlib import Path

import numpy as np
import torch

from a4d.errors import A4dError, format_error
from a4d_export.network.model import ResidualNetwork
from a4d_export.weights_file import WEIGHTS_FILE, read_weights_file


def load_network(path: Path = WEIGHTS_FILE) -> ResidualNetwork:
    """Return the network of a weights file, on the CPU and without gradients for its parameters."""
    network = ResidualNetwork().eval().requires_grad_(False)
    arrays = read_weights_file(path, list(network.state_dict()))
    try:
        network.load_state_dict({name: torch.from_numpy(arrays[name]) for name in network.state_dict()})
    except RuntimeError as error:
        raise A4dError(f"{path}: the weights belong to another architecture: {format_error(error)}") from error
    return network


def to_weight_arrays(network: ResidualNetwork) -> dict[str, np.ndarray]:
    return {name: values.cpu().numpy() for name, values in network.state_dict().items()}
