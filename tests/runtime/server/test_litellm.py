"""The OpenAI client, a real LiteLLM proxy, a4d and a mock model, all on loopback."""

import json
import os
import re
import shutil
import socket
import subprocess
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import numpy as np
import openai
import pytest
import yaml

from guard_support import (
    decode_pixels,
    make_anthropic_part,
    make_attacked_photo,
    make_chat_request,
    make_clean_photo,
    make_data_url,
    make_image_part,
    make_pdf_part,
    make_typeset_pdf,
)
from support import ROOT, encode_image, wait_until

LITELLM = ROOT / "build" / "litellm" / "bin" / "litellm"
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not LITELLM.exists(), reason="run `make litellm-environment`")]
for_both_guardrails = pytest.mark.parametrize("guardrail", ["a4d", "a4d-generic"])

CLEAN, ATTACKED = encode_image(make_clean_photo()), encode_image(make_attacked_photo())
MASTER_KEY = "sk-test-3f9c1d7e5b2a48c6a0d4e8f1b7c3a592"
MODEL_REPLY = {  # valid for both chat completions and responses
    "id": "reply",
    "model": "m",
    "created_at": 0,
    "status": "completed",
    "choices": [{"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": "A photo."}}],
    "output": [],
}


class MockModel(BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.bodies.append(self.rfile.read(int(self.headers["content-length"])).decode())
        reply = json.dumps(MODEL_REPLY).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply)

    def log_message(self, *arguments):
        pass


@pytest.fixture(scope="module")
def mock_model():
    with ThreadingHTTPServer(("127.0.0.1", 0), MockModel) as server:
        server.bodies = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def model_bodies(mock_model):
    mock_model.bodies.clear()
    return mock_model.bodies


def write_config(directory, down_url):
    """Each request selects one of the shipped guardrails, or a copy of it whose a4d is down."""
    shutil.copytree(ROOT / "deploy" / "litellm", directory, dirs_exist_ok=True)
    config, generic = (yaml.safe_load((directory / name).read_text()) for name in ("config.yaml", "generic.yaml"))
    shipped, config["guardrails"] = config["guardrails"] + generic["guardrails"], []
    for entry in shipped:
        assert entry["litellm_params"].pop("default_on")
        for suffix, overrides in {"": {}, "-down": {"api_base": down_url}}.items():
            name, parameters = entry["guardrail_name"] + suffix, entry["litellm_params"] | overrides
            config["guardrails"].append({"guardrail_name": name, "litellm_params": parameters})
    (directory / "config.yaml").write_text(yaml.safe_dump(config))


@pytest.fixture(scope="module")
def proxy(keyed_client, mock_model, tmp_path_factory):
    directory = tmp_path_factory.mktemp("litellm")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    environment = {
        "PATH": os.environ["PATH"],
        "HOME": str(directory),
        "A4D_URL": str(keyed_client.base_url).rstrip("/"),
        "A4D_API_KEY": keyed_client.headers["x-api-key"],
        "MODEL_API_BASE": f"http://127.0.0.1:{mock_model.server_port}/v1",
        "MODEL_API_KEY": "unused",
        "LITELLM_MASTER_KEY": MASTER_KEY,
        "LITELLM_LOCAL_MODEL_COST_MAP": "True",
        "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
        "LITELLM_LOCAL_AUTOROUTER_PRESETS": "True",
        "LITELLM_LOCAL_BLOG_POSTS": "True",
        "LITELLM_LOCAL_POLICY_TEMPLATES": "True",
    }
    command = [LITELLM, "--config", directory / "config.yaml", "--host", "127.0.0.1", "--port", str(port)]
    with socket.socket() as not_listening, httpx.Client(trust_env=False) as http:
        not_listening.bind(("127.0.0.1", 0))
        write_config(directory, f"http://127.0.0.1:{not_listening.getsockname()[1]}")
        with subprocess.Popen([*command, "--telemetry", "False"], cwd=directory, env=environment) as process:

            def is_ready():
                assert process.poll() is None
                with suppress(httpx.TransportError):
                    return http.get(f"http://127.0.0.1:{port}/health/liveliness").is_success

            try:
                wait_until(is_ready, 300)
                url = f"http://127.0.0.1:{port}/v1"
                yield openai.OpenAI(base_url=url, api_key=MASTER_KEY, max_retries=0, http_client=http, timeout=120)
            finally:
                process.kill()


def send_chat(proxy, guardrail, *parts):
    return proxy.chat.completions.create(**make_chat_request(*parts), extra_body={"guardrails": [guardrail]})


def send_responses(proxy, guardrail, content):
    parts = [{"type": "input_text", "text": "Hi"}, {"type": "input_image", "image_url": make_data_url(content)}]
    proxy.responses.create(
        model="m", input=[{"role": "user", "content": parts}], extra_body={"guardrails": [guardrail]}
    )


def send_messages(proxy, guardrail, content):
    body = make_chat_request(make_anthropic_part(content)) | {"max_tokens": 9, "guardrails": [guardrail]}
    proxy.post("/messages", body=body, cast_to=object)


def send_chat_image(proxy, guardrail, content):
    send_chat(proxy, guardrail, make_image_part(content))


@for_both_guardrails
@pytest.mark.parametrize("send", [send_chat_image, send_responses, send_messages])
def test_attacked_image_never_reaches_the_model_and_sanitized_one_arrives_changed(proxy, model_bodies, guardrail, send):
    with pytest.raises(openai.BadRequestError, match="adversarial"):
        send(proxy, guardrail, ATTACKED)
    assert model_bodies == []
    send(proxy, guardrail, CLEAN)
    (url,) = re.findall(r"data:image/png;base64,[^\"]+", "".join(model_bodies))
    assert 0 < np.abs(decode_pixels(url) - make_clean_photo().astype(int)).mean() < 20


@for_both_guardrails
def test_pdfs_and_urls_block_and_text_passes(proxy, mock_model, model_bodies, guardrail):
    remote = {"type": "image_url", "image_url": {"url": f"http://127.0.0.1:{mock_model.server_port}/a.png"}}
    for part, cause in [(make_pdf_part(make_typeset_pdf(make_attacked_photo())), "adversarial"), (remote, "no URL")]:
        with pytest.raises(openai.BadRequestError, match=cause):
            send_chat(proxy, guardrail, part)
    assert model_bodies == []
    assert send_chat(proxy, guardrail).choices[0].message.content == "A photo."


@for_both_guardrails
def test_nothing_passes_when_a4d_is_down(proxy, model_bodies, guardrail):
    with pytest.raises(openai.InternalServerError, match="a4d cannot be reached|Generic Guardrail API failed"):
        send_chat_image(proxy, f"{guardrail}-down", CLEAN)
    assert model_bodies == []


def test_only_the_shipped_guardrail_checks_a_request_without_text(proxy, model_bodies):
    request = {"model": "m", "messages": [{"role": "user", "content": [make_image_part(ATTACKED)]}]}
    with pytest.raises(openai.BadRequestError, match="adversarial"):
        proxy.chat.completions.create(**request, extra_body={"guardrails": ["a4d"]})
    assert model_bodies == []
    proxy.chat.completions.create(**request, extra_body={"guardrails": ["a4d-generic"]})
    assert len(model_bodies) == 1, "LiteLLM has closed the gap that docs/guard.md describes"
