import json
import select
import socket

import psutil
import pytest

from guard_support import (
    assemble_pdf,
    decode_pixels,
    encode_base64,
    make_attacked_photo,
    make_chat_request,
    make_clean_photo,
    make_image_part,
    make_pdf_part,
)
from support import encode_image

pytestmark = pytest.mark.slow

CLEAN, ATTACKED = encode_image(make_clean_photo()), encode_image(make_attacked_photo())
LITELLM_PATH = "/beta/litellm_basic_guardrail_api"


def test_reply_has_the_action_and_an_entry_for_each_image(client):
    assert client.post("/v1/guard", json=make_chat_request()).json() == {"action": "pass", "images": []}
    assert client.post("/v1/guard", json=make_chat_request(*map(make_image_part, [CLEAN, ATTACKED]))).json() == {
        "action": "block",
        "images": [
            {"path": "messages[0].content[1].image_url.url", "action": "pass", "adversarial": False},
            {"path": "messages[0].content[2].image_url.url", "action": "block", "adversarial": True},
        ],
    }
    assert 'a4d_guard_requests_total{action="block"} 0' not in client.get("/metrics").text


def test_reply_holds_the_rewritten_request(keyed_client):
    request = make_chat_request(make_image_part(CLEAN)) | {"temperature": 0.7, "user": "é😀"}
    reply = keyed_client.post("/v1/guard", json=request).json()
    original, rewritten = (body["messages"][0]["content"].pop()["image_url"] for body in (request, reply["request"]))
    assert (reply["action"], reply["request"]) == ("sanitize", request)
    assert rewritten != original and decode_pixels(rewritten["url"]).shape == make_clean_photo().shape
    assert "max_images=3" in keyed_client.post("/v1/guard", json=make_chat_request(*[{"type": "x"}] * 4)).text


def test_remote_url_blocks_and_is_not_fetched(client):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        part = {"type": "image_url", "image_url": {"url": f"http://127.0.0.1:{listener.getsockname()[1]}/a.png"}}
        assert client.post("/v1/guard", json=make_chat_request(part)).json()["action"] == "block"
        assert select.select([listener], [], [], 0)[0] == []


def test_oversized_requests_are_refused_in_bounded_memory(server):
    client, process = server[0], psutil.Process(server[1].pid)
    tiny_image = make_image_part(encode_image(make_clean_photo()[:1, :1]))
    for body, status, cause in [
        ('{"messages":' + "[" * 400_000, 422, "recursion"),
        ('{"messages":' + "[]," * 8_000_000, 422, "commas"),
        (json.dumps(make_chat_request(*[tiny_image] * 10_000)), 422, "max_images"),
        (json.dumps(make_chat_request(make_pdf_part(assemble_pdf(b"", page_count=100_000)))), 200, "max_frames"),
    ]:
        response = client.post("/v1/guard", content=body)
        assert response.status_code == status and cause in response.text and '"pass"' not in response.text
        assert process.memory_info().rss < 500e6


def test_litellm_route_follows_the_contract(client, keyed_client, read_audit_log):
    def post(target, **body):
        return target.post(LITELLM_PATH, json={"input_type": "request", "texts": ["x"]} | body).json()

    assert post(client, images=None, structured_messages=None) == {"action": "NONE"}
    assert post(client, images=[encode_base64(CLEAN)]) == {"action": "NONE"}
    assert post(client, images=[encode_base64(ATTACKED)])["action"] == post(client, images="x")["action"] == "BLOCKED"
    messages = make_chat_request(part := make_image_part(ATTACKED))["messages"]
    reply = post(client, structured_messages=messages, images=[part["image_url"]["url"]], litellm_call_id="call-7")
    assert "adversarial" in reply["blocked_reason"] and len(read_audit_log("call-7")) == 1
    reply = post(keyed_client, images=[encode_base64(CLEAN)])
    assert reply["action"] == "GUARDRAIL_INTERVENED" and decode_pixels(reply["images"][0]).shape == (240, 320, 3)
