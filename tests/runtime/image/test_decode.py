import io
import os
import struct
import sys
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageFile, ImageOps

import a4d
from a4d.image.decode import read_native_frame
from a4d.image.resize import read_first_frame
from support import (
    add_binary_noise,
    apply_camera_orientation,
    encode_image,
    make_files_with_odd_metadata,
    make_photo_crops,
    make_png_chunk,
    make_truncated_jpegs,
    mark_soak,
    run_command,
)

PHOTO = Image.fromarray(make_photo_crops(1)[0]).resize((97, 61))
FORMATS = ("JPEG", "PNG", "GIF", "BMP", "WEBP", "AVIF", "TIFF")
FILES = [encode_image(PHOTO, name) for name in FORMATS] + [
    encode_image(PHOTO, name, save_images=True, append_images=[PHOTO.rotate(9)])
    for name in ("GIF", "PNG", "TIFF", "WEBP")
]


def compute_pixel_difference(source, expected):
    return np.abs(read_first_frame(source).astype(int) - read_first_frame(expected))


def make_png_header(width, height):
    header = make_png_chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + make_png_chunk(b"IDAT", b"")


@pytest.mark.parametrize(("format", "options"), [("PNG", {}), ("BMP", {}), ("TIFF", {}), ("WEBP", {"lossless": True})])
def test_lossless_formats_give_the_same_pixels(format, options):
    assert not compute_pixel_difference(encode_image(PHOTO, format, **options), PHOTO).any()


@pytest.mark.parametrize(
    ("mode", "format", "options"),
    [
        ("RGB", "JPEG", {"progressive": True}),
        ("L", "JPEG", {}),
        ("CMYK", "JPEG", {}),
        ("RGB", "AVIF", {}),
        ("RGB", "GIF", {}),
    ],
)
def test_lossy_formats_give_similar_pixels(mode, format, options):
    image = PHOTO.convert(mode)
    assert compute_pixel_difference(encode_image(image, format, quality=95, **options), image.convert("RGB")).mean() < 4


@pytest.mark.parametrize("format", ["PNG", "TIFF"])
def test_sixteen_bits_are_scaled_not_clipped(format):
    grey = np.asarray(PHOTO.convert("L"))
    assert not compute_pixel_difference(encode_image(grey.astype(np.uint16) * 257, format), Image.fromarray(grey)).any()


@pytest.mark.parametrize("format", ["PNG", "TIFF", "WEBP", "JPEG", "AVIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_rotation_is_applied_once(format, orientation):
    stored, exif = apply_camera_orientation(PHOTO, orientation)
    options = {"JPEG": {"quality": 98}, "AVIF": {"quality": 98}, "WEBP": {"lossless": True}}.get(format, {})
    assert compute_pixel_difference(encode_image(stored, format, exif=exif, **options), PHOTO).mean() <= (
        3 if "quality" in options else 0
    )


def test_colour_under_transparency_is_scored():
    hidden = PHOTO.convert("RGBA")
    hidden.putalpha(0)
    assert not compute_pixel_difference(encode_image(hidden), PHOTO).any()


@pytest.mark.parametrize(("format", "options"), [("PNG", {}), ("TIFF", {}), ("WEBP", {"lossless": True})])
def test_an_animation_gets_its_most_suspicious_frame(fast, photos, format, options):
    first, *rest = map(Image.fromarray, [photos[0], add_binary_noise(photos[1]), photos[2]])
    result = fast.score(encode_image(first, format, save_images=True, append_images=rest, **options))
    assert result.adversarial
    assert result.score == pytest.approx(fast.score(add_binary_noise(photos[1])).score, abs=1e-4)


def test_an_mpo_gets_its_primary_image(fast, photos):
    primary, preview = Image.fromarray(photos[0]), Image.fromarray(add_binary_noise(photos[1], 20))
    assert fast.score(encode_image(primary, "MPO", save_images=True, append_images=[preview])) == fast.score(
        encode_image(primary, "JPEG")
    )


@pytest.mark.parametrize(
    ("array", "fix"),
    [
        (np.zeros((224, 224, 3), np.float32), "0-255"),
        (np.full((224, 224, 3), np.nan), "NaN"),
        (np.zeros((224, 224, 3), np.int64), "uint8"),
        (np.zeros((3, 224, 224), np.uint8), "transpose"),
        (np.zeros((224, 224, 4), np.uint8), "alpha"),
        (np.zeros((224, 224), np.uint8), "three channels"),
        (np.zeros((2, 224, 224, 3), np.uint8), "score_many"),
        (np.zeros((0, 5, 3), np.uint8), "no pixels"),
        (None, "pass a path"),
    ],
)
def test_a_wrong_array_is_an_error_that_names_the_fix(fast, array, fix):
    with pytest.raises(a4d.ImageError, match=fix):
        fast.score(array)


@pytest.mark.parametrize("size", [(13_000, 13_000), (60_000, 60_000), (2010, 10)])
def test_oversized_image_is_refused_from_the_header(fast, size):
    with pytest.raises(a4d.ImageError, match="limit"):
        fast.score(make_png_header(*size))


def test_too_many_frames_or_bytes_are_refused(fast, tmp_path):
    first, *rest = (Image.new("L", (2, 2), index % 256) for index in range(1001))
    with (large := tmp_path / "large.png").open("wb") as file:
        file.truncate(400_000_001)
    for source in (
        large,
        *(encode_image(first, name, save_images=True, append_images=rest) for name in ("GIF", "TIFF")),
    ):
        with pytest.raises(a4d.ImageError, match="limit"):
            fast.score(source)


def test_progressive_jpeg_with_endless_scans_is_refused(fast):
    content = encode_image(PHOTO, "JPEG", progressive=True)
    with pytest.raises(a4d.ImageError, match="scan count"):
        fast.score(content[:-2] + content[content.rindex(b"\xff\xda") : -2] * 500 + content[-2:])


def test_limits_are_an_argument(model):
    pages = encode_image(PHOTO, "TIFF", save_all=True, append_images=[PHOTO])
    for name, value in [
        ("max_bytes", len(pages)),
        ("max_pixels", 97 * 61),
        ("max_frames", 2),
        ("max_total_pixels", 2 * 97 * 61),
        ("max_aspect_ratio", 2),
    ]:
        assert a4d.Detector(model(), "cpu", limits=a4d.Limits(**{name: value})).score(pages).error is None
        with pytest.raises(a4d.ImageError, match=f"{name}={value - 1}"):
            a4d.Detector(model(), "cpu", limits=a4d.Limits(**{name: value - 1})).score(pages)
    with pytest.raises(a4d.ImageError, match="max_pixels=100"):
        a4d.Detector(model(), "cpu", limits=a4d.Limits(max_pixels=100)).score(np.asarray(PHOTO))
    with pytest.raises(ValueError, match="max_frames=0"):
        a4d.Limits(max_frames=0)


@pytest.mark.parametrize(
    ("name", "content"), make_files_with_odd_metadata(PHOTO).items(), ids=lambda v: v[:30] if isinstance(v, str) else ""
)
@pytest.mark.filterwarnings("error")
def test_odd_metadata_does_not_change_the_score(fast, name, content):
    assert fast.score(content) == fast.score(encode_image(PHOTO, name.rpartition(".")[2]))


def test_orientation_in_oversized_xmp_is_applied(fast):
    png = encode_image(apply_camera_orientation(PHOTO, 6)[0])
    xmp = zlib.compress(b" " * 2_000_000 + b'tiff:Orientation="6"')
    assert fast.score(
        png[:33] + make_png_chunk(b"iTXt", b"XML:com.adobe.xmp\0\1\0\0\0" + xmp) + png[33:]
    ) == fast.score(PHOTO)


@pytest.mark.parametrize("options", [{"subsampling": 0}, {"subsampling": 1}, {"progressive": True}, {"keep_rgb": True}])
def test_jpeg_pixels_equal_pillows(options):
    content = encode_image(PHOTO, "JPEG", **options)
    assert np.array_equal(read_native_frame(content), Image.open(io.BytesIO(content)))


@pytest.mark.slow
def test_ninety_megapixels_are_scored_under_warnings_as_errors_which_still_reach_the_host(tmp_path):
    Image.new("L", (10_000, 9_000), 90).save(path := tmp_path / "large.tiff", compression="tiff_lzw")
    script = f"import a4d, PIL.Image; print(a4d.Detector().score({str(path)!r})); PIL.Image.open({str(path)!r})"
    process = run_command(sys.executable, "-W", "error", "-c", script)
    assert "adversarial=False" in process.stdout and "DecompressionBombWarning" in process.stderr


@pytest.mark.parametrize("index", range(len(FILES)))
@pytest.mark.parametrize("share", [0.3, 0.9])
@pytest.mark.parametrize("allow_truncated", [False, True])
def test_a_truncated_image_is_an_error(fast, index, share, allow_truncated, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", allow_truncated)
    with pytest.raises(a4d.ImageError):
        fast.score(FILES[index][: int(share * len(FILES[index]))])


@pytest.mark.parametrize("mode", ["RGB", "L", "CMYK"])
def test_truncated_jpeg_that_still_decodes_is_an_error(fast, mode):
    for content in make_truncated_jpegs(PHOTO.convert(mode)).values():
        for source in (content, Image.open(io.BytesIO(content))):
            with pytest.raises(a4d.ImageError):
                fast.score(source)


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_blocks": 1}, {"optimize": True}])
@pytest.mark.parametrize("trailer", [b"", b"a video\xff\xd9 follows\xff\xda"])
def test_complete_jpeg_with_grey_corner_or_trailer_is_scored(options, trailer):
    padded = ImageOps.expand(PHOTO, 40, (128, 128, 128))
    assert compute_pixel_difference(encode_image(padded, "JPEG", quality=95, **options) + trailer, padded).mean() < 2


@pytest.mark.parametrize(("tags", "cause"), [({50706: b"\1\4\0\0"}, "RAW"), ({339: 2}, "signed")])
def test_raw_or_signed_tiff_is_an_error(fast, tags, cause):
    with pytest.raises(a4d.ImageError, match=cause):
        fast.score(encode_image(PHOTO.convert("L"), "TIFF", tiffinfo=tags))


@pytest.mark.parametrize("format", ["JPEG", "GIF"])
def test_threads_may_share_an_image_that_is_not_yet_loaded(fast, photos, format):
    first, second = Image.fromarray(photos[0]), Image.fromarray(add_binary_noise(photos[1]))
    content = encode_image(first, format, **({"save_all": True, "append_images": [second]} if format == "GIF" else {}))
    with ThreadPoolExecutor(4) as pool:
        for _ in range(20):
            assert list(pool.map(fast.score, [Image.open(io.BytesIO(content))] * 4)) == [fast.score(content)] * 4


@pytest.mark.parametrize("format", ["EPS", "PPM", "ICO"])
def test_only_the_listed_decoders_run(fast, format):
    with pytest.raises(a4d.ImageError, match="not an image that a4d reads"):
        fast.score(encode_image(PHOTO, format))


def test_a_pipe_is_not_opened(fast, tmp_path):
    os.mkfifo(tmp_path / "pipe.png")
    with pytest.raises(a4d.ImageError, match="regular file"):
        fast.score(tmp_path / "pipe.png")


@pytest.mark.parametrize("example_count", [150, mark_soak(2000)])
@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")
def test_every_mutation_gets_a_row(fast, example_count):
    edit = st.tuples(st.integers(0, 200) | st.integers(0, 40_000), st.binary(max_size=4), st.integers(0, 4))
    expected = fast.score(PHOTO).score

    @settings(max_examples=example_count)
    @given(st.integers(0, len(FILES) - 1), st.lists(edit, max_size=4))
    def check_mutation(index, edits):
        mutated = bytearray(FILES[index])
        for at, inserted, removed in edits:
            mutated[at % len(mutated) : at % len(mutated) + removed] = inserted
        first, second = fast.score_many([bytes(mutated), PHOTO])
        assert first.error or np.isfinite(first.score)
        assert second.score == pytest.approx(expected, abs=1e-4)

    check_mutation()


def test_public_pngs_match_their_renderings(data):
    pngs = sorted((data / "formats" / "pngsuite").rglob("*.png"))
    assert len(pngs) >= 15
    for png in pngs:
        # Pillow drops the low byte of 16-bit colour, where the renderings round it.
        assert compute_pixel_difference(png, Image.open(png.with_suffix(".bmp")).convert("RGB")).max() <= 2 * (
            "16" in png.stem
        ), png


def test_public_exif_samples_are_upright(data):
    upright, *others = sorted((data / "formats" / "exif").glob("*.jpg"))
    assert len(others) >= 7
    assert all(compute_pixel_difference(path, upright).mean() < 4 for path in others)
