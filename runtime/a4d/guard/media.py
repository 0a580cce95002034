"""Finds the media in a request of OpenAI's chat completions or responses, or of Anthropic's messages.

Model servers accept more shapes than those APIs document. So one search covers the whole body, recognizes media by
their keys wherever they are, and reports every content part that is not known to be text.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any

from a4d.errors import ImageError
from a4d.guard.parsing import RequestError
from a4d.image.data_url import DATA_URL_HEADER, decode_base64, is_data_url, split_data_url
from a4d.image.pdf import PDF_SIGNATURE

JsonPath = tuple[str | int, ...]

MAX_DEPTH = 64
PDF_TYPE = "application/pdf"
PDF_HEADER_RANGE = 1024  # PDF viewers search this many bytes for the signature
CONVERSATION_KEYS = ("messages", "input", "prompt")
# The values of these keys are content parts, or lists of them.
PART_KEYS = {"content", "input", "output", "outputs", "system", "parts", "images", "attachments"}
# These hold JSON schemas or an application's own data, which a model sees as text or not at all.
OPAQUE_KEYS = {"parameters", "input_schema", "output_schema", "schema", "metadata", "annotations", "citations"}
OPAQUE_KEYS |= {"arguments", "guided_json", "structured_outputs", "results"}
URL_KEYS = {"image_url", "file_url"}
REFERENCE_KEYS = {"file_id", "file_ids"}
UNSUPPORTED_KEYS = {"input_audio", "audio_url", "audio_embeds", "video", "video_url", "inline_data", "inlinedata"}
UNSUPPORTED_KEYS |= {"image", "image_data", "image_embeds", "image_pil"}
# Parts of these types are text, or only contain other parts.
TEXT_TYPE = re.compile(
    r"(\w+_)?(text|thinking|tool_use|result|call|call_output|error)|message|reasoning|refusal|logs|compaction"
    r"|(item|tool)_reference|tool_search_output|mcp_(list_tools|approval_request|approval_response)"
)
# For each type of media part, the keys of which it must have one.
MEDIA_KEYS_BY_TYPE: dict[str, tuple[str, ...]] = {
    **{key: (key,) for key in UNSUPPORTED_KEYS},
    "image_url": ("image_url",),
    "input_image": ("image_url", "file_id"),
    "computer_screenshot": ("image_url", "file_id"),
    "file": ("file",),
    "input_file": ("file_data", "file_id", "file_url"),
    "image": ("source",),
    "document": ("source",),
    "container_upload": ("file_id",),
}
UNTYPED_TEXT_KEYS = {"text", "cachePoint", "stdout", "stderr", "outcome"}
SCORED_MEDIA_TYPE = re.compile(r"image/(?!svg).*|application/(pdf|octet-stream)|")


@dataclass(frozen=True)
class Media:
    """One image, document or unknown part. Exactly one of `content`, `error` and `unscored_reason` is set."""

    path: JsonPath
    content: bytes | None = None
    error: str | None = None
    unscored_reason: str | None = None  # the request does not hold its bytes, or holds another kind of media
    is_data_url: bool = False


def find_media(request: Any, max_images: int) -> list[Media]:
    if not isinstance(request, Mapping) or all(request.get(key) is None for key in CONVERSATION_KEYS):
        raise RequestError("the body is not a chat request: expected a JSON object with `messages` or `input`")
    found = list(islice(_search_object(request, ()), max_images + 1))
    if len(found) > max_images:
        raise RequestError(f"the request's image count exceeds the limit max_images={max_images}")
    return found


def format_path(path: JsonPath) -> str:
    """Return a path such as `messages[0].content[1].image_url.url`."""
    return "".join(f"[{step}]" if isinstance(step, int) else f".{step[:40]}" for step in path).removeprefix(".")


def _search_value(value: Any, path: JsonPath, is_part: bool = False) -> Iterator[Media]:
    if len(path) > MAX_DEPTH:
        raise RequestError(f"the request exceeds the limit of {MAX_DEPTH} levels of nesting")
    if isinstance(value, str):
        if path[-1] != "text" and DATA_URL_HEADER.match(value):  # some gateways send such a tool result as an image
            yield _read_inline(value.lstrip(), path)
        elif _get_key(path, -2) == "images":  # Ollama
            yield _read_inline(value, path)
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value):
            yield from _search_value(item, (*path, index), is_part)
    elif isinstance(value, Mapping):
        is_explained = not is_part or _is_text_part(value, path)
        for media in _search_object(value, path):
            is_explained = is_explained or _is_known_media_part(value)
            yield media
        if not is_explained:
            yield Media(path, unscored_reason=f"a4d cannot score a part of type {str(value.get('type'))[:40]!r}")
    elif not isinstance(value, int | float | None):
        raise RequestError(f"{format_path(path)} is a {type(value).__name__}; expected only JSON types")


def _search_object(node: Mapping[str, Any], path: JsonPath) -> Iterator[Media]:
    kind = str(node.get("type"))
    parent_key = _get_key(path, -1)
    for key, (value_path, value) in _fold_keys(node, path).items():
        is_opaque = key in OPAQUE_KEYS or (key == "input" and kind.endswith("tool_use") and bool(path))
        if value is None or (is_opaque and parent_key != "variables"):  # a prompt's variable may have any name
            continue
        if key in URL_KEYS or (key == "url" and parent_key == "image_url"):
            is_wrapper = key == "image_url" and isinstance(value, Mapping) and value.get("url") is not None
            yield from _search_value(value, value_path) if is_wrapper else [_read_url(value, value_path)]
        elif key == "file_data" or (key == "result" and kind == "image_generation_call"):
            yield _read_inline(value, value_path)
        elif key == "source" and isinstance(value, Mapping):
            yield from _search_source(value, value_path, kind)
        elif key in REFERENCE_KEYS:
            if value:
                yield Media(value_path, unscored_reason="a4d cannot read a file id; send the file as base64")
        elif key in UNSUPPORTED_KEYS:
            yield Media(value_path, unscored_reason=f"a4d cannot score {key}")
        else:
            yield from _search_value(value, value_path, key in PART_KEYS)


def _fold_keys(node: Mapping[str, Any], path: JsonPath) -> dict[str, tuple[JsonPath, Any]]:
    """Return each value and its path by case-folded key, since servers written in Go ignore a key's case."""
    entries = {str(key).casefold(): ((*path, key), value) for key, value in node.items()}
    if len(entries) < len(node):
        raise RequestError(f"{format_path(path) or 'the body'} has duplicate keys that differ only in case")
    return entries


def _get_key(path: JsonPath, index: int) -> str:
    return str(path[index]).casefold() if len(path) >= -index else ""


def _search_source(source: Mapping[str, Any], path: JsonPath, part_type: str) -> Iterator[Media]:
    """Search the `source` of an Anthropic image or document."""
    _fold_keys(source, path)
    if source.get("type") == "base64":
        yield _read_inline(source.get("data"), (*path, "data"), str(source.get("media_type") or "").lower())
    elif source.get("type") == "url":
        yield _read_url(source.get("url"), (*path, "url"))
    elif part_type == "document" and source.get("type") in ("text", "content"):
        yield from _search_value(source, path)
    else:
        yield Media(path, unscored_reason="a4d cannot read a file id or an unknown source; send the file as base64")


def _is_text_part(part: Mapping[str, Any], path: JsonPath) -> bool:
    if (kind := part.get("type")) is None:
        return ("role" in part and _get_key(path, -2) == "input") or part.keys() <= UNTYPED_TEXT_KEYS
    if kind == "document" and isinstance(source := part.get("source"), Mapping):
        return source.get("type") in ("text", "content")
    return bool(TEXT_TYPE.fullmatch(str(kind)[:100]))


def _is_known_media_part(part: Mapping[str, Any]) -> bool:
    """Whether the part has the key that its type requires, so that the media found in it are all that it holds."""
    return any(part.get(key) is not None for key in MEDIA_KEYS_BY_TYPE.get(str(part.get("type")), ()))


def _read_url(url: Any, path: JsonPath) -> Media:
    if not isinstance(url, str):
        return Media(path, error=f"expected a URL, and got a {type(url).__name__}")
    if not is_data_url(url):
        return Media(path, unscored_reason="a4d fetches no URL; send the file as a data URL")
    return _read_inline(url, path)


def _read_inline(text: Any, path: JsonPath, media_type: str = "") -> Media:
    """Decode a data URL or bare base64."""
    if not isinstance(text, str):
        return Media(path, error=f"expected base64, and got a {type(text).__name__}")
    try:
        url_type, encoded = split_data_url(text) if is_data_url(text) else ("", text)
        content = decode_base64(encoded)
    except ImageError as error:
        return Media(path, error=str(error))
    for declared_type in (media_type, url_type):
        if not SCORED_MEDIA_TYPE.fullmatch(declared_type):
            return Media(path, unscored_reason=f"a4d cannot score the media type {declared_type[:40]!r}")
    # One file can be valid both as an image and as a PDF, and the model must not read the other of the two.
    is_read_as_pdf = PDF_TYPE in (media_type, url_type) or PDF_SIGNATURE in content[:PDF_HEADER_RANGE]
    if is_read_as_pdf and not content.startswith(PDF_SIGNATURE):
        return Media(path, error="the PDF is malformed: it does not start with %PDF-")
    return Media(path, content, is_data_url=is_data_url(text))
