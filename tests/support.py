import io
import json
import struct
import subprocess
import sys
import time
import zlib
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from a4d_eval.datasets.samples import list_sample_photos

ROOT = Path(__file__).parent.parent
A4D = [sys.executable, "-m", "a4d"]


def mark_soak(*values):
    """Return a parameter set that only `make soak` runs, because another covers the same code."""
    return pytest.param(*values, marks=pytest.mark.soak)


def run_command(*command, **options):
    return subprocess.run([str(part) for part in command], capture_output=True, text=True, **options)


def run_cli(*arguments, **options):
    return run_command(*A4D, *arguments, **options)


@contextmanager
def start_server(*command):
    """Run a server on a free loopback port, and yield a client for it and its process."""
    import httpx

    arguments = [*map(str, command), "--port", "0"]
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = next(line for line in process.stderr if line.startswith("listening on")).split()[-1]
            with httpx.Client(base_url=url, timeout=60, trust_env=False) as client:
                client.get("/readyz").raise_for_status()
                yield client, process
        finally:
            process.terminate()
            process.communicate()


def wait_until(predicate, timeout=30):
    deadline = time.monotonic() + timeout
    while not predicate():
        assert time.monotonic() < deadline, f"the condition did not hold within {timeout} seconds"
        time.sleep(0.02)


def parse_rows(process):
    return [json.loads(line) for line in process.stdout.splitlines()]


def assert_usage_error(process, *words):
    """Assert exit status 2 and a one-line message that contains `words`."""
    assert process.returncode == 2, process.stderr
    assert len(process.stderr.splitlines()) == 1, process.stderr
    assert all(word in process.stderr for word in words), process.stderr


def encode_image(image, format="PNG", **options):
    image = Image.fromarray(image) if isinstance(image, np.ndarray) else image
    image.save(buffer := io.BytesIO(), format, **options)
    return buffer.getvalue()


def make_truncated_jpegs(image):
    """Return what an interrupted download can leave. libjpeg reports none of them as an error."""
    complete = encode_image(image, "JPEG")
    start = complete[: len(complete) // 2].rstrip(b"\xff")
    return {
        "zeros.jpg": start.ljust(2 * len(complete), b"\0"),
        "closed.jpg": start + complete[-2:],
        "again.jpg": start + complete,
    }


def make_png_chunk(kind, data, crc_error=0):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data) ^ crc_error)


def make_files_with_odd_metadata(image):
    """Return valid images whose metadata Pillow refuses. Each has the pixels of the same format without metadata."""
    png, jpeg = encode_image(image), encode_image(image, "JPEG")
    chunks = {
        "icc": make_png_chunk(b"iCCP", b"profile\0\0" + zlib.compress(bytes(1_500_000))),
        "xmp": make_png_chunk(b"iTXt", b"XML:com.adobe.xmp\0\1\0\0\0" + zlib.compress(b" " * 2_000_000)),
        "crc": make_png_chunk(b"tEXt", b"Comment\0text", crc_error=1),
        "exif": make_png_chunk(b"eXIf", b"not TIFF"),
        "profile": make_png_chunk(b"tEXt", b"Raw profile type exif\0\nexif\n1\nnot hexadecimal"),
        "resolution": make_png_chunk(b"pHYs", b"\0"),
    }
    segments = {
        "exif": b"\xe1Exif\0\0not TIFF",
        "offset": b"\xe1Exif\0\0II*\0\xff\xff\xff\x7f",
        "icc": b"\xe2ICC_PROFILE\0",
        "jfif": b"\xe0JFIF\0",
        "adobe": b"\xeeAdobe",
        "photoshop": b"\xedPhotoshop 3.0\x008BIM\x03\xed",
    }
    files = {f"odd-{name}.png": png[:33] + chunk + png[33:] for name, chunk in chunks.items()}
    files |= {f"odd-late-{name}.png": png[:-12] + chunk + png[-12:] for name, chunk in chunks.items()}
    for name, segment in segments.items():
        files[f"odd-{name}.jpeg"] = (
            jpeg[:3] + segment[:1] + struct.pack(">H", len(segment) + 1) + segment[1:] + jpeg[2:]
        )
    return files | {"odd-exif.webp": encode_image(image, "WEBP", exif=b"not TIFF")}


def make_photo_crops(count, seed=0):
    """Different 224×224 photos, cut from the colour samples."""
    names = ("astronaut", "chelsea", "coffee", "motorcycle_left", "rocket", "china", "flower")
    sources = [Image.open(path).convert("RGB") for path in list_sample_photos() if path.stem in names]
    rng, crops = np.random.default_rng(seed), []
    for index in range(count):
        source = sources[index % len(sources)]
        side = int(rng.uniform(0.6, 0.98) * min(source.size))
        left, top = (int(rng.integers(extent - side)) for extent in source.size)
        crops.append(source.resize((224, 224), Image.Resampling.BICUBIC, (left, top, left + side, top + side)))
    return np.stack(crops)


def add_binary_noise(pixels, levels=8):
    noise = np.random.default_rng(0).choice([-levels, levels], pixels.shape)
    return (pixels + noise).clip(0, 255).astype(np.uint8)


def hide_noise_in_alpha(pixels, min_alpha=200):
    """Return an RGBA image whose colour channels are clean, and whose composites are not."""
    alpha = np.random.default_rng(0).choice([min_alpha, 255], pixels.shape[:2]).astype(np.uint8)
    return Image.fromarray(np.dstack([pixels, alpha]))


def load_sample_photo(name, size=None):
    image = Image.open(next(path for path in list_sample_photos() if path.stem == name)).convert("RGB")
    return np.array(image.resize(size or image.size))


def save_images(images, directory):
    directory.mkdir(parents=True, exist_ok=True)
    for index, image in enumerate(images):
        Image.fromarray(image).save(directory / f"{index:03}.png", compress_level=1)
    return directory


def apply_camera_orientation(image, orientation):
    """How a camera would store `image` under an EXIF orientation, and the tag to save with it."""
    steps = [None, "FLIP_LEFT_RIGHT", "ROTATE_180", "FLIP_TOP_BOTTOM", "TRANSPOSE", "ROTATE_90", "TRANSVERSE"]
    step = [*steps, "ROTATE_270"][orientation - 1]
    exif = Image.Exif()
    exif[274] = orientation
    return (image.transpose(Image.Transpose[step]) if step else image), exif
