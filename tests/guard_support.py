"""Chat requests and PDFs for the tests of the guard, the server and the PDF reader."""

import base64
import io
import zlib

import numpy as np
from PIL import Image

from support import add_binary_noise, load_sample_photo


def make_clean_photo():
    return load_sample_photo("rocket", (320, 240))


def make_attacked_photo():
    return add_binary_noise(make_clean_photo(), 8)


def encode_base64(content):
    return base64.b64encode(content).decode()


def make_data_url(content, media_type="image/png"):
    return f"data:{media_type};base64,{encode_base64(content)}"


def decode_data_url(url):
    return base64.b64decode(url.rpartition(",")[2])


def decode_pixels(url):
    return np.asarray(Image.open(io.BytesIO(decode_data_url(url))))


def make_image_part(content):
    return {"type": "image_url", "image_url": {"url": make_data_url(content)}}


def make_anthropic_part(content, media_type="image/png"):
    source = {"type": "base64", "media_type": media_type, "data": encode_base64(content)}
    return {"type": "document" if media_type == "application/pdf" else "image", "source": source}


def make_pdf_part(content):
    return {"type": "file", "file": {"filename": "a.pdf", "file_data": make_data_url(content, "application/pdf")}}


def make_chat_request(*parts):
    return {"model": "m", "messages": [{"role": "user", "content": [{"type": "text", "text": "Describe it."}, *parts]}]}


def make_typeset_pdf(*page_images, **canvas_options):
    """Each page has text and, unless its entry is None, an image drawn at a size other than its own."""
    from reportlab.lib.utils import ImageReader
    from reportlab.pdfgen.canvas import Canvas

    canvas = Canvas(output := io.BytesIO(), **canvas_options)
    for image in page_images:
        for line in range(20):
            canvas.drawString(60, 780 - 16 * line, f"Line {line}: the quarterly figures are in the table that follows.")
        if image is not None:
            canvas.drawImage(ImageReader(Image.fromarray(image)), 60, 200, 130, 90, mask="auto")
        canvas.showPage()
    canvas.save()
    return output.getvalue()


def format_pdf_stream(content, entries=b""):
    content = zlib.compress(content, 1)
    return b"<<%b/Filter/FlateDecode/Length %d>>stream\n%b\nendstream" % (entries, len(content), content)


def assemble_pdf(page_entries, *objects, page_count=1):
    """`objects` are numbered from 3, and every page has `page_entries`."""
    kids = b" ".join(b"%d 0 R" % (3 + len(objects) + index) for index in range(page_count))
    pages = b"<</Type/Pages/MediaBox[0 0 200 200]/Count %d/Kids[%b]>>" % (page_count, kids)
    page = b"<</Type/Page/Parent 2 0 R%b>>" % page_entries
    output, offsets = bytearray(b"%PDF-1.7\n"), []
    for number, body in enumerate([b"<</Type/Catalog/Pages 2 0 R>>", pages, *objects, *[page] * page_count], 1):
        offsets.append(b"%010d 00000 n \n" % len(output))
        output += b"%d 0 obj\n%b\nendobj\n" % (number, body)
    size = len(offsets) + 1
    table = b"xref\n0 %d\n0000000000 65535 f \n%b" % (size, b"".join(offsets))
    return bytes(output) + table + b"trailer<</Size %d/Root 1 0 R>>\nstartxref\n%d\n%%%%EOF\n" % (size, len(output))
