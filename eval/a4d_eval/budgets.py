"""How many images and steps an evaluation uses."""

from dataclasses import dataclass

from a4d.model.metadata import map_to_key


@dataclass(frozen=True)
class Budget:
    clean: int = map_to_key("clean", 300)
    clean_large: int = map_to_key("clean_large", 32)  # for the attacks at 1024×768 and on a canvas
    edited: int = map_to_key("edited", 150)  # of the clean images, for each harmless edit
    attacked: int = map_to_key("attacked", 32)
    attacked_wide_resnet: int = map_to_key("attacked_wide_resnet", 16)
    attacked_beyond_paper: int = map_to_key("attacked_beyond_paper", 16)  # for the attacks that the paper lacks
    tuning: int = map_to_key("tuning", 8)
    train_per_class: int = map_to_key("train_per_class", 3)
    mahalanobis_steps: tuple[float, ...] = map_to_key("mahalanobis_steps", (0.0, 0.005))
    cw_steps: int = map_to_key("cw_steps", 20)
    square_queries: int = map_to_key("square_queries", 50)
    deepfool_classes: int = map_to_key("deepfool_classes", 2)
    deepfool_steps: int = map_to_key("deepfool_steps", 10)
    autoattack_queries: int = map_to_key("autoattack_queries", 50)
    custom_steps: int = map_to_key("custom_steps", 20)  # the patch and embedding attacks
    adaptive_steps: int = map_to_key("adaptive_steps", 60)
    # For gradients and baselines, on a CPU that supports it. Success is always evaluated in FP32.
    bfloat16: bool = map_to_key("bfloat16", True)

    def get_attacked_count(self, classifier: str, in_paper: bool = True) -> int:
        if not in_paper:
            return self.attacked_beyond_paper
        return self.attacked_wide_resnet if classifier == "Wide-ResNet" else self.attacked


BUDGETS = {
    "default": Budget(),
    "quick": Budget(attacked=8, attacked_wide_resnet=8, attacked_beyond_paper=8),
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
        adaptive_steps=300,
        bfloat16=False,
    ),
}
