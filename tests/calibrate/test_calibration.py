import shutil

import numpy as np
import onnx
import pytest

import a4d
from a4d_calibrate.calibration import calibrate
from a4d_export.training.edits import add_white_noise
from support import add_binary_noise, assert_usage_error, encode_image, make_photo_crops, run_cli, save_images

pytestmark = pytest.mark.slow


def test_recalibrating_replaces_the_head(model, photo_directory, photos, tmp_path):
    calibrate(model(), [photo_directory], own := tmp_path / "own.onnx", false_alarm=0.1)
    assert calibrate(own, [photo_directory], own).metadata.false_alarm == 0.1
    assert len(onnx.load(own).graph.node) == len(onnx.load(model()).graph.node)
    with a4d.Detector(own) as detector:
        assert 8 <= sum(result.adversarial for result in detector.score_many(photos)) <= 16


def test_a_few_hundred_grainy_images_bring_their_source_to_the_rate(fast, tmp_path):
    rng = np.random.default_rng(0)
    images = [add_white_noise(photo, rng.uniform(2, 6), rng) for photo in make_photo_crops(600, seed=1)]
    assert np.mean([result.adversarial for result in fast.score_many(images[:40])]) > 0.2
    calibrate(None, images[:400], own := tmp_path / "own.onnx", 0.02, "cpu")
    with a4d.Detector(own, "cpu") as detector:
        assert sum(result.adversarial for result in detector.score_many(images[400:])) <= 10  # of 200; 4 are expected


def test_suspects_that_would_set_the_threshold_are_refused_dropped_or_kept(photos, tmp_path):
    attacked = [add_binary_noise(photo) for photo in make_photo_crops(32, seed=2)]
    directory, output = save_images([*photos, *attacked[:12]], tmp_path / "clean"), tmp_path / "own.onnx"
    command = ["calibrate", "--clean", directory, "-o", output, "--backend", "cpu"]
    assert_usage_error(run_cli(*command), "12 of 132", "120.png", "131.png", "--drop-suspects", "--keep-suspects")
    assert not output.exists()
    process = run_cli(*command, "--drop-suspects")
    assert "120 own images" in process.stdout and "131.png: skipped: it looks attacked" in process.stderr
    assert all(result.adversarial for result in a4d.Detector(output, "cpu").score_many(attacked[12:]))
    kept = calibrate(None, directory, output, backend="cpu", suspects="keep")
    assert kept.metadata.calibration_count == 132 and len(kept.notes) == 12
    with pytest.raises(a4d.A4dError, match="suspects='ignore'"):
        calibrate(None, directory, output, suspects="ignore")


def test_a_shard_calibrates_like_its_images(photos, tmp_path):
    directory = save_images(photos[:24], tmp_path / "images")
    shard = shutil.make_archive(tmp_path / "shard", "tar", directory)
    actual, expected = (calibrate(None, path, tmp_path / "own.onnx", 0.05, "cpu") for path in (shard, directory))
    assert actual == expected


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
    for rate, cause in [(0.001, "at least 999"), (5, "0.01 for 1%")]:
        with pytest.raises(a4d.A4dError, match=cause):
            calibrate(model(), photo_directory, output, rate)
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
    process = run_cli("calibrate", model(), "--clean", directory, "--false-alarm", 0.05, "-o", tmp_path / "own.onnx")
    assert f"copy.bmp: skipped: a duplicate of {directory}/003.png" in process.stderr
    assert "odd.png: looks attacked" in process.stderr and "x.jpg: skipped" in process.stderr
    assert "121 own images" in process.stdout
