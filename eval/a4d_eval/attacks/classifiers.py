"""The models under attack. Each takes N×3×H×W in [0, 1] and returns logits."""

import copy
import pkgutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from sklearn.linear_model import LogisticRegression
from timm.data import ImageNetInfo
from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from a4d.errors import A4dError, format_error
from a4d.image.resize import SIZE
from a4d_eval.cache import compute_cached_in_chunks, compute_code_digest, compute_digest
from a4d_eval.datasets.layouts import Dataset
from a4d_export.tensors import DEVICE, select_compute_dtype, to_tensor

PAPER_CLASSIFIERS = {
    "Wide-ResNet": "wide_resnet50_2.racm_in1k",
    "ResNet34": "resnet34.a1_in1k",
    "DeiT-Small": "deit_small_patch16_224.fb_in1k",
    "ConvNeXt-Tiny": "convnext_tiny.fb_in1k",
}
PROBE_IMAGES_PER_CLASS = 100
CANDIDATE_INPUT_SIZES = (SIZE, 32, 28, 64, 96, 128, 256, 299, 384)
MAX_THUMBNAIL_SIZE = 96  # a timm model that was trained at or below this size is not run at 224 pixels


class Network(nn.Module):
    """A model behind the resize and normalization of a typical service. With `size=None` nothing is resized."""

    mean: torch.Tensor
    std: torch.Tensor

    def __init__(self, body: nn.Module, size: int | None, mean: Any = (0.0,), std: Any = (1.0,)) -> None:
        super().__init__()
        self.body, self.size, self.dtype = body, size, torch.float32
        self.antialias = True
        self.head: nn.Module = nn.Identity()
        self.register_buffer("mean", torch.tensor(mean).view(-1, 1, 1))
        self.register_buffer("std", torch.tensor(std).view(-1, 1, 1))

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        if self.size and images.shape[2:] != (self.size, self.size):
            images = nn.functional.interpolate(
                images, (self.size, self.size), mode="bilinear", antialias=self.antialias
            )
        normalized = (images - self.mean) / self.std
        if normalized.requires_grad:  # torchattacks calls .view on gradients, which may come back channels-last
            normalized.register_hook(torch.Tensor.contiguous)
        return self.head(self.body(normalized.to(self.dtype)).float())


@dataclass(frozen=True)
class Classifier:
    name: str
    network: Network
    has_labels: bool = False

    @property
    def is_timm_model(self) -> bool:
        return hasattr(self.network.body, "pretrained_cfg")

    @cached_property
    def fingerprint(self) -> str:
        weights = (tensor.float().cpu().numpy() for tensor in self.network.state_dict().values())
        code = compute_code_digest(Network), compute_code_digest(type(self.network.body))
        return compute_digest(self.name, self.network.size, self.network.antialias, code, *weights)

    @property
    def input_size(self) -> int:
        return self.network.size or SIZE

    @property
    def accepts_any_size(self) -> bool:
        return self.is_timm_model and not getattr(self.network.body, "pretrained_cfg", {}).get("fixed_input_size")

    def replace_resize(self, size: int | None, antialias: bool) -> "Classifier":
        """Return the same model behind another resize. The weights are shared."""
        network = copy.copy(self.network)
        network.size, network.antialias = size, antialias
        return replace(self, network=network)

    @cached_property
    def _low_precision_network(self) -> Network:
        network = copy.deepcopy(self.network)
        network.dtype = select_compute_dtype()
        network.body.to(network.dtype).to(memory_format=torch.channels_last)
        return network

    def get_network(self, low_precision: bool) -> Network:
        return (
            self._low_precision_network
            if low_precision and self.is_timm_model and select_compute_dtype() != torch.float32
            else self.network
        )

    def compute_logits(self, pixels: np.ndarray, low_precision: bool = False) -> np.ndarray:
        network = self.get_network(low_precision)

        @torch.no_grad()
        def compute_chunk(chunk: np.ndarray) -> dict[str, np.ndarray]:
            return {"logits": network(to_tensor(chunk)).cpu().numpy()}

        return compute_cached_in_chunks(compute_chunk, pixels, "logits", self.fingerprint, network.dtype)["logits"]

    def predict(self, pixels: np.ndarray) -> np.ndarray:
        return self.compute_logits(pixels).argmax(1)


def load_classifier(name: str, dataset: Dataset | None = None, size: int | None = None) -> Classifier:
    """A timm model, fitted to the dataset's classes if it has any, or a user's own `module:callable`.

    `size` is the side of its input. The default is 224, unless the model needs or was trained at a thumbnail's size.
    """
    if ":" in name and not name.startswith(("hf-hub:", "hf_hub:", "local-dir:")):
        network = _freeze(Network(_import_user_model(name), None))
        network.size = _find_input_size(name, network, (size,) if size else CANDIDATE_INPUT_SIZES)
        return Classifier(name, network)
    timm_name = {key.lower(): value for key, value in PAPER_CLASSIFIERS.items()}.get(name.lower(), name)
    title = {value: key for key, value in PAPER_CLASSIFIERS.items()}.get(timm_name, name)
    network = load_timm_network(timm_name, size)
    if dataset is None or not dataset.classes:
        return Classifier(title, network)
    wnids = list(ImageNetInfo().label_names())
    body: Any = network.body
    if set(dataset.classes) <= set(wnids) and body.num_classes == len(wnids):
        selection = np.eye(len(wnids))[[wnids.index(wnid) for wnid in dataset.classes]]
        network.head = _build_linear_layer(selection, np.zeros(len(selection)))
    else:
        body.reset_classifier(0)
        network.head = _fit_probe(Classifier(title, network), dataset)
    return Classifier(title, _freeze(network), has_labels=True)


def load_timm_network(name: str, size: int | None = None) -> Network:
    try:
        config = timm.get_pretrained_cfg(name) if timm.is_model(name) else None
        options: dict[str, Any] = {"img_size": size or SIZE} if config and config.fixed_input_size else {}
        body: Any = timm.create_model(name, pretrained=True, **options).eval()
    except Exception as error:  # an unknown name or a download failure, which has many types
        raise A4dError(f"cannot load the timm model {name!r}: {format_error(error)}") from error
    if isinstance(body, timm.models.ResNet):
        _fold_batch_norms(body)
    trained_size = body.pretrained_cfg["input_size"][-1]
    size = size or (trained_size if trained_size <= MAX_THUMBNAIL_SIZE else SIZE)
    return _freeze(Network(body, size, body.pretrained_cfg["mean"], body.pretrained_cfg["std"]))


def _import_user_model(name: str) -> nn.Module:
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        resolved = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise A4dError(f"cannot import the classifier {name!r}: {format_error(error)}") from error
    model = resolved if isinstance(resolved, nn.Module) else resolved()
    if not isinstance(model, nn.Module):
        raise A4dError(f"{name} must return a torch.nn.Module that takes Nx3xHxW in [0, 1] and returns logits")
    return model


def _find_input_size(name: str, network: Network, sizes: Sequence[int]) -> int:
    """Return the first of `sizes` at which the model gives one row of logits for each image."""
    causes = []
    for size in sizes:
        try:
            logits = network(torch.zeros(2, 3, size, size, device=DEVICE))
        except Exception as error:  # the user's model may raise any type
            causes.append(format_error(error))
            continue
        if logits.ndim == 2 and len(logits) == 2:
            return size
        causes.append(f"its output for 2 images has the shape {tuple(logits.shape)}")
    raise A4dError(
        f"{name} gives no logits for Nx3x{sizes[0]}x{sizes[0]} images ({causes[0]}); state its size with --input-size"
    )


def _freeze(network: Network) -> Network:
    return network.eval().requires_grad_(False).to(DEVICE)


def _fold_batch_norms(model: nn.Module) -> None:
    for parent in list(model.modules()):
        children = list(parent.named_children())
        for (conv_name, conv), (norm_name, norm) in zip(children, children[1:]):
            if type(conv) is nn.Conv2d and type(norm) is nn.BatchNorm2d:
                setattr(parent, conv_name, fuse_conv_bn_eval(conv, norm))
                setattr(parent, norm_name, nn.Identity())


def _build_linear_layer(weight: np.ndarray, bias: np.ndarray) -> nn.Linear:
    layer = nn.Linear(weight.shape[1], weight.shape[0])
    layer.load_state_dict({"weight": torch.tensor(weight), "bias": torch.tensor(bias)})
    return layer


def _fit_probe(features: Classifier, dataset: Dataset) -> nn.Linear:
    samples = dataset.select_train_samples(PROBE_IMAGES_PER_CLASS)
    labels = [sample.label for sample in samples]
    if missing := [name for label, name in enumerate(dataset.classes) if label not in labels]:
        raise A4dError(f"{dataset.name}: the class {missing[0]!r} has no readable training image")
    probe = LogisticRegression(max_iter=2000).fit(
        features.compute_logits(dataset.read_pixels(samples), low_precision=True), labels
    )
    if len(dataset.classes) == 2:  # scikit-learn keeps one logit for two classes
        return _build_linear_layer(
            np.vstack([-probe.coef_, probe.coef_]) / 2, np.r_[-probe.intercept_, probe.intercept_] / 2
        )
    return _build_linear_layer(probe.coef_, probe.intercept_)
