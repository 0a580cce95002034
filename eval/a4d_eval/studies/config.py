"""What every study is given."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from a4d_eval.budgets import Budget
from a4d_eval.detector_under_test import DetectorUnderTest
from a4d_eval.studies.attack_sets import AttackSetStore


@dataclass(frozen=True)
class StudyConfig:
    data_directory: Path
    model_directory: Path
    attack_set_directory: Path
    detector_path: Path
    budget: Budget
    classifiers: Sequence[str]  # for the reproduction of the paper

    @property
    def attack_sets(self) -> AttackSetStore:
        return AttackSetStore(self.data_directory, self.attack_set_directory)

    def get_model_path(self, method: str, precision: str = "fp32") -> Path:
        return self.model_directory / f"{method}-{precision}.onnx"

    def open_detector(self) -> DetectorUnderTest:
        return DetectorUnderTest(self.detector_path.name, self.detector_path)
