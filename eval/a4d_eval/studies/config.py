"""What every study is given."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from a4d_eval.budgets import Budget
from a4d_eval.datasets.layouts import list_samples
from a4d_eval.detector_under_test import DetectorUnderTest
from a4d_eval.studies.attack_sets import AttackSetStore


@dataclass(frozen=True)
class StudyConfig:
    data_directory: Path
    model_directory: Path
    attack_sets: AttackSetStore
    detector_path: Path
    budget: Budget
    classifiers: Sequence[str]  # for the reproduction of the paper

    def list_optional_files(self, name: str) -> list[Path]:
        """Return the images below a directory that `make data` does not fetch, and that may be absent."""
        directory = self.data_directory / name
        return [sample.path for sample in list_samples(directory)] if directory.is_dir() else []

    def get_model_path(self, method: str, precision: str = "fp32") -> Path:
        return self.model_directory / f"{method}-{precision}.onnx"

    def open_detector(self) -> DetectorUnderTest:
        return DetectorUnderTest(self.detector_path.name, self.detector_path)
