"""The page at `/`, with its script and style sheet."""

from importlib.util import find_spec
from pathlib import Path
from string import Template

from fastapi import FastAPI, Response

from a4d.image.decode import FORMATS
from a4d.image.limits import Limits

PAGE_DIRECTORY = Path(__file__).parent.with_name("page")
OPTIONAL_FORMATS = {"HEIC": "pillow_heif", "PDF": "pypdfium2"}
CONTENT_SECURITY_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src data: blob:; connect-src 'self'; "
    "frame-ancestors 'none'"
)


def add_routes(app: FastAPI, limits: Limits, has_api_key: bool) -> None:
    page = Template((PAGE_DIRECTORY / "index.html").read_text("utf-8")).substitute(
        formats=", ".join([*FORMATS, *(name for name, module in OPTIONAL_FORMATS.items() if find_spec(module))]),
        max_bytes=limits.max_bytes,
        max_megabytes=f"{limits.max_bytes / 1e6:g}",
        max_megapixels=f"{limits.max_pixels / 1e6:g}",
        max_frames=limits.max_frames,
        key_attribute="" if has_api_key else "hidden",
    )
    _add_file_route(app, "/", page, "text/html")
    for name, media_type in {"page.js": "text/javascript", "page.css": "text/css"}.items():
        _add_file_route(app, f"/{name}", (PAGE_DIRECTORY / name).read_text("utf-8"), media_type)


def _add_file_route(app: FastAPI, path: str, text: str, media_type: str) -> None:
    @app.get(path, include_in_schema=False)
    async def get_file() -> Response:
        return Response(text, media_type=media_type, headers={"Content-Security-Policy": CONTENT_SECURITY_POLICY})
