import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from PIL import Image
from skimage import data

import a4d
from support import ROOT, add_binary_noise, apply_camera_orientation, encode_image, start_server

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def service(model):
    options = "--max-bytes", 2_000_000, "--max-requests", 4
    with start_server(sys.executable, ROOT / "examples" / "service.py", model(), *options) as server:
        yield server


def test_it_listens_on_loopback_only(service):
    listening = [c.laddr.ip for c in psutil.Process(service[1].pid).net_connections() if c.status == "LISTEN"]
    assert listening == ["127.0.0.1"]


def test_only_clean_images_reach_the_classifier(service, photos):
    client, _ = service
    stored, exif = apply_camera_orientation(Image.fromarray(data.coffee()), 3)
    assert client.post("/classify", content=encode_image(stored, "JPEG", exif=exif)).json()["label"] in (967, 968)
    refused = client.post("/classify", content=encode_image(add_binary_noise(photos[2]))).json()
    assert refused["adversarial"] and refused["label"] is None
    assert 'a4d_requests_total{outcome="adversarial"} 1.0' in client.get("/metrics").text
    assert client.get("/health").json()["status"] == "ok"


def test_bad_uploads_get_a_4xx(service, photos):
    client, _ = service
    uploads = [b"", b"junk", encode_image(photos[0])[:5000], bytes(2_000_001), iter([bytes(1_500_000)] * 2)]
    assert [client.post("/score", content=upload).status_code for upload in uploads] == [422, 422, 422, 413, 413]
    assert "--data-binary" in client.post("/score", files={"file": encode_image(photos[0])}).json()["detail"]


def test_each_request_gets_its_own_score_or_a_503(service, model, photos):
    client, _ = service
    with ThreadPoolExecutor(16) as pool:
        responses = list(pool.map(lambda photo: client.post("/score", content=encode_image(photo, "BMP")), photos))
    assert {200} <= {response.status_code for response in responses} <= {200, 503}
    for response, expected in zip(responses, a4d.Detector(model()).score_many(photos)):
        assert response.status_code == 503 or response.json()["score"] == pytest.approx(expected.score, abs=0.01)


def test_overload_returns_503_and_recovers(service, photos):
    client, _ = service
    stalled = [socket.create_connection(("127.0.0.1", client.base_url.port)) for _ in range(4)]
    for connection in stalled:
        connection.sendall(b"POST /score HTTP/1.1\r\nHost: a\r\nContent-Length: 9\r\nExpect: 100-continue\r\n\r\n")
        assert b"100 Continue" in connection.recv(100)
    refused = client.post("/score", content=encode_image(photos[0]))
    assert (refused.status_code, refused.headers["retry-after"]) == (503, "1")
    for connection in stalled:
        connection.close()
    assert any(client.post("/score", content=encode_image(photos[0])).status_code == 200 for _ in range(50))
