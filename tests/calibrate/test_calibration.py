import shutil

import numpy as np
import onnx
import pytest

import a4d
from a4d_calibrate.calibration import calibrate
from support import add_binary_noise, assert_usage_error, encode_image, run_cli, save_images

pytestmark = pytest.mark.slow


def test_recalibrating_replaces_the_head(model, photo_directory, photos, tmp_path):
    calibrate(model(), [photo_directory], own := tmp_path / "own.onnx", false_alarm=0.1)
    assert calibrate(own, [photo_directory], own).metadata.false_alarm == 0.1
    assert len(onnx.load(own).graph.node) == len(onnx.load(model()).graph.node)
    with a4d.Detector(own) as detector:
        assert 8 <= sum(result.adversarial for result in detector.score_many(photos)) <= 16


def test_kinds_that_a_calibration_lacks_keep_their_builtin_offsets(model, photo_directory, fast, tmp_path):
    own = calibrate(model(), [photo_directory], tmp_path / "own.onnx").metadata
    changes = np.abs(np.subtract(own.head_parameters["centre"], fast.metadata.head_parameters["centre"])).max(1)
    assert changes[:4].max() > 0.05  # every image is 224×224, the first size class
    assert changes[4:].max() < 1e-6


def test_generator_of_arrays_calibrates_like_files(photos, tmp_path):
    first, second = save_images(photos[:12], tmp_path / "first"), save_images(photos[12:24], tmp_path / "second")
    options = ["--clean", first, "--clean", second, "--false-alarm", 0.05, "-o", tmp_path / "files.onnx"]
    assert "24 own images" in run_cli("calibrate", *options).stdout
    result = calibrate(None, (photo for photo in [*photos[:24], photos[3]]), tmp_path / "arrays.onnx", 0.05)
    assert result.notes == ["image 24: skipped: a duplicate of image 3"]
    assert result.metadata.threshold == pytest.approx(
        a4d.Detector(tmp_path / "files.onnx").metadata.threshold, abs=1e-4
    )


def test_too_few_images_error_names_the_required_count(model, photo_directory, small_photo_directory, tmp_path):
    output = tmp_path / "own.onnx"
    assert_usage_error(run_cli("calibrate", model(), "--clean", small_photo_directory, "-o", output), "at least 99")
    assert_usage_error(
        run_cli("calibrate", model(), "--clean", photo_directory, "--false-alarm", "0.001", "-o", output), "999"
    )
    assert_usage_error(
        run_cli("calibrate", model(), "--clean", photo_directory, "--false-alarm", "5", "-o", output), "0.01"
    )
    assert not output.exists()


@pytest.mark.parametrize("kind", ["copies", "one scene", "blank"])
def test_images_that_are_all_alike_are_refused(model, photos, tmp_path, kind):
    images = np.repeat(photos[:1], 25, axis=0)
    if kind != "copies":
        images = (
            add_binary_noise(images, 1)
            if kind == "one scene"
            else np.ones_like(images) * np.uint8(range(25))[:, None, None, None]
        )
    with pytest.raises(a4d.A4dError, match="different"):
        calibrate(model(), [save_images(images, tmp_path)], tmp_path / "own.onnx", false_alarm=0.05)


def test_duplicates_unreadable_and_attacked_images_are_named(model, photo_directory, photos, tmp_path):
    directory = shutil.copytree(photo_directory, tmp_path / "clean")
    for name, content in {
        "copy.bmp": encode_image(photos[3], "BMP"),
        "odd.png": encode_image(add_binary_noise(photos[0])),
        "x.jpg": b"",
    }.items():
        (directory / name).write_bytes(content)
    process = run_cli("calibrate", model(), "--clean", directory, "-o", tmp_path / "own.onnx")
    assert f"copy.bmp: skipped: a duplicate of {directory}/003.png" in process.stderr
    assert "odd.png: looks attacked" in process.stderr and "x.jpg: skipped" in process.stderr
    assert "121 own images" in process.stdout
