import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import a4d
from a4d.backends.gpu.view_graph import FRAMES_NAME, FrameLayout, build_view_graph
from a4d.backends.onnx_runtime import open_session
from a4d.image.crops import CROP_SIZE, MAX_VIEW_HEIGHT, list_crop_origins
from a4d.image.frames import apply_orientation
from a4d.image.resize import RESIZE_MODES, compute_pixel_digest, resize_frame
from a4d.image.views import Preprocessing, read_views
from released_inputs import make_sized_inputs
from support import add_binary_noise, encode_image, hide_noise_in_alpha, load_sample_photo

WITH_CROPS = Preprocessing("squash", crops=True, composites=True)


def encode_pages(images):
    first, *rest = map(Image.fromarray, images)
    return encode_image(first, "TIFF", save_all=True, append_images=rest)


@given(st.integers(225, 20_000))
def test_every_224_pixel_span_contains_a_crop(width):
    lefts = np.unique([left for left, _ in list_crop_origins(width, 224)])
    starts = np.arange(width - 223)[:, None]
    assert ((lefts >= starts) & (lefts + CROP_SIZE <= starts + 224)).any(1).all()
    assert not (lefts % 8).any() and lefts.max() + CROP_SIZE <= width and len(lefts) <= max(width / 168 + 2, 4)


def test_crops_are_unresampled_pixels():
    image = load_sample_photo("coffee")
    (view,) = read_views(image, WITH_CROPS)
    tiles = (
        view.pixels[224:].reshape(-1, CROP_SIZE, 4, CROP_SIZE, 3).swapaxes(1, 2).reshape(-1, CROP_SIZE, CROP_SIZE, 3)
    )
    expected = [image[top : top + CROP_SIZE, left : left + CROP_SIZE] for left, top in view.crop_origins]
    assert np.array_equal(tiles[: len(expected)], expected) and not tiles[len(expected) :].any()


@pytest.mark.parametrize("mode", RESIZE_MODES)
def test_fixed_point_resize_gives_the_released_bytes(mode):
    expected = {
        "squash": "81e333f9a99b 9d0984d7f1c2 cc4be0d909a6 3780f4d984fc 6bf23e477ba9 cf8743191ad6",
        "crop": "a39d5c7d61f1 4c56b9797c50 dacc4535ed3e 7801f1161547 11e9693bd3cd 657f9536d2ab",
    }
    digests = [compute_pixel_digest(resize_frame(image, mode, "fixed_point")) for image in make_sized_inputs()]
    assert digests == expected[mode].split()


@pytest.mark.parametrize("mode", RESIZE_MODES)
@pytest.mark.parametrize("size", [(31, 47), (500, 375), (224, 901), (1923, 1083), (3600, 3590), (3820, 3600)])
def test_box_resize_is_the_rounded_mean_and_then_pillows_filter(mode, size):
    image = np.random.default_rng(0).integers(200, 256, (*size[::-1], 3), np.uint8)  # bright, so that sums are large
    reduced, area = image, 1
    for side in image.shape[:2]:
        extent = side if mode == "squash" else min(size)
        factor = max(extent // 224, 1)
        covered = reduced[(side - extent // factor * factor) // 2 :][: extent // factor * factor]
        reduced, area = covered.reshape(-1, factor, *reduced.shape[1:]).sum(1).swapaxes(0, 1), area * factor
    expected = Image.fromarray(((reduced + area // 2) // area).astype(np.uint8)).resize((224, 224))
    assert np.array_equal(resize_frame(image, mode, "box"), expected)


@pytest.mark.parametrize("resizer", ["box", "pillow", "fixed_point"])
@pytest.mark.parametrize(
    ("mode", "layout"),
    [
        ("squash", FrameLayout(2, 451, 683, planar=False, bgr=True)),
        ("squash", FrameLayout(1, 445, 230, planar=True, bgr=False)),
        ("crop", FrameLayout(1, 675, 460, planar=True, bgr=True)),
    ],
)
def test_gpu_view_graph_builds_the_same_views(resizer, mode, layout):
    preprocessing = Preprocessing(mode, True, False, resizer)
    frames = np.random.default_rng(0).integers(256, size=layout.shape, dtype=np.uint8)
    (views,) = open_session(build_view_graph(layout, preprocessing, layout.view_height), 1).run(
        None, {FRAMES_NAME: frames}
    )
    expected = [view.pixels for frame in layout.to_rgb_frames(frames) for view in read_views(frame, preprocessing)]
    errors = np.abs(views.astype(int) - expected)
    assert errors.max() <= 2 and errors.mean() < (0.02 if resizer == "fixed_point" else 0.001)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("channel_step", [1, -1])
def test_memory_order_does_not_change_the_view(orientation, channel_step):
    strided = apply_orientation(add_binary_noise(load_sample_photo("coffee", (901, 613))), orientation)[
        ..., ::channel_step
    ]
    (view,), (expected,) = read_views(strided, WITH_CROPS), read_views(strided.copy(), WITH_CROPS)
    assert np.array_equal(view.pixels, expected.pixels)


def test_very_large_frame_is_split_into_bounded_views():
    views = list(read_views(Image.new("RGB", (6000, 4000), "grey"), WITH_CROPS))
    assert len(views) == 2 and all(len(view.pixels) <= MAX_VIEW_HEIGHT for view in views)
    assert sorted(origin for view in views for origin in view.crop_origins) == sorted(list_crop_origins(6000, 4000))


@pytest.mark.parametrize("backend", ["cpu", "openvino"])
@pytest.mark.parametrize("size", [(224, 224), (32, 32), (500, 375)])
def test_padding_does_not_change_the_score(model, backend, size):
    with a4d.Detector(model(), backend) as detector:
        view = detector.load_image(load_sample_photo("coffee", size)).view.pixels[None]
        padded = np.pad(view, [(0, 0), (0, 3 * CROP_SIZE), (0, 0), (0, 0)])
        tolerance = 1e-4 if detector.arithmetic == "fp32" else 0.2
        assert detector.infer(padded, ["heads"])[0] == pytest.approx(detector.infer(view, ["heads"])[0], abs=tolerance)


def test_mixed_sizes_keep_their_order_in_a_batch(fast):
    images = [load_sample_photo("chelsea", size) for size in [(500, 300), (224, 224), (30, 40), (480, 320), (900, 700)]]
    expected = [fast.score(image).score for image in images]
    assert [result.score for result in fast.score_many(images)] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("size", [(32, 32), (64, 64), (1920, 1080)])
def test_noise_that_the_resize_erases_is_flagged(fast, size):
    image = load_sample_photo("coffee", size)
    assert fast.score(add_binary_noise(image)).adversarial and not fast.score(image).adversarial


def test_noise_in_a_small_region_of_a_large_image_is_flagged(fast):
    image = load_sample_photo("coffee", (1920, 1080))
    image[333:557, 1001:1225] = add_binary_noise(image[333:557, 1001:1225])
    assert fast.score(image).adversarial


@pytest.mark.parametrize("format", ["PNG", "TIFF", "WEBP"])
def test_noise_in_alpha_is_flagged(fast, photos, format):
    translucent = hide_noise_in_alpha(photos[2])
    assert not fast.score(translucent.convert("RGB")).adversarial
    assert fast.score(encode_image(translucent, format, lossless=True)).adversarial


def test_faint_noise_in_alpha_is_flagged(fast, photos):
    assert fast.score(hide_noise_in_alpha(photos[2], min_alpha=240)).adversarial


def test_opaque_alpha_changes_nothing(fast, photos):
    assert fast.score(Image.fromarray(photos[0]).convert("RGBA")) == fast.score(photos[0])


def test_false_alarm_rate_holds_for_a_file_with_many_pages(fast, photos):
    noise = np.random.default_rng(0).standard_normal(photos[0].shape)
    pages = (np.rint(photos[0] + sigma * noise).clip(0, 255).astype(np.uint8) for sigma in np.geomspace(0.2, 12, 300))
    borderline = next(page for page in pages if fast.score(page).adversarial)
    result = fast.score(encode_pages([borderline, *photos[1:50]]))
    assert result.score == pytest.approx(fast.score(borderline).score, abs=1e-4)
    assert result.p_value == pytest.approx(1 - (1 - fast.score(borderline).p_value) ** 50, rel=0.2)
    assert not result.adversarial
    assert fast.score(encode_pages([*photos[1:50], add_binary_noise(photos[0])])).adversarial
