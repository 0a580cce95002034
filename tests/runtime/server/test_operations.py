"""The API key, options from the environment, and the audit log."""

import hashlib
import json
import os

import httpx
import pytest

import a4d
from a4d.cli import build_parser
from a4d.server.access import check_loopback
from guard_support import make_attacked_photo, make_chat_request, make_clean_photo, make_image_part
from support import assert_usage_error, encode_image, run_cli

pytestmark = pytest.mark.slow


def parse_serve_options(*arguments):
    return build_parser(["serve"]).parse_args(["serve", *arguments])


def test_every_route_but_the_page_and_health_checks_needs_the_key(keyed_client):
    key = keyed_client.headers["x-api-key"]
    with httpx.Client(base_url=keyed_client.base_url, trust_env=False) as client:
        for path, operations in client.get("/openapi.json").json()["paths"].items():
            (method,) = operations
            for headers in ({}, {"x-api-key": key[:-1]}, {"x-api-key": b"\xff"}, {"authorization": f"Basic {key}"}):
                expected = 200 if path in ("/healthz", "/readyz") else 401
                assert client.request(method, path, headers=headers).status_code == expected
            for headers in ({"x-api-key": key}, {"authorization": f"bearer {key}"}):
                assert client.request(method, path, headers=headers).status_code in (200, 422)


def test_a_host_beyond_loopback_needs_a_key():
    process = run_cli(
        "serve", "--host", "0.0.0.0", "--backend", "cpu", env=os.environ | {"A4D_API_KEY": " "}, timeout=60
    )
    assert_usage_error(process, "A4D_API_KEY", "--allow-unauthenticated")
    for host in ("127.0.0.1", "localhost", "::1"):
        check_loopback(host)
    for host in ("", "0", "::"):
        with pytest.raises(a4d.A4dError, match="API key"):
            check_loopback(host)


def test_block_rate_above_the_false_alarm_rate_is_refused():
    assert_usage_error(
        run_cli("serve", "--port", 0, "--backend", "cpu", "--block-rate", 0.5, timeout=120), "block_rate"
    )


def test_options_come_from_the_environment_unless_they_are_given(monkeypatch, capsys):
    variables = {
        "MODEL": "a.onnx",
        "PORT": "1",
        "THREADS": "3",
        "SANITIZE_ALL": "Yes",
        "EXPOSE_SCORES": "0",
        "HOST": "",
    }
    for name, value in variables.items():
        monkeypatch.setenv(f"A4D_{name}", value)
    options = parse_serve_options("--port", "2")
    assert (str(options.model), options.port, options.threads, options.host) == ("a.onnx", 2, 3, "127.0.0.1")
    assert options.sanitize_all is True and options.expose_scores is False
    for name in ("A4D_BACKEND", "A4D_ALLOW_UNAUTHENTICATED", "A4D_BLOCK_RATE"):
        with monkeypatch.context() as context, pytest.raises(SystemExit):
            context.setenv(name, "maybe")
            parse_serve_options()
        assert name in capsys.readouterr().err


def test_audit_log_has_a_line_for_each_flagged_or_failed_image(client, read_audit_log):
    contents = [encode_image(make_clean_photo()), encode_image(make_attacked_photo()), b"junk"]
    headers = {"x-request-id": "audited-1"}
    for content in contents:
        client.post("/v1/score", content=content, headers=headers)
    client.post("/v1/score", files=[("files", ("a\u2028.png", content)) for content in contents], headers=headers)
    response = client.post("/v1/guard", json=make_chat_request(*map(make_image_part, contents)), headers=headers)
    records = read_audit_log(response.headers["x-request-id"])
    digests = [hashlib.sha256(content).hexdigest() for content in contents[1:]]
    assert [(record["event"], record["sha256"]) for record in records] == [*zip(["flagged", "failed"], digests)] * 3
    assert (records[4]["location"], records[4]["action"]) == ("messages[0].content[2].image_url.url", "block")
    assert max(len(json.dumps(record)) for record in records) < 500

    response = client.post("/v1/score", content=b"junk", headers={"x-request-id": 'not "an" id'})
    assert len(response.headers["x-request-id"]) == 32 and len(read_audit_log(response.headers["x-request-id"])) == 1
