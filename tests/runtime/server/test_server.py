import signal
import socket
import struct
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import numpy as np
import psutil
import pytest
from fastapi.testclient import TestClient
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

import a4d
from a4d.explain import draw_ranked_heat_map
from a4d.server.app import create_app
from a4d.server.routes import scoring
from guard_support import decode_pixels, make_attacked_photo, make_clean_photo, make_data_url, make_typeset_pdf
from support import (
    A4D,
    add_binary_noise,
    assert_usage_error,
    encode_image,
    load_sample_photo,
    run_cli,
    run_command,
    start_server,
    wait_until,
)

pytestmark = pytest.mark.slow


def read_metrics(client):
    families = text_string_to_metric_families(client.get("/metrics").text)
    return {(sample.name, *sample.labels.values()): sample.value for family in families for sample in family.samples}


def send_request(client, body, declared_length=None):
    connection = socket.create_connection(("127.0.0.1", client.base_url.port))
    connection.sendall(
        b"POST /v1/score HTTP/1.1\r\nHost: a\r\nContent-Length: %d\r\n\r\n" % (declared_length or len(body))
    )
    connection.sendall(body)
    return connection


def test_listens_on_loopback_without_torch(server):
    process = psutil.Process(server[1].pid)
    assert [c.laddr.ip for c in process.net_connections() if c.status == "LISTEN"] == ["127.0.0.1"]
    assert not any("libtorch" in region.path for region in process.memory_maps())
    assert_usage_error(run_cli("serve", "--port", server[0].base_url.port), "cannot listen")


def test_raw_upload_gets_only_the_verdict(client, photos):
    for image, expected in [(photos[1], False), (add_binary_noise(photos[1]), True)]:
        assert client.post("/v1/score", content=encode_image(image)).json() == {"adversarial": expected}
    assert client.get("/healthz").status_code == 200


def test_form_gets_one_entry_for_each_file(client, photos):
    contents = {"a.png": encode_image(photos[1]), "<b>é": b"junk", "c": encode_image(add_binary_noise(photos[1]))}
    entries = client.post("/v1/score", files=[("files", item) for item in contents.items()]).json()
    assert entries[0] == {"filename": "a.png", "adversarial": False} and entries[2]["adversarial"]
    assert entries[1].keys() == {"filename", "error"} and entries[1]["filename"] == "<b>é"


def test_form_part_without_a_file_name_is_scored(client):
    parts = [("a.png", encode_image(make_clean_photo())), (None, encode_image(make_attacked_photo())), (None, "text")]
    entries = client.post("/v1/score", files=[("files", part) for part in parts]).json()
    assert [(entry["filename"], entry.get("adversarial")) for entry in entries] == [
        ("a.png", False),
        ("files", True),
        ("files", None),
    ]


def test_data_urls_and_pdfs_are_scored(client):
    for photo, expected in [(make_clean_photo(), False), (make_attacked_photo(), True)]:
        for content in (make_data_url(encode_image(photo)) + "\n", make_typeset_pdf(photo)):
            assert client.post("/v1/score", content=content).json() == {"adversarial": expected}


def test_offer_of_an_h2c_upgrade_is_ignored(client):
    content = encode_image(make_attacked_photo())
    headers = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": "AAMAAABk"}
    for body in (content, iter([content[:10], content[10:]])):
        assert client.post("/v1/score", content=body, headers=headers).json() == {"adversarial": True}
    head = b"POST /v1/score HTTP/1.1\r\nHost: a\r\nConnection: Upgrade\r\nUpgrade: h2c\r\nContent-Length: %d\r\n\r\n"
    with socket.create_connection(("127.0.0.1", client.base_url.port), timeout=30) as connection:
        last_request = b"GET /readyz HTTP/1.1\r\nHost: a\r\nConnection: close\r\n\r\n"
        connection.sendall((head % len(content) + content) * 2 + last_request)
        assert connection.makefile("rb").read().count(b" 200 ") == 3


def test_bad_uploads_get_a_4xx_that_names_the_cause(client, photos):
    form = httpx.Request("POST", "/", files=[("files", encode_image(photo)) for photo in photos[:2]])
    webp = bytearray(encode_image(Image.new("RGB", (1, 1)), "WEBP", lossless=True))
    webp[21:25] = struct.pack("<I", 12_599 | 12_599 << 14)
    first, *rest = (Image.new("L", (2, 2), index % 256) for index in range(1000))
    for request, cause in [
        ({"content": b""}, "not an image"),
        ({"content": bytes(webp)}, "max_pixels"),
        ({"content": encode_image(first, "GIF", save_all=True, append_images=rest)}, "max_frames"),
        ({"content": form.read()[:-100], "headers": {"content-type": form.headers["content-type"]}}, "truncated"),
        ({"files": [("files", b"x")] * 65}, "64 parts"),
        ({"content": b"x", "headers": {"content-type": "multipart/form-data"}}, "boundary"),
        ({"content": b"data:image/png;base64,@"}, "base64"),
        ({"content": encode_image(photos[0]), "params": {"false_alarm": 0.5}}, "query parameter 'false_alarm'"),
    ]:
        response = client.post("/v1/score", **request)
        assert response.status_code == 422 and cause in response.json()["detail"]
    with send_request(client, b"", 50_000_001) as connection:
        assert b" 413 " in connection.recv(100)


def test_scores_and_metrics(fast, photos):
    with start_server(*A4D, "serve", "--expose-scores", "--backend", "cpu", "--false-alarm", 0.05) as (client, _):
        assert ("a4d_drift_detected",) not in read_metrics(client)
        images = [*photos[:10], *add_binary_noise(photos[:20])]
        rows = [client.post("/v1/score", content=encode_image(image)).json() for image in images]
        metrics = read_metrics(client)
    assert [row["score"] for row in rows] == pytest.approx([fast.score(image).score for image in images], abs=1e-3)
    flagged_count = sum(row["p_value"] <= 0.05 for row in rows)
    assert metrics["a4d_requests_total", "adversarial"] == metrics["a4d_p_value_bucket", "0.05"] == flagged_count
    assert metrics["a4d_p_value_count",] == metrics["a4d_drift_window_images",] == 30
    assert metrics["a4d_drift_detected",] == 1


def test_heat_map_shades_only_the_perturbed_region(client):
    photo = load_sample_photo("chelsea", (448, 448))
    attacked = photo.copy()
    attacked[:224, :224] = add_binary_noise(photo[:224, :224], 8)
    body = client.post("/v1/explain", content=encode_image(attacked)).json()
    assert body.keys() == {"adversarial", "heat_map"} and body["adversarial"]
    pixels = decode_pixels(body["heat_map"]).astype(int)
    tint = pixels[..., 0] - pixels[..., 2]
    assert (tint[:224, :224] > 0).mean() > 0.5 and (tint[224:, 224:] > 0).mean() < 0.05
    assert np.ptp(tint[tint > 0]) <= 2  # one colour, which does not reveal the strength


def test_small_heat_map_does_not_wait_for_a_large_one(monkeypatch):
    is_drawing, may_finish = threading.Event(), threading.Event()
    small, large = (encode_image(Image.new("RGB", (side, side)), "JPEG") for side in (64, 1600))

    def draw_when_allowed(detector, content):
        if content == large:
            is_drawing.set()
            assert may_finish.wait(60)
        return draw_ranked_heat_map(detector, content)

    monkeypatch.setattr(scoring, "draw_ranked_heat_map", draw_when_allowed)
    with (
        a4d.Detector(backend="cpu", threads=1) as detector,
        TestClient(create_app(detector)) as client,
        ThreadPoolExecutor() as pool,
    ):
        futures = [pool.submit(client.post, "/v1/explain", content=large) for _ in range(3)]
        assert is_drawing.wait(60)
        wait_until(lambda: read_metrics(client)["a4d_p_value_count",] == len(futures))
        assert client.post("/v1/explain", content=small).status_code == 200
        may_finish.set()
        assert [future.result().status_code for future in futures] == [200] * len(futures)


def test_disconnect_cancels_the_work(client):
    first, *rest = (Image.new("1", (1000, 1000), index % 2) for index in range(199))
    before = read_metrics(client)
    send_request(client, encode_image(first, "TIFF", save_all=True, append_images=rest, compression="group4")).close()
    key = "a4d_requests_total", "cancelled"
    wait_until(lambda: read_metrics(client)[key] == before[key] + 1)
    assert read_metrics(client)["a4d_p_value_count",] == before["a4d_p_value_count",]


def test_connection_that_stalls_in_its_headers_is_closed(client):
    silent, partial = (socket.create_connection(("127.0.0.1", client.base_url.port), timeout=30) for _ in range(2))
    with silent, partial:
        partial.sendall(b"GET /healthz HTTP/1.1\r\nHost: a\r\n\r\n")
        assert b" 200 " in partial.recv(4096)
        partial.sendall(b"POST /v1/score HTTP/1.1\r\nHo")
        for connection in (silent, partial):
            assert b"HTTP" not in connection.makefile("rb").read()


def test_sigterm_under_load_loses_no_accepted_request(photos):
    content, statuses = encode_image(photos[0], "JPEG"), []

    def post_until_refused(url):
        with httpx.Client(base_url=url, timeout=60, trust_env=False) as client:
            while True:
                response = client.post("/v1/score", content=content)
                statuses.append(response.status_code)
                if response.headers.get("connection") == "close":
                    return

    with start_server(*A4D, "serve") as (client, process), ThreadPoolExecutor(8) as pool:
        slow = send_request(client, content[:100], len(content))
        futures = [pool.submit(post_until_refused, client.base_url) for _ in range(8)]
        wait_until(lambda: len(statuses) > 100)
        process.send_signal(signal.SIGTERM)
        for future in futures:
            future.result(60)
        wait_until(lambda: all(c.status != "LISTEN" for c in psutil.Process(process.pid).net_connections()))
        with slow:
            slow.sendall(content[100:])
            assert b" 200 " in slow.recv(100)
        assert process.wait(60) == 0 and set(statuses) == {200}


@pytest.mark.parametrize("example_count", [8, pytest.param(200, marks=pytest.mark.soak)])
def test_schemathesis_finds_no_server_error(client, tmp_path, example_count):
    checks = "not_a_server_error,status_code_conformance,response_schema_conformance"
    options = "--checks", checks, "--max-examples", example_count, "--seed", 0
    url = client.base_url.join("/openapi.json")
    process = run_command(Path(sys.executable).with_name("schemathesis"), "run", url, *options, cwd=tmp_path)
    assert process.returncode == 0, process.stdout
