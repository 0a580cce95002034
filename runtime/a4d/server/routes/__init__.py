"""One module for each group of routes. Each has an `add_routes` function that `create_app` calls."""

from collections.abc import Callable, Coroutine
from typing import Any

from fastapi import FastAPI, HTTPException, Request, Response
from fastapi.routing import APIRoute
from starlette.types import Receive, Scope, Send

from a4d.result import Result
from a4d.server import schemas

Endpoint = Callable[[Request], Coroutine[Any, Any, Response]]


class UploadRoute(APIRoute):
    """Calls an endpoint that takes only the request. FastAPI's parameter handling would slow small uploads."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.app = self._handle_request

    async def _handle_request(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        if scope["query_string"] and (names := list(request.query_params)):
            raise HTTPException(422, f"unknown query parameter {names[0][:40]!r}; options are set by `a4d serve`")
        response = await self.endpoint(request)
        await response(scope, receive, send)


def add_upload_route(app: FastAPI, path: str, endpoint: Endpoint, body: dict[str, Any], response_model: Any) -> None:
    app.router.add_api_route(
        path,
        endpoint,
        methods=["POST"],
        response_model=response_model,
        responses=schemas.ERROR_RESPONSES,
        openapi_extra=body,
        route_class_override=UploadRoute,
    )


def format_result(result: Result, expose_scores: bool) -> dict[str, Any]:
    return result.to_dict() if expose_scores or result.error else {"adversarial": result.adversarial}
