import copy
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import a4d
from a4d.guard import Policy, RequestError, guard_request
from a4d.guard.media import find_media
from a4d.image.decode import decode_frames
from guard_support import (
    decode_data_url,
    decode_pixels,
    encode_base64,
    make_anthropic_part,
    make_attacked_photo,
    make_chat_request,
    make_clean_photo,
    make_data_url,
    make_image_part,
    make_pdf_part,
    make_typeset_pdf,
)
from support import encode_image

CLEAN, ATTACKED = encode_image(make_clean_photo()), encode_image(make_attacked_photo())
REMOTE_URL = "http://127.0.0.1:9/photo.png"


@pytest.fixture(scope="module")
def detector():
    with a4d.Detector(backend="cpu", threads=1) as opened:
        yield opened


def make_requests(content):
    """Return a request for each position at which an image can reach a model."""
    url, anthropic_part = make_data_url(content), make_anthropic_part(content)
    input_part = {"type": "input_image", "image_url": url}
    screenshot = {"type": "computer_screenshot", "image_url": url}
    document = {"type": "document", "source": {"type": "content", "content": [anthropic_part]}}
    return {
        "chat": make_chat_request(make_image_part(content)),
        "chat, bare URL": make_chat_request({"type": "image_url", "image_url": url}),
        "chat, file": make_chat_request({"type": "file", "file": {"file_data": encode_base64(content)}}),
        "chat, mislabelled": make_chat_request(make_image_part(content) | {"type": "text", "text": "x"}),
        "chat, tool result": {"messages": [{"role": "tool", "content": [make_image_part(content)]}]},
        "chat, tool string": {"messages": [{"role": "tool", "content": url}]},
        "chat, Ollama": {"messages": [{"role": "user", "content": "x", "Images": [encode_base64(content)]}]},
        "responses": {"input": [{"role": "user", "content": [input_part]}]},
        "responses, tool result": {"input": [{"type": "function_call_output", "output": [input_part]}]},
        "responses, screenshot": {"input": [{"type": "computer_call_output", "output": screenshot}]},
        "responses, generated": {"input": [{"type": "image_generation_call", "result": encode_base64(content)}]},
        "responses, variable": {"prompt": {"id": "p", "variables": {"metadata": input_part}}},
        "responses, stray type": {"type": "tool_use", "input": [{"role": "user", "content": [input_part]}]},
        "anthropic": make_chat_request(anthropic_part),
        "anthropic, tool result": make_chat_request({"type": "tool_result", "content": [anthropic_part]}),
        "anthropic, document": make_chat_request(document),
    }


@pytest.mark.parametrize("name", make_requests(b""))
def test_an_image_is_found_scored_and_replaced_at_every_position(detector, name):
    for content, action in [(CLEAN, "pass"), (ATTACKED, "block")]:
        decision = guard_request(detector, json.dumps(make_requests(content)[name]))
        assert (decision.action, decision.request) == (action, None)
        assert [image.result.adversarial for image in decision.images] == [action == "block"]
    request = make_requests(CLEAN)[name]
    rewritten = guard_request(detector, request, Policy(sanitize_all=True)).request
    (media,) = find_media(rewritten, 1)
    assert media.content != CLEAN and rewritten == make_requests(media.content)[name]
    assert request == make_requests(CLEAN)[name]


def test_requests_without_media_pass(detector):
    schema = {"type": "object", "properties": {"image_url": {"type": "string"}, "file_id": {"type": "string"}}}
    arguments = {"image_url": REMOTE_URL, "content": [{"type": "image"}]}
    citation = {"type": "output_text", "text": "x", "annotations": [{"type": "file_citation", "file_id": "f"}]}
    tool_call = {"type": "function", "function": {"name": "f", "arguments": json.dumps(arguments)}}
    for request in [
        {"input": "Hello", "previous_response_id": "r", "text": {"format": {"schema": schema}}},
        {"input": [{"type": "message", "role": "assistant", "content": [citation]}, {"type": "reasoning"}]},
        {"messages": [{"role": "assistant", "content": None, "tool_calls": [tool_call]}]},
        make_chat_request() | {"tools": [{"function": {"parameters": schema}}, {"input_schema": schema}]},
        make_chat_request({"type": "tool_use", "input": arguments}, {"type": "thinking", "thinking": "x"}),
        make_chat_request({"type": "tool_result", "content": "data: 3 rows"}),
        make_chat_request({"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": "x"}}),
    ]:
        decision = guard_request(detector, request, Policy(sanitize_all=True))
        assert (decision.action, decision.images) == ("pass", []), request


@pytest.mark.parametrize(
    ("part", "cause"),
    [
        ({"type": "image_url", "image_url": {"url": REMOTE_URL}}, "fetches no URL"),
        ({"type": "image_url", "image_url": {"url": __file__}}, "fetches no URL"),
        ({"type": "input_file", "file_url": REMOTE_URL}, "fetches no URL"),
        ({"type": "image", "source": {"type": "url", "url": REMOTE_URL}}, "fetches no URL"),
        ({"type": "input_image", "file_id": "f"}, "file id"),
        ({"type": "input_image", "file_id": "f", "image_url": make_data_url(CLEAN)}, "file id"),
        ({"type": "file", "file": {"file_id": "f"}}, "file id"),
        ({"type": "document", "source": {"type": "file", "file_id": "f"}}, "file id"),
        ({"type": "input_audio", "input_audio": {"data": "AAAA"}}, "input_audio"),
        ({"type": "image_url", "image_url": make_data_url(CLEAN, "video/mp4")}, "video/mp4"),
        ({"type": "text", "text": "x", "image": REMOTE_URL}, "image"),
        ({"role": "user", "data": "AAAA"}, "cannot score"),
        ({"type": "hologram", "data": "AAAA"}, "hologram"),
        ({"type": "image", "data": encode_base64(ATTACKED), "preview": make_data_url(CLEAN)}, "'image'"),
        ({"image": {"format": "png", "bytes": "AAAA"}}, "cannot score"),
    ],
)
def test_unscored_parts_block_unless_allowed(detector, part, cause):
    decision = guard_request(detector, make_chat_request(part))
    assert decision.action == "block" and any(cause in (image.result.error or "") for image in decision.images)
    allowed = guard_request(detector, make_chat_request(part), Policy(allow_unscored=True))
    assert allowed.action == "pass" and "unscored" in [image.action for image in allowed.images]


def test_unreadable_images_block_under_every_policy(detector):
    two_images = make_data_url(CLEAN + b"\0" * (1 - len(CLEAN) % 3 + 3)) + encode_base64(ATTACKED)
    for part, cause in [
        (make_image_part(b"junk"), "not an image"),
        (make_image_part(CLEAN[:2000]), "corrupt"),
        ({"type": "image_url", "image_url": two_images}, "base64"),
        ({"type": "image_url", "image_url": "data:image/png,abc"}, "base64"),
        ({"type": "image_url", "image_url": {"url": 3}}, "expected a URL"),
        (make_pdf_part(CLEAN), "%PDF-"),
        (make_image_part(encode_image(make_clean_photo(), "JPEG", comment=make_typeset_pdf(None))), "%PDF-"),
    ]:
        decision = guard_request(detector, make_chat_request(part), Policy(0.001, True, True))
        assert decision.action == "block" and cause in decision.images[0].result.error


def test_base64_may_have_line_breaks_or_lack_padding(detector):
    url = make_data_url(CLEAN + b"\0" * (4 - len(CLEAN) % 3))
    variants = [url.rstrip("="), url[:100] + "\r\n" + url[100:], url.replace("data:image/png", "DATA:image/PNG;a=b")]
    request = make_chat_request(*({"type": "image_url", "image_url": variant} for variant in variants))
    assert [image.action for image in guard_request(detector, request).images] == ["pass"] * 3


def test_block_rate_sanitizes_only_the_doubtful_images(detector, photos):
    p_values = np.array([result.p_value for result in detector.score_many(photos[:21])])
    clean, doubtful = photos[p_values.argmax()], photos[p_values.argsort()[10]]
    with a4d.Detector(backend="cpu", threads=1, false_alarm=(np.median(p_values) + p_values.max()) / 2) as detector:
        request = make_chat_request(*(make_image_part(encode_image(photo)) for photo in (clean, doubtful)))
        assert guard_request(detector, request).action == "block"
        decision = guard_request(detector, request, Policy(block_rate=0.01))
        assert [decision.action, *(image.action for image in decision.images)] == ["sanitize", "pass", "sanitize"]
        _, first, second = decision.request["messages"][0]["content"]
        assert first == request["messages"][0]["content"][1]
        assert 0 < np.abs(decode_pixels(second["image_url"]["url"]) - doubtful.astype(int)).mean() < 30
        request["messages"][0]["content"].append(make_image_part(ATTACKED))
        assert guard_request(detector, request, Policy(block_rate=0.01)).action == "block"
        for rate in (1.0, 1e-9, float("nan")):
            with pytest.raises(a4d.A4dError, match="block_rate"):
                guard_request(detector, request, Policy(block_rate=rate))


def test_sanitizing_updates_the_media_type(detector):
    contents = {
        "image/jpeg": encode_image(make_clean_photo(), "JPEG"),
        "image/bmp": encode_image(make_clean_photo(), "BMP"),
    }
    request = make_chat_request(*(make_anthropic_part(content, name) for name, content in contents.items()))
    parts = guard_request(detector, request, Policy(sanitize_all=True)).request["messages"][0]["content"][1:]
    assert [part["source"]["media_type"] for part in parts] == ["image/jpeg", "image/png"]
    assert [decode_data_url(part["source"]["data"])[1:4] for part in parts] == [b"\xd8\xff\xe0", b"PNG"]


def test_pdfs_are_scored_and_sanitized_page_by_page(detector):
    attacked = make_anthropic_part(make_typeset_pdf(make_attacked_photo()), "application/pdf")
    assert guard_request(detector, make_chat_request(attacked)).images[0].result.adversarial
    request = make_chat_request(make_pdf_part(make_typeset_pdf(make_clean_photo(), None)))
    expected = copy.deepcopy(request)
    url = guard_request(detector, request, Policy(sanitize_all=True)).request["messages"][0]["content"][1]["file"]
    assert url["file_data"].startswith("data:application/pdf;") and request == expected
    assert [len(frame) // 10 for frame in decode_frames(decode_data_url(url["file_data"]))] == [117, 175] * 2


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"", "JSON"),
        (b"[]", "not a chat request"),
        (b'{"contents": [{"parts": []}]}', "not a chat request"),
        (b'{"messages": [1], "m\\u0065ssages": []}', "duplicate"),
        (make_chat_request({"type": "image", "source": {"type": "base64", "data": "", "Data": ""}}), "duplicate"),
        (b'{"messages": %b}' % (b"[" * 100 + b"]" * 100), "nesting"),
        (b'{"messages": %b}' % (b"[" * 100_000), "recursion"),
        (b'{"messages": [%b]}' % (b"[]," * 300_000), "commas"),
        (make_chat_request(*[make_image_part(b"")] * 101), "max_images=100"),
        (make_chat_request(iter([make_image_part(ATTACKED)])), "JSON types"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_bodies_are_refused(detector, body, cause):
    with pytest.raises(RequestError, match=cause):
        guard_request(detector, body)


WORDS = st.sampled_from(["type", "content", "image", "image_url", "url", "source", "base64", "data", "file", "images"])
VALUES = st.recursive(
    st.none() | st.integers() | WORDS, lambda x: st.lists(x) | st.dictionaries(WORDS, x), max_leaves=8
)


@settings(max_examples=150)
@given(st.dictionaries(WORDS, VALUES))
def test_no_other_keys_hide_a_parts_image(other_keys):
    media = find_media(make_chat_request(other_keys | {"image_url": {"url": make_data_url(b"image")}}), 1000)
    assert b"image" in [item.content for item in media]
