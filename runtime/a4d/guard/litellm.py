"""Translates between LiteLLM's generic guardrail API and a chat request."""

from collections.abc import Iterator
from typing import Any

from a4d.guard.decision import Decision, ImageDecision
from a4d.guard.parsing import RequestError


def extract_request(body: Any) -> dict[str, Any]:
    """LiteLLM repeats most images of `structured_messages` in `images`. The repeats are left out."""
    if not isinstance(body, dict):
        raise RequestError("the body is not a JSON object")
    messages, images = body.get("structured_messages") or [], body.get("images") or []
    if not (isinstance(messages, list) and isinstance(images, list)):
        raise RequestError("`structured_messages` and `images` must be lists")
    urls = set(_list_image_urls(messages)) if images else set()
    return {"messages": messages, "images": [url for url in images if not (isinstance(url, str) and url in urls)]}


def format_decision(decision: Decision) -> dict[str, Any]:
    if blocked := next(filter(_is_blocked, decision.images), None):
        reason = blocked.result.error or "the image appears to carry an adversarial perturbation"
        return format_refusal(f"{blocked.path}: {reason}")
    if decision.request is None:
        return {"action": "NONE"}
    if messages := decision.request["messages"]:
        return {"action": "GUARDRAIL_INTERVENED", "structured_messages": messages}
    return {"action": "GUARDRAIL_INTERVENED", "images": decision.request["images"]}


def format_refusal(reason: str) -> dict[str, Any]:
    return {"action": "BLOCKED", "blocked_reason": f"a4d blocked the request: {reason}"}


def _is_blocked(image: ImageDecision) -> bool:
    """LiteLLM does not write `images` back into a request, so a flagged image that is only there cannot be replaced."""
    is_replaceable = image.path.startswith("messages")
    return image.action == "block" or (image.action == "sanitize" and image.result.adversarial and not is_replaceable)


def _list_image_urls(messages: list[Any]) -> Iterator[str]:
    for message in messages:
        match message:
            case {"content": [*parts]}:
                for part in parts:
                    match part:
                        case {"image_url": {"url": str(url)} | str(url)}:
                            yield url
