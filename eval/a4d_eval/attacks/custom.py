"""The attacks that torchattacks lacks: achromatic, on an embedding, in a patch, and against the detector itself."""

from collections.abc import Callable
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity, cross_entropy

from a4d_eval.attacks.classifiers import Classifier, load_timm_network
from a4d_eval.attacks.job import AttackJob

EMBEDDING_ENCODER = "vit_small_patch14_dinov2.lvd142m"
MOVED_COSINE = 0.5
PATCH_AREA = 0.05
PGD_STEPS = 10


def _ascend_gradient_sign(
    job: AttackJob,
    compute_objective: Callable[[Tensor], Tensor],
    step_count: int,
    step_size: float,
    mask: Tensor | float = 1.0,
    channel_count: int = 3,
) -> Tensor:
    """PGD from a random start. With `channel_count=1`, R, G and B change equally."""
    delta = job.eps * (2 * torch.rand_like(job.images[:, :channel_count]) - 1)
    for _ in range(step_count):
        objective = compute_objective((job.images + mask * delta.requires_grad_()).clamp(0, 1))
        delta = (delta.detach() + step_size * torch.autograd.grad(objective, delta)[0].sign()).clamp(-job.eps, job.eps)
        # Keep the pixels in range, where they have a gradient.
        bounded = (job.images + delta).clamp(0, 1) - job.images
        delta = bounded if channel_count == 3 else bounded.median(1, keepdim=True).values
    return (job.images + mask * delta).clamp(0, 1)


def _compute_classifier_loss(job: AttackJob, images: Tensor) -> Tensor:
    return cross_entropy(job.model(images), job.labels)


def run_achromatic_pgd(job: AttackJob) -> Tensor:
    """PGD that changes R, G and B equally, so that a grey image stays grey."""
    return _ascend_gradient_sign(job, partial(_compute_classifier_loss, job), PGD_STEPS, job.eps / 4, channel_count=1)


@cache
def _load_encoder() -> Classifier:
    return Classifier(EMBEDDING_ENCODER, load_timm_network(EMBEDDING_ENCODER))


def run_embedding_attack(job: AttackJob) -> Tensor:
    """Push DINOv2's embedding away from the clean one, as attacks on vision-language models do."""
    encoder = _load_encoder().get_network(job.budget.bfloat16)
    clean = encoder(job.images)
    return _ascend_gradient_sign(
        job, lambda images: -cosine_similarity(encoder(images), clean).sum(), job.budget.custom_steps, job.eps / 8
    )


def has_embedding_moved(clean: np.ndarray, attacked: np.ndarray) -> np.ndarray:
    before, after = (torch.tensor(_load_encoder().compute_logits(pixels)) for pixels in (clean, attacked))
    return (cosine_similarity(before, after) < MOVED_COSINE).numpy()


def run_patch_attack(job: AttackJob) -> Tensor:
    """Any pixel values, inside one square at a random position."""
    size = job.images.shape[-1]
    side = round(size * PATCH_AREA**0.5)
    mask = torch.zeros_like(job.images)
    for image_mask, (top, left) in zip(mask, torch.randint(size - side + 1, (len(mask), 2))):
        image_mask[:, top : top + side, left : left + side] = 1
    return _ascend_gradient_sign(
        job, partial(_compute_classifier_loss, job), job.budget.custom_steps, job.eps / 8, mask
    )


def run_adaptive_pgd(job: AttackJob) -> Tensor:
    """PGD on two objectives at once, evaluated on rounded pixels. Each image keeps its best iterate.

    Each objective's gradient is normalized, and the detector's weight rises while it flags the image and falls while
    the classifier is still correct, so that the result does not depend on a fixed trade-off.
    """
    detector = job.detector
    assert detector is not None
    delta = torch.zeros_like(job.images)
    velocity = torch.zeros_like(delta)
    weight = torch.ones(len(delta), 1, 1, 1, device=delta.device)
    best, best_score = job.images.clone(), torch.full_like(weight.flatten(), torch.inf)
    for step in range(steps := job.budget.adaptive_steps):
        rounded = (((job.images + delta) * 255).round() / 255).requires_grad_()
        logits, score = job.model(rounded), detector.score(rounded)
        runner_up = logits.scatter(1, job.labels[:, None], -torch.inf).amax(1)
        margin = runner_up - logits.gather(1, job.labels[:, None])[:, 0]
        # The margins keep a success from being undone by another precision's rounding.
        misclassified, undetected = margin.detach() > 0.3, score.detach() < detector.threshold - 0.3
        better = misclassified & (score.detach() < best_score)
        best[better], best_score[better] = rounded.detach()[better], score.detach()[better]
        if (best_score < detector.threshold - 0.3).all():
            break
        error_gradient, score_gradient = (
            _normalize_rms(torch.autograd.grad(g.sum(), rounded)[0]) for g in (margin, score)
        )
        weight *= 1.3 ** ((~undetected).float() - (~misclassified).float()).view_as(weight)
        velocity = 0.5 * velocity + _normalize_rms(error_gradient - weight * score_gradient)
        delta += job.eps / 8 * (1 - 0.8 * step / steps) * _normalize_rms(velocity).clamp(-3, 3)
        delta = (job.images + delta.clamp(-job.eps, job.eps)).clamp(0, 1) - job.images
    return torch.where(best_score.isfinite().view_as(weight), best, rounded.detach())


def _normalize_rms(gradient: Tensor) -> Tensor:
    return gradient / gradient.square().mean((1, 2, 3), keepdim=True).sqrt().clamp_min(1e-20)
