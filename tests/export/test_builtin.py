"""The bundled weights and the built-in calibration."""

from pathlib import Path

import numpy as np
import pytest
import torch

import a4d
from a4d.image.decode import read_native_frame
from a4d.scan import find_images
from a4d_eval.reporting.false_alarms import draw_chart
from a4d_export import measure
from a4d_export.calibration_views import generate_calibration_views
from a4d_export.clip import CLIP_MODELS
from a4d_export.exporter import export
from a4d_export.network.weights import load_network
from a4d_export.training.drawings import DRAWINGS
from a4d_export.training.edits import EDITS, RESIZERS
from support import add_binary_noise

pytestmark = pytest.mark.slow
VARIANTS = EDITS | {
    "Unedited": np.asarray,
    "Model input": lambda pixels: RESIZERS["Pillow bicubic"](pixels, (224, 224)),
}


@pytest.fixture(scope="module")
def held_out_photos(data):
    """Neither training nor calibration has these 334 photos. Each is cut to at most 640 pixels, to bound the time."""
    return [read_native_frame(path)[:640, :640].copy() for path in find_images([data / "imagenet"]).paths]


def test_filters_are_high_pass_and_exact_in_bfloat16():
    banks = [values for name, values in load_network().state_dict().items() if name.endswith("_filters.weight")]
    assert len(banks) == 6
    for filters in banks:
        assert torch.equal(filters.bfloat16().float(), filters)
        assert (filters.sum(1) != 0).sum() <= 1  # one filter of a bank may measure brightness


@pytest.mark.parametrize("method", ["fast", pytest.param("fused", marks=pytest.mark.soak)])
def test_builtin_calibration_supports_one_false_alarm_in_10000(photos, tmp_path, method):
    assert export(tmp_path / "strict.onnx", method=method, false_alarm=1e-4).metadata.calibration_count >= 10_000
    with a4d.Detector(tmp_path / "strict.onnx", "cpu") as detector:
        assert not detector.score(photos[0]).adversarial


def test_attack_is_flagged_at_one_false_alarm_in_10000(photos):
    assert a4d.Detector(backend="cpu", false_alarm=1e-4).score(add_binary_noise(photos[0])).adversarial


@pytest.mark.parametrize("draw", [*DRAWINGS.values(), draw_chart])
def test_drawings_are_not_flagged(fast, draw):
    rng = np.random.default_rng(1)
    assert sum(result.adversarial for result in fast.score_many(draw(rng) for _ in range(34))) <= 1


@pytest.mark.parametrize(
    "variant",
    ["Unedited", "Model input", "Thumbnail, 64 pixels", "JPEG 85", "Grey", "Web palette, dithered"],
)
def test_false_alarms_hold_on_each_variant_of_held_out_photos(fast, held_out_photos, variant):
    assert np.mean([result.adversarial for result in fast.score_many(map(VARIANTS[variant], held_out_photos))]) <= 0.03


@pytest.mark.parametrize(("precision", "resize"), [("int8", "squash"), ("fp32", "crop")])
def test_one_calibration_serves_other_export_settings(model, fast, held_out_photos, precision, resize):
    with a4d.Detector(model("fast", precision, resize), "cpu") as detector:
        actual, expected = ([r.score for r in d.score_many(held_out_photos[::2])] for d in (detector, fast))
    shifts = np.quantile(actual, [0.5, 0.9]) - np.quantile(expected, [0.5, 0.9])
    assert np.abs(shifts).max() < 0.25 * fast.metadata.clean_deviation


def test_weights_file_can_be_regenerated(fast, small_photo_directory, tmp_path):
    paths = sorted(small_photo_directory.iterdir())
    measure.write_weights_file(tmp_path / "weights.npz", load_network(), '{"seed": 3}', [*paths, paths[0]])
    expected = [fast.infer(view[None], ["residuals"])[0][0] for view in generate_calibration_views(paths)]
    with np.load(tmp_path / "weights.npz") as stored:
        assert stored["clean_logits"] == pytest.approx(np.array(expected), abs=1e-3)
        assert str(stored["recipe"]) == '{"seed": 3}'


@pytest.mark.soak
def test_clip_features_can_be_regenerated(model, small_photo_directory, tmp_path, monkeypatch):
    monkeypatch.setattr(measure, "get_clip_data_path", lambda _: Path(tmp_path, "clip.npz"))
    measure.write_clip_features(CLIP_MODELS[0], paths := sorted(small_photo_directory.iterdir()))
    views = np.stack([view[:224] for view in generate_calibration_views(paths)])
    embedding, consistency = a4d.Detector(model("fused"), "cpu").infer(views, ["embedding", "consistency"])
    with np.load(tmp_path / "clip.npz") as stored:
        assert stored["float.embedding"] == pytest.approx(embedding, abs=1e-3)
        assert stored["float.consistency"] == pytest.approx(consistency, abs=1e-3)
        assert stored["int8.consistency"] == pytest.approx(consistency, abs=0.05)
