import asyncio
import io
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

import a4d
from a4d.image.decode import decode_frames
from guard_support import assemble_pdf, format_pdf_stream, make_attacked_photo, make_clean_photo, make_typeset_pdf
from support import encode_image, parse_rows, run_cli

IMAGE_ENTRIES = b"/Subtype/Image/Width %d/Height %d/ColorSpace/DeviceRGB/BitsPerComponent 8"
IMAGE_PAGE = b"/Contents 3 0 R/Resources<</XObject<</I 4 0 R>>>>"
DRAW_IMAGE = format_pdf_stream(b"100 0 0 100 0 0 cm /I Do")


@pytest.fixture(scope="module")
def detector():
    with a4d.Detector(backend="cpu", threads=1) as opened:
        yield opened


def test_frames_are_the_pages_and_each_distinct_image_at_its_own_resolution():
    photo = make_clean_photo()
    frames = list(decode_frames(make_typeset_pdf(photo, None, photo)))
    assert [frame.shape for frame in frames] == [(1170, 827, 3), photo.shape, (1170, 827, 3), (1170, 827, 3)]
    assert np.array_equal(frames[1], photo)
    assert frames[0][767:891, 84:263].mean((0, 1)) == pytest.approx(photo.mean((0, 1)), abs=3)
    assert frames[2].min() < 50 < 240 < frames[2].mean()  # black text on white


def test_an_images_mask_becomes_its_alpha_channel():
    image = np.dstack([make_clean_photo(), np.random.default_rng(0).integers(0, 256, (240, 320), np.uint8)])
    assert np.array_equal(list(decode_frames(make_typeset_pdf(image), keep_alpha=True))[1], image)


def test_images_in_annotations_and_deeply_nested_forms_are_found():
    photo = make_clean_photo()
    image = format_pdf_stream(photo.tobytes(), IMAGE_ENTRIES % (320, 240))
    form = b"/Subtype/Form/BBox[0 0 200 200]/Resources<</XObject<</I %d 0 R>>>>"
    forms = [format_pdf_stream(b"/I Do", form % number) for number in range(5, 25)]
    annotation = b"/Annots[<</Subtype/Stamp/Rect[0 0 200 200]/AP<</N 4 0 R>>>>]"
    for page_entries in (IMAGE_PAGE, annotation):
        assert np.array_equal(list(decode_frames(assemble_pdf(page_entries, DRAW_IMAGE, *forms, image)))[1], photo)


def test_every_interface_flags_an_attack_on_a_later_page(detector, tmp_path):
    clean, attacked = (make_typeset_pdf(None, photo) for photo in (make_clean_photo(), make_attacked_photo()))
    (path := tmp_path / "attacked.pdf").write_bytes(attacked)
    assert [result.adversarial for result in detector.score_many([clean, path, io.BytesIO(attacked)])] == [0, 1, 1]
    assert asyncio.run(detector.score_async(attacked)).adversarial
    assert [row["adversarial"] for row in parse_rows(run_cli("score", path, "--format", "jsonl"))] == [True]


def test_concurrent_pdfs_get_their_own_frames():
    photos = [np.full((32, 32, 3), value, np.uint8) for value in range(12)]
    with ThreadPoolExecutor(3) as pool:
        frames = list(pool.map(lambda content: list(decode_frames(content))[1], map(make_typeset_pdf, photos)))
    assert np.array_equal(frames, photos)


def test_unreadable_pdfs_get_an_error_that_names_the_cause(detector):
    complete = make_typeset_pdf(make_clean_photo())
    broken_jpeg = b"<<%b/Filter/DCTDecode/Length 4>>stream\njunk\nendstream" % (IMAGE_ENTRIES % (64, 64))
    for content, cause in [
        (make_typeset_pdf(None, encrypt="password"), "encrypted"),
        (complete[: len(complete) // 2], "truncated"),
        (b"%PDF-1.7\njunk\n%%EOF", "malformed"),
        (assemble_pdf(IMAGE_PAGE, DRAW_IMAGE, broken_jpeg), "malformed"),
        (assemble_pdf(b"", page_count=1001), "page count 1001 exceeds the limit max_frames=1000"),
        (assemble_pdf(IMAGE_PAGE, DRAW_IMAGE, format_pdf_stream(b"", IMAGE_ENTRIES % (20000, 20000))), "max_pixels"),
    ]:
        with pytest.raises(a4d.ImageError, match=cause):
            detector.score(content)
    assert not detector.score(complete).adversarial


def test_limits_cover_total_pixels_and_time():
    slow_page = format_pdf_stream(b"/G gs " + b"0 0 m 14400 14400 l 14400 0 l f\n" * 100_000)
    slow_pdf = assemble_pdf(b"/MediaBox[0 0 14400 14400]/Contents 3 0 R", slow_page)
    limits = a4d.Limits(max_total_pixels=4_100_000, max_pdf_seconds=1)
    with a4d.Detector(backend="cpu", threads=1, limits=limits) as detector:
        with pytest.raises(a4d.ImageError, match="max_total_pixels"):
            detector.score(make_typeset_pdf(*[None] * 5))
        with pytest.raises(a4d.ImageError, match="max_pdf_seconds=1"):
            detector.score(slow_pdf)
        assert detector.score(encode_image(make_clean_photo(), "PDF", quality=95)).error is None


def test_a_worker_that_was_killed_while_idle_is_replaced():
    content = make_typeset_pdf(None)
    list(decode_frames(content))
    workers = [child for child in psutil.Process().children() if "pdf_worker.py" in " ".join(child.cmdline())]
    assert workers
    for worker in workers:
        worker.kill()
        worker.wait()
    assert len(list(decode_frames(content))) == 1
