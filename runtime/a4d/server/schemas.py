"""The request and response bodies, as the OpenAPI document describes them."""

from typing import Any, Literal

from pydantic import BaseModel, Field


class Verdict(BaseModel):
    adversarial: bool
    score: float | None = Field(None, description="Only with --expose-scores.")
    p_value: float | None = Field(None, description="Only with --expose-scores.")


class FileVerdict(Verdict):
    filename: str


class FileError(BaseModel):
    """The file was not scored, and must not be treated as clean."""

    filename: str
    error: str


class Explanation(Verdict):
    heat_map: str = Field(description="A PNG, as a data URL.")


class GuardedImage(BaseModel):
    path: str = Field(description="The position in the request, such as `messages[0].content[1].image_url.url`.")
    action: Literal["pass", "sanitize", "block", "unscored"]
    adversarial: bool | None = Field(None, description="Absent if the image was not scored.")
    error: str | None = Field(None, description="Why the image was not scored.")
    score: float | None = Field(None, description="Only with --expose-scores.")
    p_value: float | None = Field(None, description="Only with --expose-scores.")


class GuardDecision(BaseModel):
    action: Literal["pass", "sanitize", "block"]
    images: list[GuardedImage]
    request: dict[str, Any] | None = Field(None, description="For `sanitize`, the request to send to the model.")


class LiteLlmDecision(BaseModel):
    action: Literal["NONE", "BLOCKED", "GUARDRAIL_INTERVENED"]
    blocked_reason: str | None = None
    structured_messages: list[Any] | None = None
    images: list[Any] | None = None


class ErrorBody(BaseModel):
    detail: str


BINARY = {"type": "string", "format": "binary"}
RAW_CONTENT = {"application/octet-stream": {"schema": BINARY}}
FORM_SCHEMA = {"type": "object", "properties": {"files": {"type": "array", "items": BINARY}}, "required": ["files"]}
RAW_BODY = {"requestBody": {"required": True, "content": RAW_CONTENT}}
RAW_OR_FORM_BODY = {
    "requestBody": {"required": True, "content": RAW_CONTENT | {"multipart/form-data": {"schema": FORM_SCHEMA}}}
}


def describe_json_body(properties: dict[str, Any], **keywords: Any) -> dict[str, Any]:
    schema = {"type": "object", "properties": properties, **keywords}
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}


def describe_array(items: dict[str, Any]) -> dict[str, Any]:
    return {"type": "array", "items": items}


STRING = {"type": "string"}
# Only the most common shape is spelled out. Both bodies may have any other keys.
IMAGE_URL = {"type": "object", "properties": {"url": STRING}}
PART = {"type": "object", "properties": {"type": STRING, "text": STRING, "image_url": IMAGE_URL}}
CONTENT = {"anyOf": [STRING, describe_array(PART)]}
MESSAGES = describe_array({"type": "object", "properties": {"role": STRING, "content": CONTENT}})
CHAT_BODY = describe_json_body(
    {"messages": MESSAGES, "input": {"anyOf": [STRING, MESSAGES]}},
    anyOf=[{"required": ["messages"]}, {"required": ["input"]}],
)
LITELLM_BODY = describe_json_body(
    {"input_type": STRING, "litellm_call_id": STRING, "structured_messages": MESSAGES, "images": describe_array(STRING)}
)
ERROR_RESPONSES: dict[int | str, dict[str, Any]] = {
    status: {"model": ErrorBody, "description": description}
    for status, description in {
        401: "The API key is missing or wrong.",
        408: "The upload did not arrive in time.",
        413: "The body exceeds max_bytes.",
        415: "The route takes no form.",
        422: "The body is unreadable or exceeds a limit, or the URL has a query.",
        503: "The server is overloaded.",
    }.items()
}
