"""The request and response bodies, as the OpenAPI document describes them."""

from typing import Any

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


class ErrorBody(BaseModel):
    detail: str


BINARY = {"type": "string", "format": "binary"}
RAW_CONTENT = {"application/octet-stream": {"schema": BINARY}}
FORM_SCHEMA = {"type": "object", "properties": {"files": {"type": "array", "items": BINARY}}, "required": ["files"]}
RAW_BODY = {"requestBody": {"required": True, "content": RAW_CONTENT}}
RAW_OR_FORM_BODY = {
    "requestBody": {"required": True, "content": RAW_CONTENT | {"multipart/form-data": {"schema": FORM_SCHEMA}}}
}
ERROR_RESPONSES: dict[int | str, dict[str, Any]] = {
    status: {"model": ErrorBody, "description": description}
    for status, description in {
        408: "The upload did not arrive in time.",
        413: "The body exceeds max_bytes.",
        415: "The route takes no form.",
        422: "The body is not a readable image, or exceeds a limit.",
        503: "The server is overloaded.",
    }.items()
}
