import numpy as np
import pytest
from PIL import Image

from a4d.pipeline.distinct_views import DistinctViewCounter
from support import add_binary_noise, encode_image


def encode_pages(pages):
    first, *rest = map(Image.fromarray, pages)
    return encode_image(first, "TIFF", save_all=True, append_images=rest)


def test_repeated_page_or_one_translucent_pixel_does_not_raise_the_threshold(fast, photos):
    expected = fast.score(photos[0])
    assert fast.score(encode_pages([photos[0]] * 5)) == expected
    translucent = np.dstack([photos[0], np.full((224, 224), 255, np.uint8)])
    translucent[100, 100, 3] = 254
    assert fast.score(Image.fromarray(translucent)).p_value == pytest.approx(expected.p_value, rel=0.1)


def test_distinct_pages_each_count_once(fast, photos):
    result = fast.score(encode_pages(photos[:3]))
    assert result == fast.score(encode_pages([*photos[:3]] * 2))
    assert result.p_value > min(page.p_value for page in fast.score_many(photos[:3]))


def test_view_that_counts_as_a_repeat_is_still_scored(fast, photos):
    clean = photos[0] // 2 + 64
    attacked, counter = add_binary_noise(clean), DistinctViewCounter()
    for pixels in (clean, attacked):
        counter.add_view(pixels)
    assert counter.count == 1
    assert fast.score(encode_pages([clean, attacked, clean])) == fast.score(attacked)
    assert fast.score(attacked).adversarial


@pytest.mark.parametrize("format", ["PNG", "TIFF"])
def test_16_bit_grey_is_scored_both_scaled_and_clipped(fast, photos, format):
    attacked = add_binary_noise(photos[0, ..., 1] // 2 + 64, 16)
    expected = fast.score(Image.fromarray(attacked)).score
    assert expected > fast.score(np.zeros_like(photos[0])).score
    low_byte, high_byte = attacked.astype(np.uint16), attacked.astype(np.uint16) * 257
    assert [fast.score(encode_image(samples, format)).score for samples in (low_byte, high_byte)] == [expected] * 2
