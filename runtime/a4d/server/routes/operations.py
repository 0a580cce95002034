"""Health checks and metrics."""

from typing import Any

from fastapi import FastAPI, HTTPException, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from a4d.server import schemas
from a4d.server.uploads import UploadService


def add_routes(app: FastAPI, uploads: UploadService) -> None:
    @app.get("/healthz")
    async def get_health() -> dict[str, str]:
        """Succeeds while the process serves requests."""
        return {"status": "ok", "method": uploads.detector.metadata.method, "backend": uploads.detector.backend}

    @app.get("/readyz", responses={503: {"model": schemas.ErrorBody, "description": "Not ready."}})
    async def get_readiness() -> dict[str, str]:
        """Fails while the server is shutting down, or cannot accept an upload."""
        if app.state.is_stopping() or not uploads.free_request_count:
            raise HTTPException(503, "shutting down" if app.state.is_stopping() else "overloaded")
        return {"status": "ready"}

    responses: dict[int | str, Any] = {200: {"content": {"text/plain": {}}}, 401: schemas.ERROR_RESPONSES[401]}

    @app.get("/metrics", response_class=Response, responses=responses)
    async def get_metrics() -> Response:
        """Prometheus metrics."""
        return Response(generate_latest(uploads.metrics.registry), media_type=CONTENT_TYPE_LATEST)
