"""The small pretrained models whose gradients supply the training perturbations."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

# The evaluation's classifiers and its embedding encoder must never be listed here.
SURROGATES = (
    "resnet18.a1_in1k",
    "resnet18.tv_in1k",
    "efficientnet_b0.ra_in1k",
    "mobilenetv3_large_100.ra_in1k",
    "mobilenetv2_100.ra_in1k",
    "convnext_atto.d2_in1k",
    "deit_tiny_patch16_224.fb_in1k",
    "vit_tiny_patch16_224.augreg_in21k_ft_in1k",
)
INPUT_SIZE = 224


class Surrogate:
    """A frozen timm classifier that takes N×3×224×224 pixel values in [0, 255]."""

    def __init__(self, model: Any, device: torch.device) -> None:
        self._model = model.eval().requires_grad_(False).to(device)
        statistics = (model.pretrained_cfg[name] for name in ("mean", "std"))
        self._mean, self._std = (255 * torch.tensor(values, device=device).view(3, 1, 1) for values in statistics)

    def compute_logits(self, images: Tensor) -> Tensor:
        return self._model(self._normalize_pixels(images))

    def compute_embedding(self, images: Tensor) -> Tensor:
        return self._model.forward_head(self._model.forward_features(self._normalize_pixels(images)), pre_logits=True)

    def compute_early_features(self, images: Tensor) -> Tensor:
        """The flattened output of the second stage or block."""
        options = {"indices": [1], "stop_early": True, "intermediates_only": True}
        return self._model.forward_intermediates(self._normalize_pixels(images), **options)[0].flatten(1)

    @property
    def has_early_features(self) -> bool:
        return hasattr(self._model, "forward_intermediates")

    def _normalize_pixels(self, images: Tensor) -> Tensor:
        return (images - self._mean) / self._std


@cache
def load_surrogate(name: str, device: torch.device) -> Surrogate:
    import timm

    return Surrogate(timm.create_model(name, pretrained=True), device)
