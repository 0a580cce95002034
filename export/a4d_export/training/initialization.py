"""Prepares a network for training, and turns it back into plain layers afterwards."""

from itertools import product

import numpy as np
import torch
from scipy import fft
from torch import Tensor, nn
from torch.nn.utils import parametrize

from a4d_export.network.encoders import TileEncoder
from a4d_export.network.robust import RobustBranch
from a4d_export.network.sensitive import SensitiveBranch
from a4d_export.network.tiles import CELL_SIZE, CELL_VALUE_COUNT
from a4d_export.training.noise import OPPONENT_COLOURS

# The initial response to a change of one level. The robust branch starts out insensitive to it.
SENSITIVE_GAIN, ROBUST_GAIN = 3.0, 0.3
# Fixed filters that are zero where neighbouring pixels are equal, as in a palette image, or equal in chroma, as in a
# decoded JPEG. A perturbation leaves few such pixels.
ACROSS, DOWN, CHECKER = ((1, -1), (0, 0)), ((1, 0), (-1, 0)), ((1, -1), (-1, 1))
SAME_COLOUR, SAME_CHROMA = (44, 76, 128), (52, -128, 76)
EQUALITY_FILTERS = [
    np.pad(np.multiply.outer(taps, colour), ((corner, 2 - corner), (corner, 2 - corner), (0, 0))).ravel()
    for corner, (colour, taps) in zip((0, 2, 1, 2, 0, 1), product((SAME_COLOUR, SAME_CHROMA), (ACROSS, DOWN, CHECKER)))
]
BRIGHTNESS_FILTER = np.full(CELL_VALUE_COUNT, 2.0**-10)  # noise depends on brightness, and clipping removes it


class HighPassFilters(nn.Module):
    """A parametrization of a filter bank in a cosine basis that roughly whitens photos. `fixed` rows come last."""

    basis: Tensor
    fixed: Tensor

    def __init__(self, layer: nn.Linear, gain: float, fixed: list[np.ndarray]) -> None:
        super().__init__()
        cosines, rows = fft.dct(np.eye(CELL_SIZE), norm="ortho", axis=0), []
        for down, across, colour in product(range(CELL_SIZE), range(CELL_SIZE), range(3)):
            if down or across:
                scale = gain * (np.hypot(down, across) / CELL_SIZE) ** 0.7 * (1 if colour else 0.5)
                rows.append(
                    scale * np.einsum("y,x,c", cosines[down], cosines[across], OPPONENT_COLOURS[colour]).T.ravel()
                )
        self.register_buffer("basis", torch.tensor(np.array(rows), dtype=torch.float32))
        self.register_buffer("fixed", torch.tensor(np.array(fixed), dtype=torch.float32).view(-1, CELL_VALUE_COUNT))
        self.is_coarse, self.is_rounded = layer.in_features > CELL_VALUE_COUNT, False

    def forward(self, mixing: Tensor) -> Tensor:
        filters = mixing @ self.basis
        filters = torch.cat([_round_filters(filters) if self.is_rounded else filters, self.fixed])
        if not self.is_coarse:
            return filters
        # Each tap covers 2×2 pixels. The axes are then the cell's row and column, and the pixel's within the cell.
        taps = filters.view(-1, 2, 2, 1, 2, 2, 1, 3).expand(-1, 2, 2, 2, 2, 2, 2, 3)
        return taps.permute(0, 1, 4, 2, 3, 5, 6, 7).flatten(1) / 4

    def right_inverse(self, weight: Tensor) -> Tensor:
        """Return the initial mixing: one basis function for each filter, with a little of the others."""
        count, size = len(weight) - len(self.fixed), len(self.basis)
        return torch.eye(size)[torch.randperm(max(count, size))[:count] % size] + 0.01 * torch.randn(count, size)


def build_trainable_sensitive_branch() -> SensitiveBranch:
    branch = SensitiveBranch()
    _parametrize_filters(branch.screen, SENSITIVE_GAIN, [BRIGHTNESS_FILTER])
    _parametrize_filters(branch.detail, SENSITIVE_GAIN, [*EQUALITY_FILTERS, BRIGHTNESS_FILTER])
    return branch


def build_trainable_robust_branch() -> RobustBranch:
    branch = RobustBranch()
    _parametrize_filters(branch.encoder, ROBUST_GAIN, [])
    return branch


def _parametrize_filters(encoder: TileEncoder, gain: float, fixed: list[np.ndarray]) -> None:
    for layer, rows in ((encoder.fine_filters, fixed), (encoder.coarse_filters, [])):
        parametrize.register_parametrization(layer, "weight", HighPassFilters(layer, gain, rows), unsafe=True)


@torch.no_grad()
def standardize_layers(network: nn.Module, *inputs: object) -> None:
    """Shift and scale each hidden layer so that its outputs have zero mean and unit variance on `inputs`."""

    def standardize_layer(layer: nn.Linear, _: object, outputs: Tensor) -> Tensor:
        deviation, mean = torch.std_mean(outputs.flatten(0, -2), 0)
        deviation += 1e-3
        layer.weight.div_(deviation[:, None])
        layer.bias.sub_(mean).div_(deviation)
        return (outputs - mean) / deviation

    layers = [layer for layer in network.modules() if isinstance(layer, nn.Linear) and layer.bias is not None]
    hooks = [layer.register_forward_hook(standardize_layer) for layer in layers if layer.out_features > 1]
    network(*inputs)
    for hook in hooks:
        hook.remove()


@torch.no_grad()
def freeze_branch(trainable: nn.Module) -> nn.Module:
    """Return a copy with plain layers and rounded filters."""
    branch = type(trainable)().to(next(trainable.parameters()).device).requires_grad_(False)
    banks = [module for module in trainable.modules() if isinstance(module, HighPassFilters)]
    for bank in banks:
        bank.is_rounded = True
    for name, parameter in branch.named_parameters():
        layer, _, attribute = name.rpartition(".")
        parameter.copy_(getattr(trainable.get_submodule(layer), attribute))
    for bank in banks:
        bank.is_rounded = False
    return branch


def _round_filters(filters: Tensor) -> Tensor:
    """Round each filter to 8-bit integers times a power of two, with each channel still summing to zero.

    bfloat16 represents those weights and all pixel values exactly, so a backend that lowers precision by itself
    rounds nothing before the residuals are computed. Rounding the running sum keeps its last value at zero.
    """
    step = 2 ** (filters.abs().amax(1, keepdim=True) / 254).log2().ceil()
    sums = (filters / step).view(len(filters), -1, 3).cumsum(1).round()
    return sums.diff(dim=1, prepend=torch.zeros_like(sums[:, :1])).flatten(1) * step
