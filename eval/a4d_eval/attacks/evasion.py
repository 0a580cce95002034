"""Changes a finished attack by a few levels so that a detector passes it. None of this needs the victim model."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad, softplus

from a4d_eval.attacks.white_box import WhiteBoxDetector

LEVEL = 1 / 255
PASS_MARGIN = 0.05  # below the threshold, so that another backend's rounding does not undo a success
MOMENTUM = 0.75
TRANSFER_STEP_COUNT = 20
SMOOTHING_COUNTS = (1, 3, 8)  # passes of the 3×3 binomial filter


@dataclass(frozen=True)
class Bounds:
    """The lowest and highest value that each pixel may take."""

    lower: Tensor
    upper: Tensor

    @classmethod
    def from_radius(cls, images: Tensor, radius: float) -> "Bounds":
        return cls((images - radius).clamp(min=0), (images + radius).clamp(max=1))


def round_to_levels(images: Tensor) -> Tensor:
    return (images * 255).round_().div_(255)


def normalize_rms(gradient: Tensor) -> Tensor:
    rms = torch.linalg.vector_norm(gradient, dim=(1, 2, 3), keepdim=True) / math.sqrt(gradient[0].numel())
    return gradient / rms.clamp_min(1e-20)


def sum_excess_smoothly(excess: Tensor) -> Tensor:
    """Unlike their maximum, this has a gradient for every head that is near or above the threshold."""
    return softplus(excess).sum()


def sum_highest_excess(excess: Tensor) -> Tensor:
    return excess.amax(1).sum()


def descend_until_passed(
    detector: WhiteBoxDetector,
    start: Tensor,
    bounds: Bounds,
    step_count: int,
    step_size: float,
    compute_loss: Callable[[Tensor], Tensor] = sum_excess_smoothly,
) -> tuple[Tensor, Tensor]:
    """Run PGD with momentum and a cosine schedule. Return each image's best rounded iterate, and whether it passes.

    The gradient is taken at the rounded pixels, and the steps accumulate in unrounded ones.
    """
    best, best_excess = round_to_levels(start), torch.full((len(start),), torch.inf, device=start.device)
    active = torch.arange(len(start), device=start.device)
    images, velocity, lower, upper = start.clone(), torch.zeros_like(start), bounds.lower, bounds.upper
    for step in range(step_count + 1):
        excess = detector.compute_excess(rounded := round_to_levels(images).requires_grad_())
        highest = excess.detach().amax(1)
        improved = highest < best_excess[active]
        best[active[improved]], best_excess[active[improved]] = rounded.detach()[improved], highest[improved]
        if step == step_count or not (flagged := highest > -PASS_MARGIN).any():
            break
        velocity.mul_(MOMENTUM).add_(normalize_rms(torch.autograd.grad(compute_loss(excess), rounded)[0]))
        if not flagged.all():
            active, images, velocity, lower, upper = (x[flagged] for x in (active, images, velocity, lower, upper))
        schedule = 0.05 + 0.95 * math.cos(math.pi / 2 * step / step_count) ** 2
        images.sub_(velocity.sign(), alpha=step_size * schedule).clamp_(lower, upper)
    return best, best_excess <= -PASS_MARGIN


def evade_with_gradients(detector: WhiteBoxDetector, images: Tensor, radius: float, step_count: int) -> Tensor:
    """Lower a smooth sum of the heads from a zero start. Where that fails, lower the score from a random start."""
    descend = partial(descend_until_passed, detector, step_count=step_count, step_size=radius / 4)
    evaded, passed = descend(images, Bounds.from_radius(images, radius))
    if not passed.all():
        bounds = Bounds.from_radius(images[~passed], radius)
        start = torch.lerp(bounds.lower, bounds.upper, torch.rand_like(bounds.lower))
        restarted, restart_passed = descend(start, bounds, compute_loss=sum_highest_excess)
        evaded[(~passed).nonzero()[restart_passed, 0]] = restarted[restart_passed]
    return evaded


def _smooth(images: Tensor, pass_count: int = 1) -> Tensor:
    for _ in range(pass_count):
        padded = pad(images, (1, 1, 1, 1), "replicate")
        rows = padded[..., :-2, :] + 2 * padded[..., 1:-1, :] + padded[..., 2:, :]
        images = (rows[..., :-2] + 2 * rows[..., 1:-1] + rows[..., 2:]) / 16
    return images


def evade_by_transfer(images: Tensor, radius: float) -> Tensor:
    """Run PGD on a substitute detector, the log energy of the high-pass residual. It never queries the real one."""
    bounds, evaded = Bounds.from_radius(images, radius), images
    for step in range(TRANSFER_STEP_COUNT):
        residual = (evaded := evaded.detach().requires_grad_()) - _smooth(evaded)
        chroma = residual - residual.mean(1, keepdim=True)
        energy = (residual.square() + 3 * chroma.square()).mean(1, keepdim=True)
        gradient = torch.autograd.grad((_smooth(energy) + LEVEL**2).log().sum(), evaded)[0]
        step_size = radius / 2 * (1 - step / TRANSFER_STEP_COUNT)
        evaded = (evaded.detach() - step_size * gradient.sign()).clamp(bounds.lower, bounds.upper)
    return round_to_levels(evaded)


@torch.no_grad()
def evade_with_queries(detector: WhiteBoxDetector, images: Tensor, radius: float, query_count: int) -> Tensor:
    """Random search on the score alone: replace a shrinking rectangle by a denoised version, and keep improvements."""
    bounds = Bounds.from_radius(images, radius)
    smoothed = [_smooth(images, count) for count in SMOOTHING_COUNTS]
    chroma_smoothed = [each + (images - each).mean(1, keepdim=True) for each in smoothed]
    candidates = [round_to_levels(x.clamp(bounds.lower, bounds.upper)) for x in (images, *smoothed, *chroma_smoothed)]
    best, best_excess = images.clone(), torch.full((len(images),), torch.inf, device=images.device)
    for query in range(query_count):
        if not len(active := (best_excess > -PASS_MARGIN).nonzero()[:, 0]):
            break
        fraction = 1.0 if query < len(candidates) else 0.5 - 0.4 * query / query_count
        extents = [max(round(fraction * side), 1) for side in images.shape[2:]]
        starts = [int(torch.randint(side - extent + 1, ())) for side, extent in zip(images.shape[2:], extents)]
        rows, columns = (slice(start, start + extent) for start, extent in zip(starts, extents))
        proposal = best[active]
        proposal[..., rows, columns] = candidates[query % len(candidates)][active, :, rows, columns]
        excess = detector.compute_excess(proposal).amax(1)
        improved = excess < best_excess[active]
        best[active[improved]], best_excess[active[improved]] = proposal[improved], excess[improved]
    return best
