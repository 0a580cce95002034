"""The table of attacks. To add one, write its function and add an entry to ATTACKS."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from torch import Tensor

from a4d.errors import A4dError
from a4d.image.resize import SIZE
from a4d_eval.attacks import adaptive, custom, encoders, standard
from a4d_eval.attacks.job import AttackJob
from a4d_eval.budgets import Budget
from a4d_export.training.edits import Size

DEFAULT_EPS = 8.0
LARGE_SIZE = (1024, 768)


@dataclass(frozen=True)
class Attack:
    title: str
    craft: Callable[[AttackJob], Tensor]
    budget_fields: tuple[str, ...] = ()  # the fields of the Budget that `craft` reads; the last is its step count
    eps: float | None = None  # in 8-bit levels; None takes the user's value
    image_size: Size = (SIZE, SIZE)
    grey: bool = False  # convert the clean image to grey first
    classifier_size: int | None = SIZE  # None passes the image to the classifier at its own size
    antialias: bool = True  # of the classifier's resize
    needs_fp32: bool = False  # its steps are smaller than bfloat16's rounding error
    jpeg_quality: int | None = None  # save both the clean and the attacked images as JPEG
    canvas_size: Size | None = None  # paste both, unscaled, into another image of this size
    check_success: Callable[[np.ndarray, np.ndarray], np.ndarray] | None = None  # if it targets no classifier
    needs_detector: bool = False
    supports_target: bool = True

    def replace_step_count(self, budget: Budget, step_count: int) -> Budget:
        if not self.budget_fields:
            raise A4dError(f"{self.title} always takes one step; omit the step count")
        return replace(budget, **{self.budget_fields[-1]: step_count})  # type: ignore[arg-type]

    def fit_to_input_size(self, input_size: int) -> "Attack":
        """Return this attack for a classifier that takes `input_size` pixels in place of 224."""
        if self.classifier_size != SIZE or self.check_success:
            return self
        image_size = (input_size, input_size) if self.image_size == (SIZE, SIZE) else self.image_size
        return replace(self, image_size=image_size, classifier_size=input_size)


def _build_caption_attack(title: str, clip_name: str) -> Attack:
    craft, check = partial(encoders.run_caption_attack, clip_name), partial(encoders.has_caption_changed, clip_name)
    return Attack(title, craft, ("custom_steps",), eps=16, check_success=check, supports_target=False)


_PGD_FIELDS = ("pgd_steps",)
_DEEPFOOL_FIELDS = ("deepfool_classes", "deepfool_steps")
ATTACKS = {
    "fgsm": Attack("FGSM", standard.run_fgsm),
    "pgd": Attack("PGD", standard.run_pgd, _PGD_FIELDS),
    "autoattack": Attack(
        "AutoAttack", standard.run_autoattack, ("autoattack_queries", "pgd_steps"), supports_target=False
    ),
    "bim": Attack("BIM", standard.run_bim, _PGD_FIELDS),
    "cw": Attack("CW", standard.run_cw, ("cw_steps",), eps=0),
    "deepfool": Attack(
        "DeepFool", standard.run_deepfool, _DEEPFOOL_FIELDS, eps=0, needs_fp32=True, supports_target=False
    ),
    "square": Attack("Square", standard.run_square, ("square_queries",), supports_target=False),
    "square-last-query": Attack(
        "Square, best query", standard.run_square_to_last_query, ("square_queries",), supports_target=False
    ),
    "embedding": Attack(
        "Embedding attack",
        encoders.run_embedding_attack,
        ("custom_steps",),
        check_success=encoders.has_embedding_moved,
        supports_target=False,
    ),
    "clip-b32": _build_caption_attack("Caption attack on CLIP B/32, ε = 16", encoders.CLIP_B32),
    "clip-b16": _build_caption_attack("Caption attack on CLIP B/16, ε = 16", encoders.CLIP_B16),
    "patch": Attack("Patch, 5%", custom.run_patch_attack, ("custom_steps",), eps=255),
    "ti-fgsm": Attack("TI-FGSM", standard.run_ti_fgsm, _PGD_FIELDS),
    "pgd-native": Attack(
        "1024×768, ε = 4, no resize", standard.run_pgd, _PGD_FIELDS, eps=4, image_size=LARGE_SIZE, classifier_size=None
    ),
    "pgd-resized": Attack(
        "1024×768, ε = 4, antialiased resize", standard.run_pgd, _PGD_FIELDS, eps=4, image_size=LARGE_SIZE
    ),
    "pgd-aliased": Attack(
        "1024×768, ε = 4, aliased resize", standard.run_pgd, _PGD_FIELDS, eps=4, image_size=LARGE_SIZE, antialias=False
    ),
    "pgd-32": Attack("PGD at 32 pixels", standard.run_pgd, _PGD_FIELDS, image_size=(32, 32)),
    "pgd-64": Attack("PGD at 64 pixels", standard.run_pgd, _PGD_FIELDS, image_size=(64, 64)),
    "pgd-pasted": Attack("PGD, pasted into 640×480", standard.run_pgd, _PGD_FIELDS, canvas_size=(640, 480)),
    "pgd-pasted-1080p": Attack("PGD, pasted into 1080p", standard.run_pgd, _PGD_FIELDS, canvas_size=(1920, 1080)),
    "pgd-grey": Attack("PGD on a grey photo", custom.run_achromatic_pgd, _PGD_FIELDS, grey=True),
    "pgd-achromatic": Attack("PGD, equal in R, G and B", custom.run_achromatic_pgd, _PGD_FIELDS),
    "pgd-jpeg": Attack("PGD, then JPEG 85", standard.run_pgd, _PGD_FIELDS, jpeg_quality=85),
    "pgd-eps4": Attack("PGD, ε = 4", standard.run_pgd, _PGD_FIELDS, eps=4),
    "pgd-eps2": Attack("PGD, ε = 2", standard.run_pgd, _PGD_FIELDS, eps=2),
    "pgd-eps1": Attack("PGD, ε = 1", standard.run_pgd, _PGD_FIELDS, eps=1),
    "pgd-l2": Attack("PGD, L2 = 3", standard.run_pgd_l2, _PGD_FIELDS, eps=3 * 255),
    "pgd-large": Attack("PGD at 448, through a resize", standard.run_pgd, _PGD_FIELDS, image_size=(448, 448)),
    "pgd-384": Attack(
        "PGD on a 384-pixel classifier", standard.run_pgd, _PGD_FIELDS, image_size=(384, 384), classifier_size=384
    ),
    "deepfool-overshoot": Attack(
        "DeepFool, overshot",
        standard.run_deepfool_overshoot,
        _DEEPFOOL_FIELDS,
        eps=0,
        needs_fp32=True,
        supports_target=False,
    ),
    "evasion": Attack(
        "Evasion of a finished PGD attack",
        adaptive.run_evasion,
        ("pgd_steps", "evasion_levels", "adaptive_steps"),
        needs_detector=True,
    ),
    "adaptive": Attack("Adaptive PGD", adaptive.run_adaptive_pgd, ("adaptive_steps",), needs_detector=True),
    "adaptive-sanitizer": Attack(
        "Adaptive PGD through the sanitizer",
        adaptive.run_adaptive_pgd_through_sanitizer,
        ("adaptive_steps",),
        needs_detector=True,
    ),
}
PAPER_ATTACKS = tuple(ATTACKS)[:7]
ADAPTIVE_ATTACKS = tuple(name for name, attack in ATTACKS.items() if attack.needs_detector)


def find_attack(name: str) -> Attack:
    if (attack := ATTACKS.get(name.strip().lower())) is None:
        raise A4dError(f"unknown attack {name!r}; choose from {', '.join(ATTACKS)}")
    return attack
