"""A bounded load on loopback. It asserts what must hold at any speed, and prints the figures."""

import asyncio
import json
import time

import numpy as np
import psutil
import pytest

import a4d
from a4d_eval.verify import TOLERANCES
from support import A4D, encode_image, start_server

CLIENTS, SECONDS, ROUNDS = 64, 5, 3


async def client(port, uploads, first, start, interval, responses):
    """Bare sockets, since the load shares the server's cores. With an interval, requests keep to a schedule."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    due, index = start + interval * first / CLIENTS, first
    while (due := due if interval else time.perf_counter()) < start + SECONDS:
        await asyncio.sleep(due - time.perf_counter())
        upload = uploads[index % len(uploads)]
        writer.write(b"POST /v1/score HTTP/1.1\r\nHost: a\r\nContent-Length: %d\r\n\r\n%b" % (len(upload), upload))
        head = await reader.readuntil(b"\r\n\r\n")
        body = await reader.readexactly(int(head.split(b"content-length: ")[1].split()[0]))
        responses.append((index % len(uploads), int(head.split()[1]), body, time.perf_counter() - due))
        due, index = due + interval, index + CLIENTS + 1
    writer.close()


def load(port, uploads, rate=None):
    async def main():
        await asyncio.gather(
            *(client(port, uploads, n, start, CLIENTS / rate if rate else 0, responses) for n in range(CLIENTS))
        )

    responses, start = [], time.perf_counter() + 0.05
    asyncio.run(main())
    return responses, sum(status == 200 for _, status, _, _ in responses) / (time.perf_counter() - start)


@pytest.mark.soak
@pytest.mark.parametrize("method", ["fused", "fast"])
def test_sixty_four_clients_each_get_their_own_score(model, photos, method):
    uploads = [encode_image(photo, "JPEG", quality=90) for photo in photos]
    with (
        a4d.Detector(model(method, "int8")) as detector,
        start_server(*A4D, "serve", detector.path, "--expose-scores") as (http, server),
    ):
        expected, port = list(detector.score_many(uploads)), http.base_url.port
        responses, direct, served, memory = load(port, uploads)[0], [], [], []
        for _ in range(ROUNDS):
            start, count = time.perf_counter(), 0
            while time.perf_counter() < start + SECONDS:
                count += len(list(detector.score_many(uploads)))
            direct.append(count / (time.perf_counter() - start))
            more, rate = load(port, uploads)
            responses += more
            served.append(rate)
            memory.append(psutil.Process(server.pid).memory_info().rss // 10**6)
        paced = load(port, uploads, np.mean(served) / 2)[0]
    assert {status for _, status, _, _ in responses + paced} <= {200, 503}
    differences = [
        abs(json.loads(body)["score"] - expected[i].score) for i, status, body, _ in responses if status == 200
    ]
    assert max(differences) <= TOLERANCES["fp16"] * detector.metadata.clean_deviation
    p50, p99 = 1000 * np.percentile([seconds for *_, seconds in paced], [50, 99])
    print(f"\n{method}: {np.mean(served):.0f} a second, {sum(served) / sum(direct):.0%} of score_many; {memory} MB;")
    print(f"at half that load p50 {p50:.1f} ms, p99 {p99:.1f} ms; largest score difference {max(differences):.4f}")
