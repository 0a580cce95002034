"""Detector files on CLIP's architecture with seeded random weights, for machines with no network and no open_clip."""

from collections import OrderedDict
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from a4d.backends.onnx_runtime import open_session
from a4d.cores import count_available_cores
from a4d.image.arrays import Pixels
from a4d.image.resize import SIZE
from a4d.model.metadata import CLIP_METHODS, RESIDUAL_METHODS, Metadata
from a4d_calibrate.assemble import Calibration, EncoderConfig, write_detector
from a4d_calibrate.fitting import FEATURE_NAMES
from a4d_export.clip import PROMPTS
from a4d_export.graph.clip_encoder import HEAD_WIDTH, QUICK_GELU
from a4d_export.graph.encoder import ClipBranch, build_encoder
from a4d_export.graph.fp16 import lower_to_fp16
from a4d_export.weights_file import compute_graph_digest, load_residual_graph

PATCH, EMBEDDING = 32, 512


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.ln_1, self.ln_2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.attn = nn.MultiheadAttention(width, width // HEAD_WIDTH, batch_first=True)
        self.mlp = nn.Sequential(OrderedDict(c_fc=nn.Linear(width, 4 * width), c_proj=nn.Linear(4 * width, width)))

    def forward(self, x: Tensor) -> Tensor:
        normed = self.ln_1(x)
        x = x + self.attn(normed, normed, normed, need_weights=False)[0]
        hidden = self.mlp[0](self.ln_2(x))
        return x + self.mlp[1](hidden * torch.sigmoid(QUICK_GELU * hidden))


class RandomClip(nn.Module):
    """ViT-B/32 by default, with open_clip's names for its weights."""

    def __init__(self, width: int = 768, depth: int = 12) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.conv1 = nn.Conv2d(3, width, PATCH, PATCH, bias=False)
        self.class_embedding = nn.Parameter(torch.randn(width) / width**0.5)
        self.positional_embedding = nn.Parameter(torch.randn((SIZE // PATCH) ** 2 + 1, width) / width**0.5)
        self.ln_pre, self.ln_post = nn.LayerNorm(width), nn.LayerNorm(width)
        self.transformer = nn.ModuleDict({"resblocks": nn.Sequential(*(Block(width) for _ in range(depth)))})
        self.proj = nn.Parameter(torch.randn(width, EMBEDDING) / width**0.5)
        self.prompt_matrix = nn.functional.normalize(torch.randn(len(PROMPTS), EMBEDDING)).numpy()
        self.eval().requires_grad_(False)

    def forward(self, images: Tensor) -> Tensor:
        patches = self.conv1(images).flatten(2).transpose(1, 2)
        tokens = torch.cat([self.class_embedding.expand(len(images), 1, -1), patches], 1) + self.positional_embedding
        return self.ln_post(self.transformer["resblocks"](self.ln_pre(tokens))[:, 0]) @ self.proj

    def export_detector(self, method: str, clean: Pixels, output: Path) -> Metadata:
        """An FP16 file, calibrated on `clean`. It detects nothing by its CLIP branch."""
        weights = {name: value.numpy() for name, value in self.state_dict().items()}
        branch = ClipBranch(weights, self.prompt_matrix, method == "fused") if method in CLIP_METHODS else None
        residual = load_residual_graph()
        model = build_encoder(branch, residual if method in RESIDUAL_METHODS else None).model
        names = [output.name for output in model.graph.output if output.name in FEATURE_NAMES]
        features: list[np.ndarray] = open_session(model.SerializeToString(), count_available_cores()).run(
            names, {"image": clean}
        )
        lower_to_fp16(model)
        config = EncoderConfig("fp16", "squash", "random weights", PROMPTS, compute_graph_digest(residual))
        return write_detector(model, config, Calibration(dict(zip(names, features)), "cpu", "sample"), 0.05, output)
