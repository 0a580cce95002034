"""The process that runs PDFium for `pdf.py`. It is a script that imports neither a4d nor numpy, to start quickly."""

import faulthandler
import hashlib
import json
import math
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from types import SimpleNamespace
from typing import Any

import pypdfium2 as pdfium
from PIL import Image
from pypdfium2 import raw

POINTS_PER_INCH = 72
MAX_PAGE_INCHES = 20  # a longer page is rendered at a proportionally lower resolution
MIN_IMAGE_SIDE = 16  # thinner images are rules and fills, and are scored only as part of their page
BASE_MEMORY_BYTES, MEMORY_BYTES_PER_PIXEL = 300_000_000, 20

Job = SimpleNamespace  # the fields of `Limits`, and the options of `read_pdf_frames`
Message = tuple[dict[str, Any], bytes]


class RefusedError(Exception):
    """The message is the text of the caller's `ImageError`."""


def generate_messages(content: bytes, job: Job) -> Iterator[Message]:
    """Yield the page sizes, each frame, and an empty message."""
    with closing(open_document(content)) as document:
        if len(document) > job.max_frames:
            raise RefusedError(f"page count {len(document)} exceeds the limit max_frames={job.max_frames}")
        document.init_forms()
        sizes = [compute_page_size(document.get_page_size(index), job.dpi) for index in range(len(document))]
        yield {"page_sizes": sizes}, b""
        digests = set()
        for index, size in enumerate(sizes):
            with closing(document[index]) as page, ExitStack() as cleanup_stack:
                objects = [] if job.pages_only else list(find_images(page, job.max_pixels, cleanup_stack))
                yield describe_frame(size, 3, is_page=True), render_page(page, size)
                for image in (extract_image(image_object, job.keep_alpha) for image_object in objects):
                    pixels = image.tobytes()
                    if (digest := (image.size, hashlib.sha256(pixels).digest())) not in digests:
                        digests.add(digest)
                        yield describe_frame(image.size, len(image.mode), is_page=False), pixels
    yield {}, b""


def describe_frame(size: tuple[int, int], channel_count: int, is_page: bool) -> dict[str, Any]:
    return {"width": size[0], "height": size[1], "channel_count": channel_count, "is_page": is_page}


def open_document(content: bytes) -> Any:
    try:
        return pdfium.PdfDocument(content)
    except pdfium.PdfiumError as error:
        if error.err_code in (raw.FPDF_ERR_PASSWORD, raw.FPDF_ERR_SECURITY):
            raise RefusedError("the PDF is encrypted; save a copy without a password") from None
        raise RefusedError("the PDF is malformed, or has no pages") from None


def compute_page_size(points: tuple[float, float], dpi: int) -> tuple[int, int]:
    scale = dpi * min(1 / POINTS_PER_INCH, MAX_PAGE_INCHES / max(points))
    return math.ceil(points[0] * scale), math.ceil(points[1] * scale)


def render_page(page: Any, size: tuple[int, int]) -> bytes:
    """Render the page with its annotations and form fields, as RGB."""
    with closing(pdfium.PdfBitmap.new_native(*size, raw.FPDFBitmap_BGR, rev_byteorder=True)) as bitmap:
        bitmap.fill_rect((255, 255, 255, 255), 0, 0, *size)
        arguments = bitmap, page, 0, 0, *size, 0, raw.FPDF_ANNOT | raw.FPDF_REVERSE_BYTE_ORDER
        raw.FPDF_RenderPageBitmap(*arguments)
        if page.formenv:
            raw.FPDF_FFLDraw(page.formenv, *arguments)
        return bytes(bitmap.buffer)


def find_images(page: Any, max_pixels: int, cleanup_stack: ExitStack) -> Iterator[Any]:
    """Yield the image objects in the page's content and annotations, at any depth of nested forms."""
    pending = [raw.FPDFPage_GetObject(page, index) for index in range(raw.FPDFPage_CountObjects(page))]
    annotations = [raw.FPDFPage_GetAnnot(page, index) for index in range(raw.FPDFPage_GetAnnotCount(page))]
    for annotation in annotations:
        cleanup_stack.callback(raw.FPDFPage_CloseAnnot, annotation)  # it owns its objects
        count = raw.FPDFAnnot_GetObjectCount(annotation)
        pending += [raw.FPDFAnnot_GetObject(annotation, index) for index in range(count)]
    while pending:
        kind = raw.FPDFPageObj_GetType(handle := pending.pop())
        if kind == raw.FPDF_PAGEOBJ_FORM:
            count = raw.FPDFFormObj_CountObjects(handle)
            pending += [raw.FPDFFormObj_GetObject(handle, index) for index in range(count)]
        elif kind == raw.FPDF_PAGEOBJ_IMAGE:
            width, height = (image := pdfium.PdfObject(handle, page=page, pdf=page.pdf)).get_px_size()
            if width * height > max_pixels:
                raise RefusedError(f"image size {width}x{height} exceeds the limit max_pixels={max_pixels}")
            if min(width, height) >= MIN_IMAGE_SIDE:
                yield image


def extract_image(image_object: Any, keep_alpha: bool) -> Image.Image:
    """Return the image's stored pixels as RGB or, if `keep_alpha` is set and its mask hides any, as RGBA."""
    with closing(image_object.get_bitmap()) as bitmap:
        image = bitmap.to_pil().convert("RGB")
    if keep_alpha:
        image_object.set_matrix(pdfium.PdfMatrix().scale(*image.size))
        with closing(image_object.get_bitmap(render=True, scale_to_original=False)) as bitmap:
            alpha = Image.frombytes("L", image.size, bytes(bitmap.buffer)[3::4])
        if alpha.getextrema() != (255, 255):
            image.putalpha(alpha)
    return image


def limit_memory(job: Job) -> None:
    if sys.platform == "linux":  # other systems do not enforce the limit
        import resource

        limit = BASE_MEMORY_BYTES + 2 * job.byte_count + MEMORY_BYTES_PER_PIXEL * job.max_pixels
        _, hard_limit = resource.getrlimit(resource.RLIMIT_AS)
        if hard_limit == resource.RLIM_INFINITY or limit < hard_limit:
            resource.setrlimit(resource.RLIMIT_AS, (limit, hard_limit))


def run_job(job: Job) -> None:
    """A watchdog ends the process at `max_pdf_seconds`. Time spent waiting for the reader does not count."""
    limit_memory(job)
    messages, remaining_seconds = generate_messages(sys.stdin.buffer.read(job.byte_count), job), job.max_pdf_seconds
    while True:
        start = time.monotonic()
        faulthandler.dump_traceback_later(max(remaining_seconds, 1e-3), exit=True)
        try:
            message, payload = next(messages)
        except StopIteration:
            return
        except RefusedError as error:
            message, payload = {"error": str(error)}, b""
        except MemoryError:
            message, payload = {"error": "the PDF needs too much memory"}, b""
        except Exception as error:
            message, payload = {"error": f"the PDF is malformed: {error}"}, b""
        finally:
            faulthandler.cancel_dump_traceback_later()
        remaining_seconds -= time.monotonic() - start
        sys.stdout.buffer.writelines([json.dumps(message).encode(), b"\n", payload])
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    while header := sys.stdin.buffer.readline():
        run_job(Job(**json.loads(header)))
