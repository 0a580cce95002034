"""The HTTP server. Its modules need the `serve` extra."""

from a4d.image.limits import Limits

# A 50-megapixel photo passes.
UPLOAD_LIMITS = Limits(
    max_bytes=50_000_000, max_pixels=52_000_000, max_frames=200, max_total_pixels=200_000_000, max_pdf_seconds=20
)
DEFAULT_MAX_REQUESTS, DEFAULT_MAX_IMAGES = 256, 100
API_KEY_VARIABLE = "A4D_API_KEY"
