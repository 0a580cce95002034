import time

import pytest

from support import encode_image


@pytest.mark.parametrize("encode", [encode_image, lambda pixels: pixels])
def test_live_source_gets_each_result_before_its_next_frame(fast, photos, encode):
    produced = []

    def generate_frames():
        for photo in photos[:5]:
            time.sleep(1 / 30)
            produced.append(photo)
            yield encode(photo)

    assert [len(produced) for _ in fast.score_many(generate_frames())] == [1, 2, 3, 4, 5]


def test_finished_results_precede_the_source_exception(fast, photos):
    def generate_then_fail():
        yield from (encode_image(photo, "BMP") for photo in photos[:25])
        raise OSError("the camera was unplugged")

    results = []
    with pytest.raises(OSError, match="unplugged"):
        results.extend(fast.score_many(generate_then_fail()))
    assert len(results) == 25
