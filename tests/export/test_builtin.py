"""The bundled weights and the built-in calibration."""

import tomllib

import numpy as np
import pytest
import torch

import a4d
from a4d.image.decode import read_native_frame
from a4d.image.resize import read_first_frame
from a4d.scan import find_images
from a4d_eval.reporting.false_alarms import draw_chart
from a4d_export import builtin
from a4d_export.clip import CLIP_MODELS, PROMPTS, embed_prompts
from a4d_export.exporter import export
from a4d_export.graph.residual import WEIGHTS_FILE, load_weights
from a4d_export.sources import SOURCES_FILE
from a4d_export.training.drawings import DRAWINGS
from a4d_export.training.edits import EDITS

pytestmark = pytest.mark.slow
SOURCES = tomllib.loads(SOURCES_FILE.read_text("utf-8"))["source"]


def test_filters_are_high_pass_and_exact_in_bfloat16():
    filters = torch.tensor(load_weights()["filters.weight"])
    assert torch.equal(filters.bfloat16().float(), filters)
    assert not filters.sum((2, 3)).any()


def test_builtin_calibration_covers_every_listed_image_and_supports_a_strict_rate(tmp_path):
    metadata = export(tmp_path / "strict.onnx", method="fast", false_alarm=0.001).metadata
    counts = [source["count"] for source in SOURCES if source["role"] == "calibration"]
    assert metadata.calibration_count == sum(counts) >= 2000 and len(counts) >= 10


@pytest.mark.parametrize("draw", [*DRAWINGS.values(), draw_chart])
def test_drawings_are_not_flagged(fast, draw):
    rng = np.random.default_rng(1)
    assert sum(result.adversarial for result in fast.score_many(draw(rng) for _ in range(34))) <= 1


@pytest.mark.parametrize(
    ("edit", "max_rate"),
    [
        (None, 0.03),
        ("JPEG 85", 0.03),
        ("Resized ×0.6, OpenCV linear", 0.03),
        ("Grey", 0.03),
        ("Web palette, dithered", 0.08),
    ],
)
def test_false_alarms_hold_on_held_out_photos(fast, data, edit, max_rate):
    images = map(EDITS.get(edit, np.asarray), map(read_native_frame, find_images([data / "imagenet"]).paths))
    assert np.mean([result.adversarial for result in fast.score_many(images)]) <= max_rate


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_builtin_features_belong_to_the_bundled_encoders(model, data, precision):
    detector, int8 = a4d.Detector(model("fused", precision), "cpu"), precision == "int8"
    matrix = embed_prompts(CLIP_MODELS[0], PROMPTS)
    stored = builtin.load_builtin_calibration(CLIP_MODELS[0], matrix, WEIGHTS_FILE, int8, "squash").features
    paths = find_images([data / "nips17"]).paths[:4]  # the first calibration images
    (similarities,) = detector.infer(np.stack([read_first_frame(path) for path in paths]), ["similarities"])
    assert similarities == pytest.approx(stored["similarities"][:4], abs=0.01 if int8 else 2e-4)
    views = [detector.load_image(read()).view for read in builtin.render_images(paths)]
    assert detector.infer_views(views, ["residuals"])[0] == pytest.approx(stored["residuals"][:4], abs=0.1)


def test_weights_file_can_be_regenerated(fast, small_photo_directory, tmp_path):
    paths = find_images([small_photo_directory]).paths
    builtin.write_weights_file(tmp_path / "weights.npz", load_weights(), paths)
    stored = builtin.load_builtin_calibration("", None, tmp_path / "weights.npz", False, "squash").features
    views = [fast.load_image(read()).view for read in builtin.render_images(paths)]
    assert stored["residuals"] == pytest.approx(fast.infer_views(views, ["residuals"])[0], abs=0.02)
