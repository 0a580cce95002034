"""The FastAPI application and its routes."""

import asyncio
import base64
import io
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

import numpy as np
from fastapi import FastAPI, HTTPException, Request, Response
from fastapi.responses import HTMLResponse, JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from a4d import __version__
from a4d.detector import Detector
from a4d.explain import draw_ranked_heat_map, explain
from a4d.result import Result
from a4d.server import DEFAULT_MAX_REQUESTS, schemas
from a4d.server.uploads import UploadService, is_multipart

PAGE = Path(__file__).with_name("page.html")
PAGE_POLICY = (
    "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data:; connect-src 'self'"
)


def create_app(detector: Detector, expose_scores: bool = False, max_requests: int = DEFAULT_MAX_REQUESTS) -> FastAPI:
    """Build the application that `a4d serve` runs.

    Args:
        detector: An open detector, usually with `limits=a4d.server.UPLOAD_LIMITS`.
        expose_scores: Whether responses include `score` and `p_value`.
        max_requests: The number of uploads in progress above which a request gets status 503.

    Returns:
        The application. Further routes can receive and score uploads through its `state.uploads`.
    """
    uploads, page = UploadService(detector, max_requests), PAGE.read_text("utf-8")
    drawing_thread = ThreadPoolExecutor(1, "a4d-explain")

    @asynccontextmanager
    async def warm_up(app: FastAPI) -> AsyncIterator[None]:
        await detector.score_async(np.ones((1, 1, 3), np.uint8))  # compiles the model for views with crops
        yield

    # The interactive docs would load scripts from another host.
    app = FastAPI(title="a4d", version=__version__, lifespan=warm_up, docs_url=None, redoc_url=None)
    app.state.uploads, app.state.is_stopping = uploads, lambda: False

    def format_result(result: Result) -> dict[str, Any]:
        return result.to_dict() if expose_scores or result.error else {"adversarial": result.adversarial}

    def draw_heat_map(content: bytes) -> str:
        (explain if expose_scores else draw_ranked_heat_map)(detector, content).save(png := io.BytesIO(), "PNG")
        return f"data:image/png;base64,{base64.b64encode(png.getbuffer()).decode()}"

    @app.post(
        "/v1/score",
        response_model=schemas.Verdict | list[schemas.FileVerdict | schemas.FileError],
        responses=schemas.ERROR_RESPONSES,
        openapi_extra=schemas.RAW_OR_FORM_BODY,
    )
    async def score_upload(request: Request) -> JSONResponse:
        """Score the image in the body. A multipart form gets a list, with one entry for each file."""
        async with uploads.accept_upload(request) as upload:
            if not is_multipart(request):
                return JSONResponse(format_result((await upload.score_image(await upload.read_body()))[0]))
            files = await upload.read_files()
            results = await upload.score_images([content for _, content in files])
            return JSONResponse([{"filename": name} | format_result(r) for (name, _), r in zip(files, results)])

    @app.post(
        "/v1/explain",
        response_model=schemas.Explanation,
        responses=schemas.ERROR_RESPONSES,
        openapi_extra=schemas.RAW_BODY,
    )
    async def explain_upload(request: Request) -> JSONResponse:
        """Score the image in the body, and draw its heat map."""
        async with uploads.accept_upload(request) as upload:
            result, _ = await upload.score_image(content := await upload.read_body())
            heat_map = await asyncio.wrap_future(drawing_thread.submit(draw_heat_map, content))
            return JSONResponse(format_result(result) | {"heat_map": heat_map})

    @app.get("/healthz")
    async def get_health() -> dict[str, str]:
        """Succeeds while the process serves requests."""
        return {"status": "ok", "method": detector.metadata.method, "backend": detector.backend}

    @app.get("/readyz", responses={503: {"model": schemas.ErrorBody, "description": "Not ready."}})
    async def get_readiness() -> dict[str, str]:
        """Fails while the server is shutting down, or cannot accept an upload."""
        if app.state.is_stopping() or not uploads.free_request_count:
            raise HTTPException(503, "shutting down" if app.state.is_stopping() else "overloaded")
        return {"status": "ready"}

    @app.get("/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
    async def get_metrics() -> Response:
        """Prometheus metrics."""
        return Response(generate_latest(uploads.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/", include_in_schema=False)
    async def get_page() -> HTMLResponse:
        return HTMLResponse(page, headers={"Content-Security-Policy": PAGE_POLICY})

    return app
