"""The three attackers who have the detector file. Each knows more than the one before."""

import numpy as np
import torch
from torch import Tensor

from a4d.image.sanitize import DEFAULT_STRENGTH, WEIGHT_BITS, Resampling, sample_warp, sanitize
from a4d_eval.attacks.evasion import (
    LEVEL,
    Bounds,
    descend_until_passed,
    evade_with_gradients,
    normalize_rms,
    round_to_levels,
)
from a4d_eval.attacks.job import AttackJob
from a4d_eval.attacks.standard import run_pgd
from a4d_export.tensors import to_pixel_values, to_tensor
from a4d_export.training.edits import round_to_pixels

DETECTOR_STEPS_PER_ROUND = 10
DETECTOR_STEP_SIZE = 0.5 * LEVEL
SUCCESS_MARGIN = 0.3  # of the logits, so that another precision's rounding does not undo a success
SANITIZED_SUCCESS_MARGIN, SANITIZED_SUCCESS_COUNT = 1.0, 2  # the margin, and on how many consecutive random draws


def run_evasion(job: AttackJob) -> Tensor:
    """The first attacker has a finished PGD attack, and changes it by at most `evasion_levels` to pass."""
    assert job.detector is not None
    radius = job.budget.evasion_levels * LEVEL
    return evade_with_gradients(job.detector, round_to_levels(run_pgd(job)), radius, job.budget.adaptive_steps)


def run_adaptive_pgd(job: AttackJob) -> Tensor:
    """The second attacker also has the victim's gradients."""
    return _alternate_steps(job, through_sanitizer=False)


def run_adaptive_pgd_through_sanitizer(job: AttackJob) -> Tensor:
    """The third attacker also knows the sanitizer, though not the random numbers that it will draw."""
    return _alternate_steps(job, through_sanitizer=True)


def _alternate_steps(job: AttackJob, through_sanitizer: bool) -> Tensor:
    """Each round takes one step against the victim, and then steps against the detector until the image passes.

    A round that ends flagged is undone, and halves that image's step size. An image stops once its attack works.
    """
    assert job.detector is not None
    margin, required_count = (
        (SANITIZED_SUCCESS_MARGIN, SANITIZED_SUCCESS_COUNT) if through_sanitizer else (SUCCESS_MARGIN, 1)
    )
    bounds, images, velocity = Bounds.from_radius(job.images, job.eps), job.images.clone(), torch.zeros_like(job.images)
    step_sizes = torch.full_like(images[:, :1, :1, :1], max_step_size := max(job.eps / 4, LEVEL))
    success_counts, has_passed = torch.zeros_like(job.labels), torch.zeros_like(job.labels, dtype=torch.bool)
    active = torch.arange(len(images), device=images.device)
    for _ in range(max(job.budget.adaptive_steps // DETECTOR_STEPS_PER_ROUND, 1)):
        inputs = images[active].requires_grad_()
        margins = _compute_margins(job, sanitize_differentiably(inputs) if through_sanitizer else inputs, active)
        success_counts[active] = (success_counts[active] + 1) * ((margins > margin) & has_passed[active])
        if not (unfinished := success_counts[active] < required_count).any():
            break
        velocity[active] = 0.5 * velocity[active] + normalize_rms(torch.autograd.grad(margins.sum(), inputs)[0])
        active = active[unfinished]
        active_bounds = Bounds(bounds.lower[active], bounds.upper[active])
        stepped = images[active] + step_sizes[active] * normalize_rms(velocity[active])
        stepped = stepped.clamp(active_bounds.lower, active_bounds.upper)
        evaded, passed = descend_until_passed(
            job.detector, stepped, active_bounds, DETECTOR_STEPS_PER_ROUND, DETECTOR_STEP_SIZE
        )
        accepted = passed | ~has_passed[active]
        images[active[accepted]] = evaded[accepted]
        has_passed[active] |= passed
        factors = torch.where(passed, 1.25, 0.5).view(-1, 1, 1, 1)
        step_sizes[active] = (step_sizes[active] * factors).clamp(LEVEL / 2, max_step_size)
    return images


def _compute_margins(job: AttackJob, images: Tensor, indices: Tensor) -> Tensor:
    """Return by how many logits each attack has succeeded, which is negative where it has not."""
    logits, labels = job.model(images), job.labels[indices, None]
    margins = logits.scatter(1, labels, -torch.inf).amax(1) - logits.gather(1, labels)[:, 0]
    return -margins if job.targeted else margins


def sanitize_differentiably(images: Tensor) -> Tensor:
    """Sanitize with a new random draw. The gradient is the warp's, as if the other steps were the identity."""
    seed = int(torch.randint(2**31, ()))
    exact = np.stack([sanitize(pixels, seed=seed) for pixels in round_to_pixels(to_pixel_values(images))])
    rows, columns = sample_warp(images.shape[2], images.shape[3], DEFAULT_STRENGTH, np.random.default_rng(seed))
    warped = _resample_last_axis(_resample_last_axis(images, columns).mT, rows).mT
    return to_tensor(exact) + (warped - warped.detach())


def _resample_last_axis(images: Tensor, resampling: Resampling) -> Tensor:
    weights = images.new_tensor(resampling.next_weights / 2**WEIGHT_BITS)
    return torch.lerp(images[..., resampling.indices], images[..., resampling.next_indices], weights)
