import sys
from itertools import product

import numpy as np
import onnx
import open_clip
import pytest
import torch

import a4d
from a4d.cli import main
from a4d.model.metadata import METHODS, PRECISIONS, read_metadata
from a4d_calibrate.calibration import calibrate
from a4d_eval.reference import Reference
from a4d_eval.verify import verify
from a4d_export.clip import check_clip, read_prompts, resolve_clip_name
from a4d_export.exporter import export
from a4d_export.measure import write_weights_file
from a4d_export.network.weights import load_network
from a4d_export.tensors import to_tensor
from support import ROOT, add_binary_noise, assert_usage_error, load_sample_photo, run_cli, run_command, save_images

pytestmark = pytest.mark.slow


# Each feature runs by default, and `paper` in the test of own prompts.
# The other combinations, which each load CLIP, run in `make soak`.
DEFAULT_CLIP_CASES = [
    ("fused", "fp32", "cpu"),
    ("fused", "fp16", "openvino"),
    ("fused", "int8", "cpu"),
]
PARITY_CASES = [
    pytest.param(*case, marks=() if case[0] == "fast" or case in DEFAULT_CLIP_CASES else pytest.mark.soak)
    for case in product(METHODS, PRECISIONS, ["cpu", "openvino"])
]


@pytest.mark.parametrize(("method", "precision", "backend"), PARITY_CASES)
def test_parity_with_pytorch(model, photos, method, precision, backend):
    with a4d.Detector(model(method, precision), backend) as detector:
        large_view = detector.load_image(load_sample_photo("coffee")).view.pixels[None]
        actual = verify(detector, [photos[:2], add_binary_noise(photos[6:7]), large_view])
    assert actual.passed, actual.format_summary()


def test_verify_finds_a_difference(fast, photos):
    reference = Reference(fast.metadata)
    reference.residual.sensitive.output.bias += 0.2
    assert not verify(fast, [photos[:2]], reference).passed


def test_verify_fails_on_a_wrong_verdict(fast, photos, monkeypatch):
    infer = fast.infer
    monkeypatch.setattr(fast, "infer", lambda pixels, names: [*infer(pixels, names)[:2], np.zeros(len(pixels), bool)])
    parity = verify(fast, [add_binary_noise(photos[:2])])
    assert parity.errors.max() < 0.01 and not parity.passed


def test_own_residual_weights_are_exported_and_verified(fast, photos, photo_directory, tmp_path):
    network = load_network()
    for parameter in network.parameters():
        parameter *= 1.05
    write_weights_file(weights := tmp_path / "own.npz", network, "{}", sorted(photo_directory.iterdir()))
    for precision in PRECISIONS:
        export(tmp_path / "own.onnx", method="fast", precision=precision, weights=weights)
        with a4d.Detector(tmp_path / "own.onnx", "cpu") as detector:
            assert detector.metadata.residual_network != fast.metadata.residual_network
            assert detector.metadata.calibration_count == len(photos)
            assert verify(detector, [photos[:3]]).passed
    options = ["export", "--method", "fast", "--weights", weights, "-o", tmp_path / "own.onnx"]
    np.savez(weights, **{"output.bias": np.zeros(6)})
    assert_usage_error(run_cli(*options), "of format 3", "train a new one")
    weights.write_bytes(b"not weights")
    assert_usage_error(run_cli(*options), "not a residual weights file")


def test_exporting_the_fast_detector_imports_no_torch(tmp_path):
    script = "import sys, a4d.cli; sys.modules['torch'] = sys.modules['sklearn'] = None; sys.exit(a4d.cli.main())"
    process = run_command(sys.executable, "-c", script, "export", "--method", "fast", "-o", tmp_path / "fast.onnx")
    assert process.returncode == 0, process.stderr


def test_reference_gradients_lower_every_head(model, photos):
    reference = Reference(read_metadata(model("fused")))
    image = to_tensor(add_binary_noise(photos[:1], 4)).requires_grad_()
    heads = reference.compute_heads(image)[0]
    steps = torch.cat([torch.autograd.grad(head, image, retain_graph=True)[0].sign() for head in heads])
    assert (reference.compute_heads(image.detach() - steps * 0.05 / 255).diagonal() < heads).all()


def test_fused_calibrates_all_its_heads_on_own_images(model, photos, tmp_path):
    metadata = calibrate(model("fused", "int8"), photos[:20], own := tmp_path / "own.onnx", 0.05, "cpu").metadata
    assert metadata.heads == ["paper", "consistency", "sensitive", "robust"] and not metadata.head_parameters["ceiling"]
    assert a4d.Detector(own, "cpu").score(add_binary_noise(photos[30])).adversarial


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


@pytest.mark.parametrize("method", ["fast", "fused", pytest.param("paper", marks=pytest.mark.soak)])
def test_bare_onnx_runtime_gives_the_same_verdicts(model, photos, tmp_path, method):
    images = [photos[0], photos[1][:40, :90], load_sample_photo("coffee", (683, 451))]
    files = sorted(save_images([*images, *(add_binary_noise(image, 30) for image in images)], tmp_path).iterdir())
    lines = run_command(
        sys.executable, ROOT / "examples" / "bare_onnxruntime.py", model(method), *files
    ).stdout.splitlines()
    results = list(a4d.Detector(model(method), "cpu").score_many(files))
    assert [line.split()[1] == "adversarial" for line in lines] == [result.adversarial for result in results]
    assert [float(line.split()[0]) for line in lines] == pytest.approx([result.score for result in results], abs=1e-3)


def test_own_prompts_and_clean_images(photos, scratch_directory, tmp_path):
    (prompts := scratch_directory / "prompts.txt").write_bytes(
        "\ufeff  A grainy  photo \r\n\r\nDu bruit numérique\r\n".encode()
    )
    options = ["--method", "paper", "--prompts", prompts, "--backend", "cpu", "--keep-suspects"]
    options += ["--clean", save_images(photos[:20], tmp_path), "--false-alarm", 0.05]
    # In this process, which has already loaded CLIP.
    assert main(["export", *map(str, options), "-o", str(scratch_directory / "own.onnx")]) == 0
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
