import sys

import numpy as np
import onnx
import open_clip
import pytest

import a4d
from a4d.model.metadata import read_metadata
from a4d_eval.reference import Reference
from a4d_eval.verify import verify
from a4d_export.clip import check_clip, read_prompts, resolve_clip_name
from a4d_export.exporter import export
from a4d_export.graph.residual import WEIGHTS_FILE
from support import ROOT, add_binary_noise, assert_usage_error, load_sample_photo, run_cli, run_command, save_images

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("backend", ["cpu", "openvino"])
@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
@pytest.mark.parametrize("method", ["paper", "fused", "fast"])
def test_parity_with_pytorch(model, photos, method, precision, backend):
    with a4d.Detector(model(method, precision), backend) as detector:
        large_view = detector.load_image(load_sample_photo("coffee")).view.pixels[None]
        actual = verify(detector, [photos[:4], add_binary_noise(photos[6:7]), large_view])
    assert actual.passed, actual.format_summary()


def test_verify_finds_a_difference(fast, photos):
    reference = Reference(fast.metadata)
    reference.residual["output.bias"] += 0.2
    assert not verify(fast, [photos[:2]], reference).passed


def test_verify_fails_on_a_wrong_verdict(fast, photos, monkeypatch):
    infer = fast.infer
    monkeypatch.setattr(fast, "infer", lambda pixels, names: [*infer(pixels, names)[:2], np.zeros(len(pixels), bool)])
    parity = verify(fast, [add_binary_noise(photos[:2])])
    assert parity.errors.max() < 0.01 and not parity.passed


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_own_residual_weights_are_exported_and_verified(fast, photos, tmp_path, precision):
    with np.load(WEIGHTS_FILE) as stored:
        np.savez(weights := tmp_path / "own.npz", **dict(stored) | {"output.bias": stored["output.bias"] + 3})
    options = ["--method", "fast", "--precision", precision, "--weights", weights]
    assert run_cli("export", *options, "-o", tmp_path / "own.onnx").returncode == 0
    with a4d.Detector(tmp_path / "own.onnx") as detector:
        assert detector.metadata.residual_network != fast.metadata.residual_network
        assert verify(detector, [photos[:3]]).passed
    weights.write_bytes(b"not weights")
    assert_usage_error(run_cli("export", *options, "-o", tmp_path / "own.onnx"), "not a residual weights file")


def test_the_verify_command_reports_error_and_verdicts(model):
    process = run_cli("verify", model(), "--backend", "cpu")
    assert process.returncode == 0 and "0 of 15 verdicts differ" in process.stdout


def test_the_file_has_the_documented_interface(model):
    onnx.checker.check_model(model("fused", "int8"), full_check=True)
    graph = onnx.load(model("fused", "int8")).graph
    actual = {
        entry.name: onnx.TensorProto.DataType.Name(entry.type.tensor_type.elem_type)
        for entry in [*graph.input, *graph.output]
    }
    expected = {"image": "UINT8", "score": "FLOAT", "p_value": "FLOAT", "adversarial": "BOOL", "similarities": "FLOAT"}
    assert actual.items() >= expected.items()
    assert model("fast").stat().st_size < 1_000_000


@pytest.mark.parametrize("method", ["paper", "fused"])
def test_bare_onnx_runtime_gives_the_same_verdicts(model, photos, tmp_path, method):
    images = [photos[0], photos[1][:40, :90], load_sample_photo("coffee")]
    files = sorted(save_images([*images, *(add_binary_noise(image, 30) for image in images)], tmp_path).iterdir())
    lines = run_command(
        sys.executable, ROOT / "examples" / "bare_onnxruntime.py", model(method), *files
    ).stdout.splitlines()
    results = list(a4d.Detector(model(method), "cpu").score_many(files))
    assert [line.split()[1] == "adversarial" for line in lines] == [result.adversarial for result in results]
    tolerance = 0.1 * read_metadata(model(method)).clean_deviation if method == "fused" else 1e-3  # it uses Pillow
    assert [float(line.split()[0]) for line in lines] == pytest.approx(
        [result.score for result in results], abs=tolerance
    )


def test_own_prompts_and_clean_images(photos, scratch_directory, tmp_path):
    (prompts := scratch_directory / "prompts.txt").write_bytes(
        "\ufeff  A grainy  photo \r\n\r\nDu bruit numérique\r\n".encode()
    )
    options = ["--method", "paper", "--prompts", prompts, "--backend", "cpu"]
    options += ["--clean", save_images(photos[:20], tmp_path), "--false-alarm", 0.05]
    assert run_cli("export", *options, "-o", scratch_directory / "own.onnx").returncode == 0
    with a4d.Detector(scratch_directory / "own.onnx", "cpu") as detector:
        assert detector.metadata.prompts == ["A grainy photo", "Du bruit numérique"]
        assert detector.metadata.calibration_count == 20
        assert verify(detector, [photos[:2]]).passed


@pytest.mark.parametrize(("content", "cause"), [(b" \n\n", "no prompts"), ("noise".encode("utf-16"), "UTF-8")])
def test_a_bad_prompt_file_names_the_cause(tmp_path, content, cause):
    (tmp_path / "prompts.txt").write_bytes(content)
    with pytest.raises(a4d.A4dError, match=cause):
        read_prompts(tmp_path / "prompts.txt")


@pytest.mark.parametrize(("name", "fault"), [("ViT-B-32-quickgelu", "random weights"), ("ViT-B-32", "QuickGELU")])
def test_random_weights_and_the_wrong_activation_are_errors(name, fault):
    with pytest.raises(a4d.A4dError, match=fault):
        check_clip(open_clip.create_model(name))


def test_clip_names_mean_the_quickgelu_models(tmp_path):
    assert {resolve_clip_name(name) for name in ("B/16", "ViT-B/16", "vit-b-16", "ViT-B-16-quickgelu")} == {
        "ViT-B-16-quickgelu"
    }
    assert_usage_error(run_cli("export", "--clip", "RN50", "-o", tmp_path / "detector.onnx"), "B/32")


@pytest.mark.soak
@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
@pytest.mark.parametrize("clip", ["B/16", "L/14"])
def test_the_larger_clip_models(photos, scratch_directory, clip, precision):
    export(file := scratch_directory / "large.onnx", clip=clip, precision=precision)
    with a4d.Detector(file, "cpu") as detector:
        actual = verify(detector, [np.stack([photos[0], photos[1], add_binary_noise(photos[2])])])
    print(actual.format_summary())
    assert actual.passed
