"""A detector file's score, recomputed in plain PyTorch and open_clip: for parity checks and adaptive attacks."""

import copy
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnx
import torch
from onnx import numpy_helper
from torch import Tensor, nn
from torch.nn.functional import avg_pool2d, conv2d, normalize

from a4d.image.crops import CROP_SIZE
from a4d.image.resize import SIZE
from a4d.model.metadata import Metadata
from a4d_calibrate.head import Head
from a4d_export.clip import embed_prompts, load_clip
from a4d_export.graph.clip_encoder import PIXEL_MEAN, PIXEL_STD
from a4d_export.graph.residual import (
    LAYERS,
    LOCAL_CONTRAST,
    RESIZED_TILE_COUNT,
    SIZE_CLASS_BOUNDS,
    SPREAD_CHANNEL_COUNT,
    SPREAD_CHANNELS,
    Weights,
    compute_weights_digest,
    load_weights,
)
from a4d_export.tensors import DEVICE
from a4d_export.training.network import compute_tile_logits

FORMAT_1_STRIDES = (2, 2, 2, 1, 1)
FORMAT_1_WINDOW = 3


class Reference(nn.Module):
    """Maps N×3×H×224 views in [0, 1] to scores.

    The head's parameters come from `metadata`. The residual network is the bundled one, or is read from `path` if the
    file holds another. `tower` and `prompt_matrix` replace OpenAI's CLIP; `dtype` is the tower's type.
    """

    def __init__(
        self,
        metadata: Metadata,
        dtype: torch.dtype = torch.float32,
        device: torch.device = DEVICE,
        tower: nn.Module | None = None,
        prompt_matrix: np.ndarray | None = None,
        path: Path | None = None,
    ) -> None:
        super().__init__()
        self.metadata, self.dtype = metadata, dtype

        def to_tensor(values: object) -> Tensor:
            return torch.tensor(values, dtype=torch.float32, device=device)

        head = Head.from_parameters(metadata.head_parameters)
        self.head = {name: to_tensor(values) for name, values in vars(head).items()}
        if metadata.has_clip:
            self.tower = copy.deepcopy(tower or load_clip(metadata.clip).visual).to(device, dtype)
            self.prompts = to_tensor(embed_prompts(metadata.clip, metadata.prompts) if tower is None else prompt_matrix)
            self.mean, self.std = (to_tensor(values).view(3, 1, 1) for values in (PIXEL_MEAN, PIXEL_STD))
        if metadata.has_residual:
            weights = load_weights()
            if path and metadata.residual_network != compute_weights_digest(weights):
                weights = _read_graph_weights(path, metadata)
            self.residual = {name: to_tensor(values) for name, values in weights.items()}

    def forward(self, views: Tensor) -> Tensor:
        return self.compute_heads(views).amax(1)

    def compute_heads(self, views: Tensor) -> Tensor:
        columns, offsets = [], self.head["offsets"]
        if self.metadata.has_clip:
            embedding = normalize(self.tower(((views[:, :, :SIZE] - self.mean) / self.std).to(self.dtype)).float())
            columns.append((embedding @ self.prompts.T - self.head["mean"]) / self.head["deviation"] @ self.head["pc1"])
        if not self.metadata.has_residual:
            return columns[0][:, None]
        if self.metadata.has_crops:
            residuals, kinds = map(torch.stack, zip(*(_pool_view(view * 255, self.residual) for view in views)))
            offsets = kinds @ offsets
        else:
            residuals = _compute_format_1_residuals(views * 255, self.residual)
        return (torch.column_stack([*columns, residuals]) - offsets) / self.head["scales"]


def _pool_view(view: Tensor, weights: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
    """Return the graph's `residuals` and `kinds` for one view."""
    tiles = view.unfold(1, CROP_SIZE, CROP_SIZE).unfold(2, CROP_SIZE, CROP_SIZE).permute(1, 2, 0, 3, 4).flatten(0, 1)
    is_crop = tiles[RESIZED_TILE_COUNT:].flatten(1).any(1)
    crop_count, (lower, upper) = int(is_crop.sum()), SIZE_CLASS_BOUNDS
    in_size_class = (lower < crop_count) & (crop_count < upper)
    logits = compute_tile_logits(tiles, weights)
    logits = torch.column_stack([logits[:, SPREAD_CHANNELS[in_size_class.argmax()]], logits[:, SPREAD_CHANNEL_COUNT:]])
    resized = logits[:RESIZED_TILE_COUNT]
    native = logits[RESIZED_TILE_COUNT:][is_crop] if crop_count else resized
    residuals = torch.cat([_pool_logits(resized), _pool_logits(native)])
    kinds = view.new_tensor(in_size_class)
    for probability in native[:, 2:].mean(0).sigmoid():
        kinds = torch.outer(kinds, torch.stack([1 - probability, probability])).flatten()
    return residuals, kinds


def _pool_logits(logits: Tensor) -> Tensor:
    spread, local = logits.T[:2]
    return torch.stack([spread.mean(), local.max() - LOCAL_CONTRAST * local.mean()])


def _compute_format_1_residuals(pixels: Tensor, weights: Mapping[str, Tensor]) -> Tensor:
    features = (conv2d(pixels, weights["0.weight"], stride=FORMAT_1_STRIDES[0]).square() + 1) ** 0.125 - 1
    for layer, stride in enumerate(FORMAT_1_STRIDES[1:], 1):
        maps = conv2d(features, weights[f"{layer}.weight"], weights[f"{layer}.bias"], stride)
        features = maps.relu()
    return torch.stack([maps[:, 0].mean((1, 2)), avg_pool2d(maps[:, 1], FORMAT_1_WINDOW, 1).amax((1, 2))], 1)


def _read_graph_weights(path: Path, metadata: Metadata) -> Weights:
    """Read the kernels and biases of the graph's convolutions, which are the residual network's, in layer order."""
    graph = onnx.load_model_from_string(path.read_bytes()).graph
    constants = {constant.name: constant for constant in graph.initializer}
    producers = {node.output[0]: node for node in graph.node}

    def read_constant(name: str) -> np.ndarray:
        if name in constants:
            return numpy_helper.to_array(constants[name]).astype(np.float32)
        integers, scales, _ = map(read_constant, producers[name].input)  # a DequantizeLinear
        return integers * scales.reshape(-1, 1, 1, 1)

    convolutions = [node for node in graph.node if node.op_type == "Conv"]
    layers = LAYERS if metadata.has_crops else range(len(FORMAT_1_STRIDES))
    return {
        f"{layer}.{part}": read_constant(name)
        for layer, node in zip(layers, convolutions, strict=True)
        for part, name in zip(("weight", "bias"), node.input[1:])
    }
