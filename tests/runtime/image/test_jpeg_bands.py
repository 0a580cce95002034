import numpy as np
import pytest
import simplejpeg
from hypothesis import given, settings
from hypothesis import strategies as st

import a4d
from a4d.image import jpeg_bands
from a4d.image.decode import decode_frames
from support import encode_image

NOISE = np.random.default_rng(0).integers(256, size=(1100, 1000, 3), dtype=np.uint8)


@pytest.fixture(autouse=True)
def split_small_images(monkeypatch):
    monkeypatch.setattr(jpeg_bands, "MIN_PIXELS", 0)


def decode_in_bands(content):
    """Return the frame, and the number of parts that it was decoded in."""
    parts = []
    (frame,) = decode_frames(content, map_parts=lambda function, items: parts.extend(items) or map(function, items))
    return frame, len(parts)


@settings(max_examples=40)
@given(st.integers(17, 80), st.integers(800, 840), st.sampled_from([0, 1, 2]), st.integers(1, 3), st.booleans())
def test_bands_give_the_pixels_of_one_decode(width, height, subsampling, interval, counts_rows):
    options = {"restart_marker_rows" if counts_rows else "restart_marker_blocks": interval}
    content = encode_image(NOISE[:height, :width], "JPEG", subsampling=subsampling, **options)
    frame, part_count = decode_in_bands(content)
    assert part_count > 1 and np.array_equal(frame, simplejpeg.decode_jpeg(content))


@pytest.mark.parametrize("options", [{}, {"restart_marker_rows": 1, "progressive": True}, {"restart_marker_rows": 40}])
def test_other_files_are_decoded_whole(options):
    frame, part_count = decode_in_bands(content := encode_image(NOISE[:800, :64], "JPEG", **options))
    assert part_count == 0 and np.array_equal(frame, simplejpeg.decode_jpeg(content))


@settings(max_examples=150)
@given(st.integers(2, 700) | st.integers(2, 5000), st.integers(0, 3), st.binary(max_size=3) | st.just(b"\xff\xd3"))
def test_damaged_file_has_the_same_outcome_on_any_number_of_threads(offset, length, replacement):
    def get_outcome(decode):
        try:
            return decode().tobytes()
        except a4d.ImageError as error:
            return str(error)

    content = encode_image(NOISE[:320, :32], "JPEG", restart_marker_rows=1)
    content = content[:offset] + replacement + content[offset + length :]
    assert get_outcome(lambda: decode_in_bands(content)[0]) == get_outcome(lambda: next(decode_frames(content)))


def test_detector_decodes_one_image_in_bands(monkeypatch):
    content, calls = encode_image(NOISE, "JPEG", restart_marker_rows=1), []
    with a4d.Detector(backend="cpu", threads=1) as detector:
        expected, decode_jpeg = detector.score(content), simplejpeg.decode_jpeg
    monkeypatch.setattr(simplejpeg, "decode_jpeg", lambda *a, **options: calls.append(1) or decode_jpeg(*a, **options))
    with a4d.Detector(backend="cpu", threads=2) as detector:
        assert detector.score(content) == expected and len(calls) > 1
