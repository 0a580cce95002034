"""How many images and steps an evaluation uses."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Budget:
    clean: int = 300
    clean_large: int = 32  # for the attacks at 1024×768 and on a canvas
    edited: int = 150  # of the clean images, for each harmless edit
    attacked: int = 32
    attacked_wide_resnet: int = 16
    attacked_beyond_paper: int = 16  # for the attacks that the paper lacks
    tuning: int = 8
    train_per_class: int = 3
    mahalanobis_steps: tuple[float, ...] = (0.0, 0.005)
    pgd_steps: int = 10  # also BIM, TI-FGSM and each gradient stage of AutoAttack
    cw_steps: int = 20
    square_queries: int = 50
    deepfool_classes: int = 2
    deepfool_steps: int = 10
    autoattack_queries: int = 50
    custom_steps: int = 20  # the patch and embedding attacks
    adaptive_images: int = 50  # for each attacker who knows the detector
    evasion_levels: int = 2  # how far the first of them may change a finished attack
    adaptive_steps: int = 300  # for each start of an attacker who knows the detector
    # For gradients and baselines, on a CPU that supports it. Success is always evaluated in FP32.
    bfloat16: bool = True

    def get_attacked_count(self, classifier: str, in_paper: bool = True) -> int:
        if not in_paper:
            return self.attacked_beyond_paper
        return self.attacked_wide_resnet if classifier == "Wide-ResNet" else self.attacked


BUDGETS = {
    "default": Budget(),
    "quick": Budget(attacked=8, attacked_wide_resnet=8, attacked_beyond_paper=8, adaptive_images=8, adaptive_steps=60),
    "paper": Budget(
        clean=1000,
        edited=1000,
        attacked=1000,
        attacked_wide_resnet=1000,
        attacked_beyond_paper=1000,
        tuning=200,
        train_per_class=100,
        mahalanobis_steps=(0.0, 0.0005, 0.001, 0.002, 0.005, 0.01),
        cw_steps=50,
        square_queries=5000,
        deepfool_classes=10,
        deepfool_steps=50,
        autoattack_queries=5000,
        custom_steps=100,
        adaptive_images=1000,
        adaptive_steps=1000,
        bfloat16=False,
    ),
}
