"""One module for each group of routes. Each has an `add_routes` function that `create_app` calls."""

from collections.abc import Callable, Coroutine
from typing import Any

from fastapi import FastAPI, HTTPException, Request, Response
from fastapi.routing import APIRoute

from a4d.result import Result
from a4d.server import schemas

Endpoint = Callable[[Request], Coroutine[Any, Any, Response]]


class UploadRoute(APIRoute):
    """Calls an endpoint that takes only the request, without the cost of FastAPI's parameter handling."""

    def get_route_handler(self) -> Endpoint:
        endpoint = self.endpoint

        async def handle_request(request: Request) -> Response:
            if request.scope["query_string"] and (names := list(request.query_params)):
                raise HTTPException(422, f"unknown query parameter {names[0][:40]!r}; options are set by `a4d serve`")
            return await endpoint(request)

        return handle_request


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
