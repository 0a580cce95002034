"""A detector file's score, recomputed in plain PyTorch and open_clip: for parity checks and adaptive attacks."""

import copy
from pathlib import Path

import numpy as np
import onnx
import torch
from onnx import numpy_helper
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.functional import interpolate, normalize

from a4d.errors import A4dError
from a4d.image.resize import SIZE
from a4d.model.metadata import FORMAT_VERSION, Metadata
from a4d_calibrate.head import Head
from a4d_export.clip import embed_prompts, load_clip
from a4d_export.graph.clip_encoder import PIXEL_MEAN, PIXEL_STD
from a4d_export.graph.consistency import count_reduced_patches
from a4d_export.network import ResidualNetwork
from a4d_export.network.convolutional import ConvolutionalNetwork
from a4d_export.network.weights import load_network
from a4d_export.tensors import DEVICE
from a4d_export.weights_file import compute_graph_digest, load_residual_graph


class Reference(nn.Module):
    """Maps N×3×H×224 views in [0, 1] to scores, with gradients.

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
        if metadata.format_version != FORMAT_VERSION:
            raise A4dError(
                f"format_version={metadata.format_version} has no PyTorch reference, which needs {FORMAT_VERSION}; "
                "make a new file with `a4d export`"
            )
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
            is_bundled = metadata.residual_network == compute_graph_digest(load_residual_graph())
            self.residual = (_read_graph_network(path) if path and not is_bundled else load_network()).to(device)

    def forward(self, views: Tensor) -> Tensor:
        return self.compute_heads(views).amax(1)

    def compute_heads(self, views: Tensor) -> Tensor:
        if not self.metadata.has_residual:
            return self._compute_clip_values(views, has_consistency=False)
        logits = self.residual(views.permute(0, 2, 3, 1) * 255).heads
        if not self.metadata.has_clip:
            return logits
        values = self._compute_clip_values(views, "consistency" in self.metadata.heads)
        heads = (values - self.head["offsets"]) / self.head["scales"]
        if len(self.head["ceiling"]):  # The gradient passes the ceiling, which would otherwise mask it from an attack.
            heads = heads - (heads - self.head["ceiling"]).relu().detach()
        return torch.cat([heads, logits], 1)

    def _compute_clip_values(self, views: Tensor, has_consistency: bool) -> Tensor:
        """Return the paper's score and optionally the consistency, as columns."""
        embedding = self._embed_images(images := views[:, :, :SIZE])
        columns = [(embedding @ self.prompts.T - self.head["mean"]) / self.head["deviation"] @ self.head["pc1"]]
        if has_consistency:
            columns.append(1 - (embedding * self._embed_reduced_images(images)).sum(1))
        return torch.stack(columns, 1)

    def _embed_reduced_images(self, images: Tensor) -> Tensor:
        patch_size = self.tower.get_parameter("conv1.weight").shape[-1]
        count, positions = count_reduced_patches(patch_size), self.tower.get_parameter("positional_embedding")
        grid = positions[1:].float().T.unflatten(1, (SIZE // patch_size, -1))
        grid = interpolate(grid[None], count, mode="bicubic", antialias=True)[0].flatten(1).T
        reduced = interpolate(images, count * patch_size, mode="bilinear", antialias=True)
        return self._embed_images(reduced, positional_embedding=torch.cat([positions[:1], grid.to(self.dtype)]))

    def _embed_images(self, images: Tensor, **parameters: Tensor) -> Tensor:
        """`parameters` replace those of the tower."""
        normalized = ((images - self.mean) / self.std).to(self.dtype)
        embedding = functional_call(self.tower, parameters, normalized) if parameters else self.tower(normalized)
        return normalize(embedding.float())


def _read_graph_network(path: Path) -> nn.Module:
    """Read the residual network of a detector file, whose constants have the names of the exported module's."""
    graph = onnx.load_model_from_string(path.read_bytes()).graph
    constants = {constant.name: constant for constant in graph.initializer}
    producers = {node.output[0]: node for node in graph.node}

    def read_constant(name: str) -> np.ndarray:
        if name in constants:
            return numpy_helper.to_array(constants[name]).astype(np.float32)
        integers, scales, _ = map(read_constant, producers[name].input)  # a DequantizeLinear
        return integers * scales.reshape(-1, 1, 1, 1)

    network = ConvolutionalNetwork(ResidualNetwork()).eval().requires_grad_(False)
    # The graph omits the dense layers that its convolutions replace.
    names = network.state_dict().keys() & (constants.keys() | producers.keys())
    network.load_state_dict({name: torch.from_numpy(read_constant(name)) for name in names}, strict=False)
    return network
