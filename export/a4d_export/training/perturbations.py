"""Perturbations from the gradients of surrogate models, each batch with a randomly drawn optimizer."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import conv2d, cosine_similarity, cross_entropy, interpolate, pad

from a4d_export.training.recipe import PatternRecipe
from a4d_export.training.sampling import choose_weighted, sample_log_uniform
from a4d_export.training.surrogates import INPUT_SIZE, Surrogate

INT8_MAX = 127
SIZE_RANGES = {"input": (INPUT_SIZE, INPUT_SIZE), "small": (32, 200), "large": (256, 1100)}


@dataclass(frozen=True)
class Optimization:
    """How one batch is perturbed. `eps` and `step_size` are in 8-bit levels."""

    image_size: int
    resize_mode: str
    antialias: bool
    loss: str
    other_image_as_target: bool  # for the feature losses
    update: str
    eps: float
    step_size: float
    step_count: int
    momentum: float
    random_start: bool
    gradient_blur: float  # the standard deviation in pixels; 0 disables it
    random_zoom: bool
    achromatic: bool  # the same change in R, G and B


def sample_optimization(rng: np.random.Generator, recipe: PatternRecipe) -> Optimization:
    resize_mode, update = choose_weighted(rng, recipe.resize_modes), choose_weighted(rng, recipe.updates)
    step_count = choose_weighted(rng, dict(recipe.step_counts))
    eps = 128.0 if rng.random() < recipe.unbounded else sample_log_uniform(rng, 1, 16)
    return Optimization(
        image_size=round(sample_log_uniform(rng, *SIZE_RANGES[choose_weighted(rng, recipe.sizes)])),
        resize_mode=resize_mode,
        antialias=resize_mode != "nearest" and rng.random() < recipe.antialias,
        loss=choose_weighted(rng, recipe.losses),
        other_image_as_target=rng.random() < recipe.other_image_as_target,
        update=update,
        eps=eps,
        step_size=eps * min(1.0, sample_log_uniform(rng, 1, 4) / step_count),
        step_count=step_count,
        momentum=float(rng.uniform(0.5, 1)) if rng.random() < recipe.momentum else 0.0,
        random_start=update == "sign" and step_count > 1 and rng.random() < recipe.random_start,
        gradient_blur=sample_log_uniform(rng, 0.6, 3.5) if rng.random() < recipe.gradient_blur else 0.0,
        random_zoom=rng.random() < recipe.random_zoom,
        achromatic=rng.random() < recipe.achromatic,
    )


def optimize_perturbations(
    images: Tensor, surrogate: Surrogate, settings: Optimization, rng: np.random.Generator
) -> Tensor:
    """Return one perturbation for each of the N×3×S×S `images`, in 8-bit levels and not yet rounded."""

    def resize_to_input(batch: Tensor) -> Tensor:
        if batch.shape[-1] == INPUT_SIZE:
            return batch
        return interpolate(batch, (INPUT_SIZE, INPUT_SIZE), mode=settings.resize_mode, antialias=settings.antialias)

    compute_objective = _build_objective(resize_to_input(images), surrogate, settings, rng)
    shape = (len(images), 1 if settings.achromatic else 3, *images.shape[2:])
    # The feature losses have no gradient at the clean image, so every start is at least slightly random.
    start = rng.uniform(-1, 1, shape).astype(np.float32) * (settings.eps if settings.random_start else 0.01)
    delta = torch.from_numpy(start).to(images.device)
    velocity, second_moment = torch.zeros_like(delta), torch.zeros_like(delta)
    for step in range(settings.step_count):
        inputs = resize_to_input((images + delta.requires_grad_()).clamp(0, 255))
        objective = compute_objective(_zoom_out(inputs, rng) if settings.random_zoom else inputs)
        gradient = _normalize_rms(_blur_gradient(torch.autograd.grad(objective, delta)[0], settings.gradient_blur))
        delta = delta.detach()
        if settings.update == "adam":  # with an L2 penalty, which removes the change where gradients are small
            gradient = gradient * 0.8**step - delta / settings.eps
            velocity = 0.9 * velocity + 0.1 * gradient
            second_moment += gradient.square()
            direction = velocity / (1 - 0.9 ** (step + 1)) / (second_moment / (step + 1) + 1e-12).sqrt()
        else:
            velocity = settings.momentum * velocity + gradient
            direction = velocity.sign() if settings.update == "sign" else _normalize_rms(velocity) / 4
        delta = (delta + settings.step_size * direction).clamp(-settings.eps, settings.eps)
    return delta.expand_as(images)


def quantize_perturbations(perturbations: Tensor) -> np.ndarray:
    """N×H×W×3 int8, each scaled to the full range. Training draws the amplitude."""
    peak = perturbations.abs().amax((1, 2, 3), keepdim=True).clamp_min(1e-12)
    return (perturbations / peak * INT8_MAX).round().to(torch.int8).permute(0, 2, 3, 1).contiguous().cpu().numpy()


def _build_objective(
    clean: Tensor, surrogate: Surrogate, settings: Optimization, rng: np.random.Generator
) -> Callable[[Tensor], Tensor]:
    if settings.loss in ("untargeted", "targeted"):
        logits = surrogate.compute_logits(clean)
        if settings.loss == "untargeted":
            return lambda images: cross_entropy(surrogate.compute_logits(images), logits.argmax(1))
        targets = torch.from_numpy(rng.integers(logits.shape[1], size=len(clean))).to(clean.device)
        return lambda images: -cross_entropy(surrogate.compute_logits(images), targets)
    early = settings.loss == "early_features" and surrogate.has_early_features
    encode = surrogate.compute_early_features if early else surrogate.compute_embedding
    features = encode(clean)
    if settings.other_image_as_target:
        return lambda images: cosine_similarity(encode(images), features.roll(1, 0)).sum()
    return lambda images: (encode(images) - features).square().sum()


def _zoom_out(images: Tensor, rng: np.random.Generator) -> Tensor:
    margin = int(rng.integers(0, 28))
    left, top = rng.integers(0, margin + 1, 2).tolist()
    return pad(interpolate(images, INPUT_SIZE - margin, mode="bilinear"), (left, margin - left, top, margin - top))


def _blur_gradient(gradient: Tensor, sigma: float) -> Tensor:
    if not sigma:
        return gradient
    radius = round(3 * sigma)
    kernel = torch.exp(-0.5 * (torch.arange(-radius, radius + 1, device=gradient.device) / sigma) ** 2)
    planes = gradient.flatten(0, 1)[:, None]
    for shape in ((1, 1, -1, 1), (1, 1, 1, -1)):
        planes = conv2d(planes, kernel.view(shape), padding="same")
    return planes.reshape(gradient.shape)


def _normalize_rms(values: Tensor) -> Tensor:
    values = values / values.abs().amax((1, 2, 3), keepdim=True).clamp_min(1e-30)  # squares would underflow
    return values / values.square().mean((1, 2, 3), keepdim=True).sqrt().clamp_min(1e-12)
