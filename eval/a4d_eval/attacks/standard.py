"""The attacks from torchattacks. Each returns attacked images in [0, 1], not yet rounded."""

import torch
import torchattacks
from torch import Tensor, nn

from a4d_eval.attacks.job import AttackJob


def run_fgsm(job: AttackJob) -> Tensor:
    return torchattacks.FGSM(job.model, eps=job.eps)(job.images, job.labels)


def run_pgd(job: AttackJob) -> Tensor:
    return torchattacks.PGD(job.model, eps=job.eps, alpha=job.eps / 4)(job.images, job.labels)


def run_bim(job: AttackJob) -> Tensor:
    return torchattacks.BIM(job.model, eps=job.eps, alpha=job.eps / 4)(job.images, job.labels)


def run_ti_fgsm(job: AttackJob) -> Tensor:
    return torchattacks.TIFGSM(job.model, eps=job.eps, alpha=job.eps / 4)(job.images, job.labels)


def run_pgd_l2(job: AttackJob) -> Tensor:
    return torchattacks.PGDL2(job.model, eps=job.eps, alpha=job.eps / 4)(job.images, job.labels)


def run_autoattack(job: AttackJob) -> Tensor:
    classes = job.model(job.images[:1]).shape[1]
    attack = torchattacks.AutoAttack(job.model, eps=job.eps, n_classes=min(10, classes), seed=job.seed)
    apgd, targeted_apgd, fab, square = attack._autoattack.attacks
    square.n_queries = job.budget.autoattack_queries
    if classes < 4:  # the targeted loss reads the fourth-largest logit
        attack._autoattack.attacks = [apgd, fab, square]
    return attack(job.images, job.labels)


def run_cw(job: AttackJob) -> Tensor:
    return torchattacks.CW(job.model, steps=job.budget.cw_steps)(job.images, job.labels)


def run_square(job: AttackJob) -> Tensor:
    attack = torchattacks.Square(job.model, eps=job.eps, n_queries=job.budget.square_queries, seed=job.seed)
    return attack(job.images, job.labels)


class _LogitSubset(nn.Module):
    def __init__(self, model: nn.Module, classes: Tensor) -> None:
        super().__init__()
        self.model, self.classes = model, classes

    def forward(self, images: Tensor) -> Tensor:
        return self.model(images)[:, self.classes]


def run_deepfool(job: AttackJob, overshoot: float = 0.02) -> Tensor:
    """DeepFool differentiates every logit that it is given, so it gets only the top `deepfool_classes`."""
    results = []
    for image, logits in zip(job.images.split(1), job.model(job.images)):
        top = _LogitSubset(job.model, logits.argsort(descending=True)[: job.budget.deepfool_classes]).eval()
        attack = torchattacks.DeepFool(top, steps=job.budget.deepfool_steps, overshoot=overshoot)
        results.append(attack(image, torch.zeros(1, dtype=torch.long)))
    return torch.cat(results)


def run_deepfool_overshoot(job: AttackJob) -> Tensor:
    """DeepFool's step, doubled until it still works after rounding to 8 bits."""
    step = run_deepfool(job) - job.images
    for _ in range(6):
        attacked = (job.images + step).clamp(0, 1)
        unchanged = job.model((attacked * 255).round() / 255).argmax(1) == job.labels
        if not unchanged.any():
            break
        step[unchanged] *= 2
    return attacked
