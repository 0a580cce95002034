"""The cost of guarding an endpoint: `python -m a4d_eval.bench.guard`, with `speed`, `refusals`, `policies` or `pdfs`.

`speed` and `refusals` start a server on loopback. The others read the directory that docs/training.md describes.
"""

import argparse
import io
import json
import subprocess
import sys
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from PIL import Image
from tabulate import tabulate

from a4d import Detector
from a4d.guard import Policy
from a4d.image.data_url import encode_data_url
from a4d.image.decode import read_native_frame
from a4d.scan import find_images
from a4d.server import UPLOAD_LIMITS
from a4d_eval.bench.documents import make_empty_pdf, make_scanned_pdf, make_typeset_pdf
from a4d_eval.bench.inputs import encode_jpeg, make_frame
from a4d_eval.bench.timing import Call, measure_milliseconds, run_interleaved_benchmark
from a4d_eval.datasets.samples import list_sample_photos
from a4d_eval.environment import get_machine_name

Rows = list[dict[str, Any]]
POLICIES = {
    "default": Policy(),
    "--block-rate 0.001": Policy(block_rate=0.001),
    "--block-rate 0.001 --sanitize-all": Policy(block_rate=0.001, sanitize_all=True),
}


@contextmanager
def start_server(model: Path | None, *options: str) -> Iterator[tuple[int, psutil.Process]]:
    command = [sys.executable, "-m", "a4d", "serve", *([str(model)] if model else []), "--port", "0", *options]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as server:
        assert server.stderr
        try:
            yield int(server.stderr.readline().rpartition(":")[2]), psutil.Process(server.pid)
        finally:
            server.terminate()


def post_body(connection: HTTPConnection, path: str, body: bytes, expected_status: int = 200) -> bytes:
    connection.request("POST", path, body)
    reply = (response := connection.getresponse()).read()
    if response.status != expected_status:
        raise RuntimeError(f"{path} answered {response.status}: {reply!r}")
    return reply


def make_chat_body(content: bytes, media_type: str = "image/jpeg", count: int = 1) -> bytes:
    url = encode_data_url(content, media_type)
    part = {"type": "image_url", "image_url": {"url": url}}
    if media_type == "application/pdf":
        part = {"type": "file", "file": {"file_data": url}}
    parts = [{"type": "text", "text": "What does this show?"}, *[part] * count]
    return json.dumps({"model": "m", "messages": [{"role": "user", "content": parts}]}).encode()


def load_photo(size: tuple[int, int]) -> np.ndarray:
    return make_frame(next(str(path) for path in list_sample_photos() if path.stem == "coffee"), size)


def measure_speed(options: argparse.Namespace) -> Rows:
    """The median time of one request at a time, on a kept-alive connection."""
    photo = load_photo((500, 375))
    inputs = {
        "500-pixel JPEG": (encode_jpeg(photo), "image/jpeg"),
        "12-megapixel JPEG": (encode_jpeg(load_photo((4000, 3000))), "image/jpeg"),
        "typeset PDF, 4 pages": (make_typeset_pdf([photo], 0, page_count=4), "application/pdf"),
        "scanned PDF, 1 page": (make_scanned_pdf(make_typeset_pdf([], 0), 0), "application/pdf"),
    }
    rows = []
    with start_server(options.model) as (port, _), Detector(options.model) as detector:
        for name, (content, media_type) in inputs.items():
            with closing(HTTPConnection("127.0.0.1", port)) as connection:
                calls: dict[str, Call] = {
                    "/v1/score": partial(post_body, connection, "/v1/score", content),
                    "/v1/guard": partial(post_body, connection, "/v1/guard", make_chat_body(content, media_type)),
                    "Python": partial(detector.score, content),
                }
                latencies = run_interleaved_benchmark(calls, 1, options.rounds, name)
            times = {f"{call}, ms": latency.p50 or latency.mean for call, latency in latencies.items()}
            rows.append({"input": name} | times | {"guard / score": times["/v1/guard, ms"] / times["/v1/score, ms"]})
    return rows


def measure_refusals(options: argparse.Namespace) -> Rows:
    """Each refusal's time and peak memory, with PDF workers, and the slowest small request that ran beside it."""
    small = encode_jpeg(load_photo((500, 375)))
    bodies = {
        "1,000,000 nested arrays": (b'{"messages":' + b"[" * 10**6 + b"]" * 10**6 + b"}", 422),
        "10,000 tiny images": (make_chat_body(encode_jpeg(load_photo((1, 1))), count=10_000), 422),
        "a PDF of 100,000 pages": (make_chat_body(make_empty_pdf(100_000), "application/pdf"), 200),
    }
    rows = []
    with start_server(options.model) as (port, server), ThreadPoolExecutor(1) as pool:
        send_small = partial(post_body, HTTPConnection("127.0.0.1", port), "/v1/score", small)
        idle_times = [measure_milliseconds(send_small) for _ in range(30)][10:]
        for name, (body, status) in bodies.items():
            send = partial(post_body, HTTPConnection("127.0.0.1", port), "/v1/guard", body, status)
            refusal, small_times, peak_bytes = pool.submit(measure_milliseconds, send), [0.0], 0
            while not refusal.done():
                small_times.append(measure_milliseconds(send_small))
                peak_bytes = max(peak_bytes, sum(map(read_peak_memory, [server, *server.children()])))
            rows.append(
                {"body": name, "refusal, ms": refusal.result(), "peak MB": peak_bytes / 1e6}
                | {"slowest other request, ms": max(small_times), "when idle, ms": max(idle_times)}
            )
    return rows


def read_peak_memory(process: psutil.Process) -> int:
    """Return the peak resident set size in bytes, on Linux, or 0 for a process that has exited."""
    try:
        return 1024 * int(Path(f"/proc/{process.pid}/status").read_text().split("VmHWM:")[1].split()[0])
    except (OSError, IndexError):
        return 0


def list_images(directory: Path) -> list[str]:
    return find_images([str(directory)]).paths


def recompress_image(path: str) -> bytes:
    Image.fromarray(read_native_frame(path)).save(output := io.BytesIO(), "JPEG", quality=75)
    return output.getvalue()


def measure_policies(options: argparse.Namespace) -> Rows:
    attacked = list_images(options.data / "attacked")
    image_sets: dict[str, Sequence[Any]] = {
        "Honest photos": list_images(options.data / "imagenet"),
        "Honest film scans, normal maps and radar images": list_images(options.data / "hard" / "clean"),
        "Published attacks": attacked,
        "Published attacks, saved as JPEG 75": list(map(recompress_image, attacked)),
    }
    rows = []
    with Detector(options.model) as detector:
        for name, images in image_sets.items():
            results, row = list(detector.score_many(images)), {"images": f"{name} ({len(images)})"}
            for label, policy in POLICIES.items():
                actions = list(map(policy.select_action, results))
                row[label] = " / ".join(str(actions.count(action)) for action in ("block", "sanitize", "pass"))
            rows.append(row)
    return rows


def measure_pdfs(options: argparse.Namespace) -> Rows:
    attacked = [read_native_frame(path) for path in list_images(options.data / "attacked")]
    photos = list_images(options.data / "imagenet")[: options.count]
    file_sets: dict[str, Iterable[Any]] = {
        "Published attacks, alone": attacked,
        "Published attacks, each in a typeset PDF": (make_typeset_pdf([x], seed) for seed, x in enumerate(attacked)),
        "Typeset, 1 to 3 pages, with a photo": (
            make_typeset_pdf([path], seed, page_count=1 + seed % 3) for seed, path in enumerate(photos)
        ),
        "Simulated scans, a third with a photo": (
            make_scanned_pdf(make_typeset_pdf([path] * (seed % 3 == 0), seed), seed) for seed, path in enumerate(photos)
        ),
        **{str(directory): sorted(directory.rglob("*.pdf")) for directory in options.pdfs},
    }
    rows = []
    with Detector(options.model, limits=UPLOAD_LIMITS) as detector:
        for name, files in file_sets.items():
            results = list(detector.score_many(files))
            scored = [result.adversarial for result in results if not result.error]
            rows.append(
                {"files": name, "scored": len(scored), "flagged": sum(scored), "errors": len(results) - len(scored)}
            )
    return rows


def main() -> None:
    measures = {
        "speed": measure_speed,
        "refusals": measure_refusals,
        "policies": measure_policies,
        "pdfs": measure_pdfs,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measures", nargs="+", choices=measures)
    parser.add_argument("--model", type=Path, help="a detector file (default: the bundled detector)")
    parser.add_argument("--data", type=Path, help="the directory of test images")
    parser.add_argument("--pdfs", type=Path, nargs="*", default=[], help="further directories of clean PDFs")
    parser.add_argument("--count", type=int, default=100, help="of generated PDFs of each clean kind")
    parser.add_argument("--rounds", type=int, default=6)
    options = parser.parse_args()
    if options.data is None and {"policies", "pdfs"} & set(options.measures):
        parser.error("`policies` and `pdfs` need --data")
    print(get_machine_name())
    for name in options.measures:
        print(f"\n{tabulate(measures[name](options), 'keys', 'github', floatfmt='.2f')}")


if __name__ == "__main__":
    main()
