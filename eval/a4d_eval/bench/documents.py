"""The PDFs that `a4d_eval.bench.guard` scores."""

import io
import textwrap
from collections.abc import Sequence
from contextlib import closing
from pydoc_data.topics import topics

import numpy as np
from PIL import Image, ImageFilter
from reportlab.lib.utils import ImageReader
from reportlab.pdfgen.canvas import Canvas

from a4d.image.arrays import Pixels
from a4d.image.limits import DEFAULT_ADMISSION
from a4d.image.pdf import read_pdf_frames

FONTS = ("Times-Roman", "Helvetica", "Courier", "Times-Italic")
TEXT = " ".join(" ".join(topics.values()).split())  # Python's language reference


def make_typeset_pdf(images: Sequence[Pixels | str], seed: int, page_count: int = 1) -> bytes:
    """A4 pages of text, with `images` on the first. An array is stored without loss, and a JPEG file as it is."""
    rng, canvas = np.random.default_rng(seed), Canvas(output := io.BytesIO())
    font, size = FONTS[rng.integers(len(FONTS))], int(rng.integers(8, 13))
    for page_images in [images, *[[]] * (page_count - 1)]:
        start, bottom = int(rng.integers(len(TEXT) - 10_000)), 380 if page_images else 60
        canvas.setFont(font, size)
        for top, line in zip(range(780, bottom, -size - 3), textwrap.wrap(TEXT[start : start + 10_000], 850 // size)):
            canvas.drawString(55, top, line)
        for image in page_images:
            reader = ImageReader(image if isinstance(image, str) else Image.fromarray(image))
            canvas.drawImage(reader, 55, 60, rng.uniform(150, 480), 300, preserveAspectRatio=True)
        canvas.showPage()
    canvas.save()
    return output.getvalue()


def make_scanned_pdf(original: bytes, seed: int) -> bytes:
    """Simulate a scan of the first page: skew, blur, the paper's tone and noise, in colour, grey or black and white."""
    rng = np.random.default_rng(seed)
    dpi, mode = int(rng.choice([150, 200, 300])), str(rng.choice(["RGB", "L", "1"]))
    with closing(read_pdf_frames(original, False, DEFAULT_ADMISSION, dpi=dpi, pages_only=True)) as pages:
        (page,) = map(Image.fromarray, pages)
    page = page if mode == "RGB" else page.convert("L")
    page = page.rotate(rng.uniform(-1, 1), Image.Resampling.BILINEAR, fillcolor="white")
    pixels = np.asarray(page.filter(ImageFilter.BoxBlur(rng.uniform(0.3, 0.8)))) * np.float32(rng.uniform(0.82, 0.92))
    pixels += 15 + rng.uniform(1, 4) * rng.standard_normal(pixels.shape, np.float32)
    scan = Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).convert(mode, dither=Image.Dither.NONE)
    jpeg_options = {} if mode == "1" else {"quality": int(rng.integers(50, 91))}
    scan.save(output := io.BytesIO(), "PDF", resolution=dpi, **jpeg_options)
    return output.getvalue()


def make_empty_pdf(page_count: int) -> bytes:
    """Written directly, since a PDF library takes minutes for 100,000 pages."""
    kids = b" ".join(b"%d 0 R" % (3 + index) for index in range(page_count))
    objects = [
        b"/Type/Catalog/Pages 2 0 R",
        b"/Type/Pages/MediaBox[0 0 595 842]/Count %d/Kids[%b]" % (page_count, kids),
    ]
    body, table = bytearray(b"%PDF-1.7\n"), bytearray(b"xref\n0 %d\n0000000000 65535 f \n" % (page_count + 3))
    for number, entries in enumerate([*objects, *[b"/Type/Page/Parent 2 0 R"] * page_count], 1):
        table += b"%010d 00000 n \n" % len(body)
        body += b"%d 0 obj<<%b>>endobj\n" % (number, entries)
    return bytes(body + table) + b"trailer<</Size %d/Root 1 0 R>>\nstartxref\n%d\n%%%%EOF\n" % (
        page_count + 3,
        len(body),
    )
