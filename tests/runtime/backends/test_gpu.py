"""These need an NVIDIA GPU, but no network and no open_clip."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import a4d
from a4d_eval.bench.random_clip import RandomClip
from a4d_eval.verify import TOLERANCES
from support import add_binary_noise, load_sample_photo

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="this machine has no GPU")


@pytest.fixture(params=["cuda", "tensorrt"])
def open_on_gpu(request, model):
    try:
        a4d.Detector(model(), request.param).close()
    except a4d.BackendUnavailableError as error:
        pytest.skip(str(error))
    return lambda file: a4d.Detector(file, request.param)


@pytest.fixture(scope="module", params=["fp32", "fp16", "int8", "fused"])
def file(request, model, photos, scratch_directory):
    if request.param != "fused":
        return model("fast", request.param)
    clip = RandomClip(768, 3)
    for vector in (weight for weight in clip.parameters() if weight.ndim == 1):
        vector += 0.1 * torch.randn_like(vector)
    clip.transformer.resblocks[0].mlp.c_proj.bias[:2] = 300  # as CLIP's outliers, whose squares overflow FP16
    clip.export_detector("fused", photos, path := scratch_directory / "random.onnx")
    return path


def test_gpu_scores_match_cpu_for_any_batch_and_thread(open_on_gpu, file, photos):
    rng = np.random.default_rng(0)
    photos = np.concatenate([photos, add_binary_noise(photos[:20])])
    batches = [rng.integers(len(photos), size=size) for size in rng.permutation([1, 2, 3, 9, 16, 33, 64, 70] * 4)]
    (expected,) = a4d.Detector(file, "cpu").infer(photos, ["heads"])
    outputs = ["heads", "score", "p_value", "adversarial"]
    with open_on_gpu(file) as detector, ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda rows: detector.infer(photos[rows], outputs), batches)
        heads, score, p_value, adversarial = map(np.concatenate, zip(*results))
    errors = np.abs(heads - expected[np.concatenate(batches)]) / detector.metadata.clean_deviation
    assert errors.max() <= min(TOLERANCES[detector.arithmetic], 0.1)
    assert (score == heads.max(1)).all() and (adversarial == (score > detector.metadata.threshold)).all()
    assert (np.diff(p_value[score.argsort()]) <= 0).all() and 0 < adversarial.mean() < 1


def test_gpu_scores_match_cpu_for_any_image_size(open_on_gpu, file):
    images = [load_sample_photo("coffee", size) for size in [(32, 32), (500, 375), (1920, 1080), (4000, 3000)] * 2]
    expected = [result.score for result in a4d.Detector(file, "cpu").score_many(images)]
    with open_on_gpu(file) as detector:
        tolerance = 0.1 * detector.metadata.clean_deviation
        assert [result.score for result in detector.score_many(images)] == pytest.approx(expected, abs=tolerance)


@pytest.mark.parametrize("size", [(224, 224), (500, 375), (1920, 1080)])
def test_tensor_on_the_gpu_is_scored_in_place_after_the_callers_stream(open_on_gpu, fast, model, size, monkeypatch):
    image = add_binary_noise(load_sample_photo("coffee", size), 3)
    expected = pytest.approx(fast.score(image).score, abs=0.1 * fast.metadata.clean_deviation)
    monkeypatch.setattr(
        a4d.image.arrays, "_to_numpy", lambda source: source if isinstance(source, np.ndarray) else 1 / 0
    )
    with open_on_gpu(model()) as detector, torch.cuda.stream(torch.cuda.Stream()):
        source = torch.from_numpy(image).cuda()
        for _ in range(2):
            tensor = torch.zeros_like(source)
            torch.cuda._sleep(10**8)
            assert detector.score(tensor.copy_(source)).score == expected
        assert detector.score(source.flip(2), channel_order="bgr").score == expected
        assert detector.score_batch(torch.stack([source.permute(2, 0, 1) / 255] * 3).contiguous()).score[2] == expected


def test_gpu_detector_raises_after_a_fork(open_on_gpu, model, photos):
    with open_on_gpu(model()) as detector:
        if not (pid := os.fork()):
            try:
                detector.score(photos[0])
            except a4d.BackendError as error:
                os._exit("fork" not in str(error))
            os._exit(1)
        assert os.waitpid(pid, 0)[1] == 0


def test_loading_prints_nothing(open_on_gpu, file, capfd):
    capfd.readouterr()
    open_on_gpu(file).close()
    assert capfd.readouterr() == ("", "")


def test_host_can_use_the_gpu_concurrently(open_on_gpu, model, photos):
    with open_on_gpu(model()) as detector, ThreadPoolExecutor(1) as pool:
        scoring = pool.submit(lambda: [detector.infer(photos[:size])[0][0] for size in range(1, 65)])
        while not scoring.done():
            assert torch.ones(1000, device="cuda").sum().item() == 1000
            torch.cuda.synchronize()
            torch.cuda.empty_cache()  # so that each iteration allocates
    assert np.ptp(scoring.result()) <= TOLERANCES["fp16"] * detector.metadata.clean_deviation


def test_close_frees_gpu_memory(open_on_gpu, model, photos):
    free = []
    for _ in range(4):
        with open_on_gpu(model()) as detector:
            detector.infer(photos[:64])
        free.append(torch.cuda.mem_get_info()[0])
    assert free[1] - free[-1] < 10e6
