"""Assembles the FastAPI application."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import numpy as np
from fastapi import FastAPI
from fastapi.telemetry import TelemetryConfig

from a4d import __version__
from a4d.detector import Detector
from a4d.guard import Policy
from a4d.server import DEFAULT_MAX_REQUESTS
from a4d.server.access import AccessMiddleware, read_api_key
from a4d.server.routes import guard, operations, page, scoring
from a4d.server.uploads import UploadService

NO_TELEMETRY: TelemetryConfig = {"tracing": False, "metrics": False, "logs": False, "auto_configure": False}


def create_app(
    detector: Detector,
    expose_scores: bool = False,
    max_requests: int = DEFAULT_MAX_REQUESTS,
    *,
    policy: Policy | None = None,
    api_key: str | None = None,
) -> FastAPI:
    """Build the application that `a4d serve` runs.

    Args:
        detector: An open detector, usually with `limits=a4d.server.UPLOAD_LIMITS`.
        expose_scores: Whether responses include `score` and `p_value`.
        max_requests: The number of uploads in progress above which a request gets status 503.
        policy: What `/v1/guard` does with flagged and unscored images. The default is `Policy()`, which blocks both.
        api_key: The key that clients must send. The default is the environment variable `A4D_API_KEY`, if it is set.

    Returns:
        The application. Further routes can receive and score uploads through its `state.uploads`, and need the key too.

    Raises:
        A4dError: The detector's calibration does not support `policy.block_rate`.
    """
    policy, api_key = policy or Policy(), api_key or read_api_key()
    policy.check_block_rate(detector.metadata)
    uploads = UploadService(detector, max_requests)

    @asynccontextmanager
    async def warm_up(app: FastAPI) -> AsyncIterator[None]:
        await detector.score_async(np.ones((1, 1, 3), np.uint8))  # compiles the model for views with crops
        yield

    # The interactive docs would load scripts from another host.
    app = FastAPI(
        title="a4d", version=__version__, lifespan=warm_up, docs_url=None, redoc_url=None, telemetry=NO_TELEMETRY
    )
    app.state.uploads, app.state.has_api_key, app.state.is_stopping = uploads, bool(api_key), lambda: False
    app.add_middleware(AccessMiddleware, api_key=api_key)
    scoring.add_routes(app, uploads, expose_scores)
    guard.add_routes(app, uploads, expose_scores, policy)
    operations.add_routes(app, uploads)
    page.add_routes(app, detector.limits, bool(api_key))
    return app
