"""`/v1/guard`, and LiteLLM's generic guardrail."""

import json
from collections.abc import Callable
from typing import Any

from fastapi import FastAPI, Request, Response

from a4d.guard import Decision, Policy, RequestError, litellm
from a4d.guard.decision import decide_request, list_contents, sanitize_request
from a4d.guard.media import Media, find_media
from a4d.guard.parsing import parse_json
from a4d.image.limits import Admission
from a4d.server import schemas
from a4d.server.routes import add_upload_route, format_result
from a4d.server.uploads import Upload, UploadService

MAX_SMALL_BODY_BYTES = 1_000_000
ExtractRequest = Callable[[Any], Any]  # from the parsed body to the chat request in it


def add_routes(app: FastAPI, uploads: UploadService, expose_scores: bool, policy: Policy) -> None:
    admission = Admission(uploads.detector.limits)

    def read_request(body: bytes, extract_request: ExtractRequest) -> tuple[Any, list[Media]]:
        chat_request = extract_request(parse_json(body))
        return chat_request, find_media(chat_request, policy.max_images)

    async def guard_upload(upload: Upload, extract_request: ExtractRequest) -> Decision:
        """The steps of `guard_request`, with none of them on the event loop."""
        body = await upload.read_body()
        is_large = len(body) > MAX_SMALL_BODY_BYTES
        chat_request, media = await uploads.run_in_thread(is_large, read_request, body, extract_request)
        decision = decide_request(media, await upload.score_images(list_contents(media)), policy)
        if decision.action == "sanitize":
            is_large = is_large or await uploads.is_any_expensive(list_contents(media))
            decision = await uploads.run_in_thread(is_large, sanitize_request, chat_request, media, decision, admission)
        uploads.metrics.guard_actions[decision.action].inc()
        for item, image in zip(media, decision.images):
            await upload.log_result(item.content, image.result, location=image.path, action=image.action)
        return decision

    async def guard_chat_request(request: Request) -> Response:
        """Score every image and PDF in an OpenAI chat completions or responses request, or an Anthropic one."""
        async with uploads.accept_upload(request) as upload:
            decision = await guard_upload(upload, lambda body: body)
            images = [
                {"path": image.path, "action": image.action} | format_result(image.result, expose_scores)
                for image in decision.images
            ]
            rewritten = {} if decision.request is None else {"request": decision.request}
            return _build_response({"action": decision.action, "images": images} | rewritten)

    async def guard_litellm_request(request: Request) -> Response:
        """LiteLLM's generic guardrail API."""
        async with uploads.accept_upload(request) as upload:

            def extract_request(body: Any) -> Any:
                chat_request = litellm.extract_request(body)
                upload.request_id = str(body.get("litellm_call_id") or upload.request_id)[:128]
                return chat_request

            try:
                return _build_response(litellm.format_decision(await guard_upload(upload, extract_request)))
            except RequestError as error:  # LiteLLM can be configured to ignore a guardrail's HTTP errors
                uploads.metrics.guard_actions["block"].inc()
                return _build_response(litellm.format_refusal(str(error)))

    add_upload_route(app, "/v1/guard", guard_chat_request, schemas.CHAT_BODY, schemas.GuardDecision)
    litellm_path = "/beta/litellm_basic_guardrail_api"
    add_upload_route(app, litellm_path, guard_litellm_request, schemas.LITELLM_BODY, schemas.LiteLlmDecision)


def _build_response(body: dict[str, Any]) -> Response:
    """`JSONResponse` would fail on a number such as 1e999 in a rewritten request."""
    return Response(json.dumps(body, separators=(",", ":")), media_type="application/json")
