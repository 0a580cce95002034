"""The attacks from torchattacks. Each returns attacked images in [0, 1], not yet rounded."""

import torch
import torchattacks
from torch import Tensor, nn

from a4d_eval.attacks.job import AttackJob


def _run_attack(attack: torchattacks.attack.Attack, job: AttackJob) -> Tensor:
    if job.targeted:
        attack.set_mode_targeted_by_label(quiet=True)
    return attack(job.images, job.labels)


def _run_iterative_attack(attack_class: type[torchattacks.attack.Attack], job: AttackJob) -> Tensor:
    step_count = job.budget.pgd_steps
    return _run_attack(
        attack_class(job.model, eps=job.eps, alpha=job.compute_step_size(step_count), steps=step_count), job
    )


def run_fgsm(job: AttackJob) -> Tensor:
    return _run_attack(torchattacks.FGSM(job.model, eps=job.eps), job)


def run_pgd(job: AttackJob) -> Tensor:
    return _run_iterative_attack(torchattacks.PGD, job)


def run_bim(job: AttackJob) -> Tensor:
    return _run_iterative_attack(torchattacks.BIM, job)


def run_ti_fgsm(job: AttackJob) -> Tensor:
    return _run_iterative_attack(torchattacks.TIFGSM, job)


def run_pgd_l2(job: AttackJob) -> Tensor:
    return _run_iterative_attack(torchattacks.PGDL2, job)


def run_autoattack(job: AttackJob) -> Tensor:
    classes = job.model(job.images[:1]).shape[1]
    attack = torchattacks.AutoAttack(job.model, eps=job.eps, n_classes=min(10, classes), seed=job.seed)
    apgd, targeted_apgd, fab, square = attack._autoattack.attacks
    apgd.steps = targeted_apgd.steps = fab.steps = job.budget.pgd_steps
    square.n_queries = job.budget.autoattack_queries
    if classes < 4:  # the targeted loss reads the fourth-largest logit
        attack._autoattack.attacks = [apgd, fab, square]
    return attack(job.images, job.labels)


def run_cw(job: AttackJob) -> Tensor:
    return _run_attack(torchattacks.CW(job.model, steps=job.budget.cw_steps), job)


def _build_square_attack(job: AttackJob) -> torchattacks.Square:
    return torchattacks.Square(job.model, eps=job.eps, n_queries=job.budget.square_queries, seed=job.seed)


def run_square(job: AttackJob) -> Tensor:
    """An image on which the attack fails is returned unchanged."""
    return _build_square_attack(job)(job.images, job.labels)


def run_square_to_last_query(job: AttackJob) -> Tensor:
    """Return each image's best query, whether or not it succeeded, as a service under attack would receive it."""
    attack = _build_square_attack(job)
    attack.init_hyperparam(job.images)
    return attack.attack_single_run(job.images, job.labels)[1]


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
