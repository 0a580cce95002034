import json
import os

import numpy as np
import pytest
from PIL import Image, PngImagePlugin

from a4d.image.resize import RESIZE_MODES
from a4d.image.views import Preprocessing, read_views
from a4d.model.metadata import read_metadata
from a4d_eval.datasets.samples import list_sample_photos
from released_inputs import make_released_inputs, make_sized_inputs
from support import (
    ROOT,
    add_binary_noise,
    apply_camera_orientation,
    assert_usage_error,
    encode_image,
    hide_noise_in_alpha,
    make_files_with_odd_metadata,
    make_truncated_jpegs,
    mark_soak,
    parse_rows,
    run_cli,
    run_command,
)

RESIZERS = ("box", "fixed_point", "pillow")  # in the order of the C++ test
SANITIZED_PREFIXES = ("size-", "exif-6", "alpha", "deep", "keyed", "CMYK", "chroma-2", "odd-exif", "imagemagick")
BUILD = ROOT / "build" / "cpp"
SCORE = BUILD / "a4d-score"
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not SCORE.exists(), reason="run `make cpp cpp-sanitized` first")]


@pytest.fixture(scope="module")
def vectors(photos, tmp_path_factory):
    directory, photo = tmp_path_factory.mktemp("vectors"), Image.fromarray(photos[0]).resize((131, 90))
    files = {"224.png": encode_image(photos[1]), "224-noisy.png": encode_image(add_binary_noise(photos[1]))}
    for size in [(1, 1), (3, 500), (224, 300), (300, 224), (225, 223), (230, 1500), (1203, 801), (60, 64)]:
        files[f"size-{size}.png"] = encode_image(add_binary_noise(np.asarray(photo.resize(size)), 40))
    for orientation in range(1, 9):
        stored, exif = apply_camera_orientation(photo, orientation)
        files |= {
            f"exif-{orientation}.{name}": encode_image(stored, name, exif=exif) for name in ("JPEG", "PNG", "WEBP")
        }
    profile = PngImagePlugin.PngInfo()
    profile.add_text("Raw profile type exif", f"\nexif\n 0\n{exif.tobytes().hex()}\n", zip=True)
    files["imagemagick.png"] = encode_image(stored, pnginfo=profile)
    files |= {f"{mode}.png": encode_image(photo.convert(mode)) for mode in ("1", "L", "LA", "P", "RGBA")}
    files |= {f"{mode}.jpg": encode_image(photo.convert(mode), "JPEG") for mode in ("L", "CMYK")}
    files |= {
        f"chroma-{kind}.jpg": encode_image(photo, "JPEG", subsampling=kind, progressive=True) for kind in range(3)
    }
    translucent, exif = apply_camera_orientation(hide_noise_in_alpha(np.asarray(photo)), 6)
    files["alpha.png"] = encode_image(translucent, exif=exif)
    files["alpha.webp"] = encode_image(translucent, "WEBP", exif=exif)
    files["lossless.webp"] = encode_image(translucent, "WEBP", lossless=True)
    files |= make_files_with_odd_metadata(photo)
    files["keyed.png"] = encode_image(photo.convert("P"), transparency=photo.convert("P").getpixel((9, 9)))
    files["two-views.jpg"] = encode_image(photo.convert("L").resize((4400, 3300)), "JPEG", quality=30)
    files["deep.png"] = encode_image(np.asarray(photo.convert("L"), np.uint16) * 251)
    shallow, exif = apply_camera_orientation(Image.fromarray(np.asarray(photo.convert("L"), np.uint16)), 6)
    files["deep-dark.png"] = encode_image(shallow, exif=exif, transparency=shallow.getpixel((9, 9)))
    files["one-translucent-pixel.png"] = encode_image(
        np.dstack([photos[2], np.pad([[254]], (0, 223), constant_values=255)]).astype(np.uint8)
    )
    files["phone.jpg"] = encode_image(photo, "MPO", save_images=True, append_images=[photo.resize((8, 8))])
    files |= {path.name: path.read_bytes() for path in list_sample_photos() if path.suffix == ".jpg"}
    if data := os.environ.get("A4D_TEST_DATA"):
        public = [path for path in ROOT.joinpath(data, "formats").rglob("*") if path.suffix in (".png", ".jpg")]
        files |= {
            path.name: path.read_bytes() for path in public + sorted(ROOT.joinpath(data, "imagenet").iterdir())[::25]
        }
    for name, content in files.items():
        (directory / name).write_bytes(content)
    return [directory / name for name in files]


@pytest.mark.parametrize("prefixes", [SANITIZED_PREFIXES, mark_soak("")], ids=["each decoder", "every file"])
def test_the_library_under_sanitizers(model, vectors, tmp_path, prefixes):
    for path in (path for path in vectors if path.name.startswith(prefixes)):
        (tmp_path / path.name).symlink_to(path)
        for mode in RESIZE_MODES:
            settings = [Preprocessing(mode, resizer == "box", resizer == "box", resizer) for resizer in RESIZERS]
            views = [view for preprocessing in settings for view in read_views(path, preprocessing)]
            (tmp_path / f"{path.name}.{mode}").write_bytes(b"".join(view.pixels.tobytes() for view in views))
    process = run_command(ROOT / "build" / "cpp-sanitized" / "a4d-test", model(), tmp_path)
    assert process.returncode == 0, process.stderr
    assert " 0 failed" in process.stdout


@pytest.mark.parametrize(
    ("method", "resize", "step"), [("fast", "squash", 1), ("fast", "crop", 7), ("fused", "squash", 40)]
)
def test_cpp_and_python_agree(model, vectors, method, resize, step):
    file, vectors = model(method, "fp32", resize), vectors[::step]
    python = parse_rows(run_cli("score", file, *vectors, "--format", "jsonl", "--backend", "cpu"))
    cpp = parse_rows(run_command(SCORE, file, *vectors))
    assert len(cpp) == len(python) == len(vectors)
    errors = [abs(cpp_row.pop("score") - python_row.pop("score")) for cpp_row, python_row in zip(cpp, python)]
    print("largest difference", max(errors) / read_metadata(file).clean_deviation)
    assert max(errors) <= 0.001 * read_metadata(file).clean_deviation
    p_value_errors = [
        abs(cpp_row.pop("p_value") - python_row.pop("p_value")) for cpp_row, python_row in zip(cpp, python)
    ]
    assert max(p_value_errors) <= 1.01 / read_metadata(file).calibration_count
    assert cpp == python


@pytest.mark.parametrize("file", sorted(ROOT.glob("tests/runtime/model/saved/*.onnx")), ids=lambda path: path.name)
def test_released_file_keeps_its_scores(file, tmp_path):
    expected, verdicts = [], json.loads(file.with_suffix(".json").read_text())
    for index, (image, (score, *_)) in enumerate(zip(make_released_inputs() + make_sized_inputs(), verdicts)):
        if not isinstance(image, bytes):  # a TIFF, which C++ does not read
            (tmp_path / f"{index:02}.png").write_bytes(encode_image(image, compress_level=1))
            expected.append(score)
    assert [row["score"] for row in parse_rows(run_command(SCORE, file, tmp_path))] == pytest.approx(expected, abs=0.05)


def test_a_scan_gives_the_same_rows_as_python(model, small_photo_directory, tmp_path):
    png = (small_photo_directory / "000.png").read_bytes()
    files = {'é "q".PNG': png, os.fsdecode(b"\xff.png"): png, "bare": png, "cut.png": png[:999], "labels.csv": b"a"}
    files |= make_truncated_jpegs(Image.open(small_photo_directory / "000.png")) | {"no-end.png": png[:-12]}
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    (tmp_path / "loop").symlink_to(tmp_path)
    cpp, python = (
        run_command(SCORE, model(), tmp_path, "none"),
        run_cli("score", model(), tmp_path, "none", "--format", "jsonl"),
    )
    assert [(r["path"], r["status"]) for r in parse_rows(cpp)] == [(r["path"], r["status"]) for r in parse_rows(python)]
    assert cpp.returncode == 1 and "skipped 1" in cpp.stderr


@pytest.mark.parametrize("format", ["PNG", "WebP"])
def test_animation_is_an_error(model, photos, tmp_path, format):
    first, second = Image.fromarray(photos[0]), Image.fromarray(add_binary_noise(photos[0]))
    first.save(tmp_path / f"moving.{format}", save_all=True, append_images=[second])
    (row,) = parse_rows(run_command(SCORE, model(), tmp_path))
    assert row["status"] == "error" and f"animated {format}" in row["error"]


def test_package_links_and_runs_after_it_is_moved(model, photos, tmp_path):
    assert run_command("tar", "-C", tmp_path, "-xf", ROOT / "build" / "a4d-cpp.tar.gz").returncode == 0
    prefix, program = (tmp_path / "a4d").rename(tmp_path / "moved"), tmp_path / "guard" / "guard"
    for arguments in (
        ["-S", ROOT / "examples" / "cpp", "-B", program.parent, f"-DCMAKE_PREFIX_PATH={prefix}"],
        ["--build", program.parent],
    ):
        process = run_command("cmake", *arguments)
        assert process.returncode == 0, process.stdout + process.stderr
    libraries = run_command("ldd", program).stdout
    assert f"{prefix}/lib" in libraries and str(ROOT) not in libraries and "not found" not in libraries
    texts = [path.read_text() for path in prefix.rglob("*.cmake")]
    assert str(ROOT) not in "".join([*texts, run_command("readelf", "-d", *prefix.rglob("*.so*")).stdout])
    (image := tmp_path / "photo.webp").write_bytes(encode_image(photos[0], "WEBP"))
    assert run_command(program, model(), image).returncode == 0


def test_a_corrupt_detector_file_is_refused(model, small_photo_directory, tmp_path):
    content = bytearray(model().read_bytes())
    content[len(content) // 2] ^= 1
    (tmp_path / "flipped.onnx").write_bytes(content)
    assert_usage_error(run_command(SCORE, tmp_path / "flipped.onnx", small_photo_directory), "corrupt")


def test_false_alarm_rate_is_set_at_load_time(model, photo_directory):
    default = parse_rows(run_command(SCORE, model(), photo_directory))
    rate = round(float(np.median([row["p_value"] for row in default])), 2) + 0.005
    cpp = parse_rows(run_command(SCORE, model(), photo_directory, "--false-alarm", rate))
    assert [row["adversarial"] for row in cpp] == [row["p_value"] <= rate for row in cpp]
    assert sum(row["adversarial"] for row in default) < sum(row["adversarial"] for row in cpp) < len(cpp)
    assert_usage_error(run_command(SCORE, model(), photo_directory, "--false-alarm", 1e-5), "at least 99999")


def test_the_benchmark_runs(model):
    assert "difference" in run_command(BUILD / "a4d-bench", model(), 5).stdout
