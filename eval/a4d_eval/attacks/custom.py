"""The attacks that torchattacks lacks: an achromatic one, and a patch."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from a4d_eval.attacks.job import AttackJob

PATCH_AREA = 0.05


def ascend_gradient_sign(
    job: AttackJob,
    compute_objective: Callable[[Tensor], Tensor],
    step_count: int,
    mask: Tensor | float = 1.0,
    channel_count: int = 3,
) -> Tensor:
    """PGD from a random start. With `channel_count=1`, R, G and B change equally."""
    delta = job.eps * (2 * torch.rand_like(job.images[:, :channel_count]) - 1)
    step_size = job.compute_step_size(step_count)
    for _ in range(step_count):
        objective = compute_objective((job.images + mask * delta.requires_grad_()).clamp(0, 1))
        delta = (delta.detach() + step_size * torch.autograd.grad(objective, delta)[0].sign()).clamp(-job.eps, job.eps)
        # Keep the pixels in range, where they have a gradient.
        bounded = (job.images + delta).clamp(0, 1) - job.images
        delta = bounded if channel_count == 3 else bounded.median(1, keepdim=True).values
    return (job.images + mask * delta).clamp(0, 1)


def _compute_classifier_loss(job: AttackJob, images: Tensor) -> Tensor:
    return (-1 if job.targeted else 1) * cross_entropy(job.model(images), job.labels)


def run_achromatic_pgd(job: AttackJob) -> Tensor:
    """PGD that changes R, G and B equally, so that a grey image stays grey."""
    return ascend_gradient_sign(job, partial(_compute_classifier_loss, job), job.budget.pgd_steps, channel_count=1)


def run_patch_attack(job: AttackJob) -> Tensor:
    """Any pixel values, inside one square at a random position."""
    size = job.images.shape[-1]
    side = round(size * PATCH_AREA**0.5)
    mask = torch.zeros_like(job.images)
    for image_mask, (top, left) in zip(mask, torch.randint(size - side + 1, (len(mask), 2))):
        image_mask[:, top : top + side, left : left + side] = 1
    return ascend_gradient_sign(job, partial(_compute_classifier_loss, job), job.budget.custom_steps, mask)
