import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import a4d
from a4d.image.limits import PixelBudget
from a4d_eval.verify import TOLERANCES
from support import add_binary_noise, encode_image, mark_soak


def test_every_kind_of_source_gives_the_same_result(fast, photos, small_photo_directory):
    path = small_photo_directory / "000.png"
    sources = [path, str(path), path.read_bytes(), Image.open(path), photos[0], np.asfortranarray(photos[0])]
    assert len({fast.score(source) for source in sources}) == 1


def test_noise_is_flagged_and_photos_are_not(fast, photos):
    assert all(result.adversarial for result in fast.score_many(add_binary_noise(photos)))
    assert sum(result.adversarial for result in fast.score_many(photos)) <= 0.1 * len(photos)


def test_failed_result_raises_on_access(fast, photos):
    good, bad, last = fast.score_many([photos[0], b"junk", photos[1]])
    assert (good.error, last.error) == (None, None)
    for field in ("score", "p_value", "adversarial"):
        with pytest.raises(a4d.ImageError, match="not an image"):
            getattr(bad, field)


def test_score_many_streams_in_bounded_memory(fast, photos):
    consumed = []

    def generate_endlessly():
        while True:
            consumed.append(None)
            yield encode_image(photos[0], "BMP")

    next(fast.score_many(generate_endlessly()))
    assert len(consumed) <= 4 * max(fast.batch_size, fast.threads)


def test_a_reused_buffer_does_not_change_earlier_images(fast, photos):
    def generate_from_one_buffer():
        buffer = np.empty_like(photos[0])
        for photo in photos[:5]:
            buffer[:] = photo
            yield buffer

    assert list(fast.score_many(generate_from_one_buffer())) == list(fast.score_many(photos[:5]))


def test_score_many_refuses_a_single_image(fast, photos):
    for single in ("photo.png", photos[0]):
        with pytest.raises(a4d.ImageError, match="pass a single one to score"):
            fast.score_many(single)


@pytest.mark.slow
@settings(max_examples=8)
@given(st.permutations(range(9)), st.integers(1, 10), st.integers(1, 4), st.sampled_from(["cpu", "openvino"]))
def test_order_batch_size_and_threads_do_not_change_the_rows(model, fast, photos, order, batch, threads, backend):
    sources = [*photos[:4], *(encode_image(add_binary_noise(photo)) for photo in photos[4:7]), b"", "missing.png"]
    expected = list(fast.score_many(sources))
    with a4d.Detector(model(), backend, threads, batch_size=batch) as detector:
        tolerance = TOLERANCES[detector.arithmetic] * detector.metadata.clean_deviation
        for index, result in zip(order, detector.score_many(sources[i] for i in order), strict=True):
            assert result.error == expected[index].error
            assert result.error or result.score == pytest.approx(expected[index].score, abs=tolerance)


@pytest.mark.parametrize(
    ("backend", "precision", "count"),
    [("cpu", "int8", 3), *(mark_soak(*pair, 16) for pair in product(["cpu", "openvino"], ["fp32", "int8"]))],
)
def test_a_score_depends_on_neither_batch_size_nor_neighbours(model, photos, backend, precision, count):
    with a4d.Detector(model("fused", precision), backend) as detector:
        (alone,) = detector.infer(photos[:1], ["heads"])
        (among_photos,) = detector.infer(photos[: count + 1], ["heads"])
        (among_noise,) = detector.infer(np.stack([photos[0], *add_binary_noise(photos[1:count], 255)]), ["heads"])
    assert np.array_equal(among_photos[0], among_noise[0])
    assert alone[0] == pytest.approx(among_photos[0], abs=1e-4)


@pytest.mark.parametrize("backend", ["cpu", "openvino"])
def test_threads_share_a_detector(model, photos, backend):
    with a4d.Detector(model(), backend) as detector, ThreadPoolExecutor(8) as pool:
        assert list(pool.map(detector.score, photos[:40])) == list(map(detector.score, photos[:40]))


def test_closed_detector_raises(model, photos):
    detector = a4d.Detector(model())
    detector.close()
    with pytest.raises(a4d.A4dError, match="closed"):
        detector.score(photos[0])


def test_pixel_budget_blocks_until_released():
    budget, entered = PixelBudget(10), threading.Event()

    def second():
        with budget.reserve(6):
            entered.set()

    with budget.reserve(6):
        threading.Thread(target=second).start()
        assert not entered.wait(0.1)
    assert entered.wait(30)


@pytest.mark.parametrize("shape", [(224, 224, 3), (2, 224, 224, 1), (2, 3, 224, 224)])
def test_infer_refuses_pixels_of_another_shape(fast, shape):
    with pytest.raises(a4d.ImageError, match="Nx224x224x3"):
        fast.infer(np.zeros(shape, np.uint8))
