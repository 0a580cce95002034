"""The reproduction of the paper's tables."""

from dataclasses import replace

from a4d_calibrate.calibration import calibrate
from a4d_eval.datasets.layouts import CALIBRATION_IMAGES, Dataset, list_samples, load_dataset
from a4d_eval.evaluation import Plan
from a4d_eval.studies.config import StudyConfig


def _plan_reproduction(config: StudyConfig, dataset: Dataset) -> Plan:
    file = config.model_directory / f"paper-for-{dataset.name.lower()}.onnx"
    calibrate(config.get_model_path("paper"), [sample.path for sample in dataset.calibration], file)
    return Plan({"paper": file}, dataset, config.classifiers, budget=config.budget, edits=False)


def plan_tiny_imagenet(config: StudyConfig) -> Plan:
    plan = _plan_reproduction(config, load_dataset(config.data_directory / "tiny-imagenet-200"))
    return replace(plan, unrounded=("deepfool",))


def plan_photos(config: StudyConfig) -> Plan:
    """No test photo was used for training, calibration or tuning."""
    calibration, test = (list_samples(config.data_directory / name) for name in ("nips17", "imagenet"))
    return _plan_reproduction(config, Dataset("Photos", calibration[:CALIBRATION_IMAGES], (), test))
