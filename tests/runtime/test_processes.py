"""The detector under real process models: fork, multiprocessing, DataLoader workers and gunicorn."""

import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

import a4d
from support import encode_image, mark_soak, run_command

BACKENDS = ["cpu", "openvino"]
FORKING_HOST = """
import asyncio, multiprocessing, os, sys, threading, numpy, a4d

detector = a4d.Detector(sys.argv[1], sys.argv[2], threads=2)
image = numpy.random.default_rng(0).integers(256, size=(300, 400, 3), dtype="u1")

def check_every_path(_=None):
    results = [detector.score(image), *detector.score_many([image] * 2), asyncio.run(detector.score_async(image))]
    assert all(abs(result.score - expected) < 0.01 for result in results)
    return True

def keep_scoring():
    while not stop.is_set():
        check_every_path()

expected, stop = detector.score(image).score, threading.Event()
check_every_path()
(busy := threading.Thread(target=keep_scoring)).start()
for steps in ([], [detector.close], [check_every_path], [check_every_path, detector.close]):
    if not (pid := os.fork()):
        for step in steps:
            step()
        sys.exit(0)
    print(os.waitpid(pid, 0)[1], flush=True)
with multiprocessing.get_context("fork").Pool(2) as pool:
    assert all(pool.map(check_every_path, range(2)))
stop.set()
busy.join()

from torch.utils.data import DataLoader
assert all(DataLoader(range(2), None, num_workers=2, collate_fn=check_every_path, multiprocessing_context="fork"))
"""
WSGI_APPLICATION = """
import asyncio, os, numpy, a4d

detector = a4d.Detector(backend=os.environ["BACKEND"], threads=2)
asyncio.run(detector.score_async(numpy.ones((9, 9, 3), "u1")))

def application(environ, start_response):
    start_response("200 OK", [])
    return [str(asyncio.run(detector.score_async(environ["wsgi.input"].read())).score).encode()]
"""


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["cpu", mark_soak("openvino")])
def test_forked_children_score_close_and_exit(model, backend):
    process = run_command(sys.executable, "-c", FORKING_HOST, model(), backend, timeout=200)
    assert (process.returncode, process.stdout.split()) == (0, ["0"] * 4), process.stderr


@pytest.mark.slow
@pytest.mark.parametrize("backend", [mark_soak("cpu"), "openvino"])
def test_gunicorn_with_preload(fast, photos, tmp_path, monkeypatch, backend):
    (tmp_path / "service.py").write_text(WSGI_APPLICATION)
    monkeypatch.setenv("BACKEND", backend)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [sys.executable, "-m", "gunicorn", "--preload", "-w2", f"-bfd://{listener.fileno()}", "service"]
        with subprocess.Popen(command, cwd=tmp_path, pass_fds=[listener.fileno()], stderr=subprocess.PIPE) as server:
            try:
                url = f"http://127.0.0.1:{listener.getsockname()[1]}"
                scores = [
                    httpx.post(url, content=encode_image(p), timeout=60, trust_env=False).json() for p in photos[:6]
                ]
            finally:
                server.terminate()
            log = server.communicate(timeout=60)[1].decode()
    assert scores == pytest.approx(fast.score_batch(photos[:6]).score, abs=0.3)
    assert server.returncode == 0 and "ERROR" not in log and "SIG" not in log, log


@pytest.mark.parametrize("backend", BACKENDS)
def test_close_during_use_gives_a_result_or_a_clear_error(model, photos, backend):
    detector, started = a4d.Detector(model(), backend), threading.Barrier(4)

    def score_until_closed():
        detector.score(photos[0])
        started.wait(30)
        with pytest.raises(a4d.A4dError, match="^the detector is closed$"):
            while True:
                detector.score(photos[0])

    with ThreadPoolExecutor(3) as pool:
        futures = [pool.submit(score_until_closed) for _ in range(3)]
        started.wait(30)
        detector.close()
        for future in futures:
            future.result(30)
