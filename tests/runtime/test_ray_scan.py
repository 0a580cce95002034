import json
import os
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest

from support import A4D, parse_rows, run_cli, run_command, wait_until

FAULTY_SCAN = """
import os, sys, ray
import a4d.ray_scan

def crash_on_marked_file():
    sys.addaudithook(lambda event, args: event == "open" and str(args[0]).endswith("003.png") and os.abort())

ray.init("local", num_gpus=1, log_to_driver=False, runtime_env={"worker_process_setup_hook": crash_on_marked_file})
print("errors", [result.error is not None for result in a4d.ray_scan.score_on_ray(None, sys.argv[1:], "cpu")])
try:
    print("gpu", len(list(a4d.ray_scan.score_on_ray(None, sys.argv[1:2], "cuda"))))
except a4d.BackendError as error:
    print("gpu", error)
"""


def kill_busy_worker(driver):
    """Return whether a worker was running a task."""
    for child in driver.children(recursive=True):
        with suppress(psutil.Error):
            if "ray::score_files" in " ".join(child.cmdline()):
                child.kill()
                return True
    return False


def list_listening_addresses(driver):
    addresses = set()
    for child in driver.children(recursive=True):
        with suppress(psutil.Error):
            addresses |= {socket.laddr.ip for socket in child.net_connections() if socket.status == "LISTEN"}
    return addresses


@pytest.mark.slow
def test_each_input_gets_one_row_though_a_worker_is_killed(model, photo_directory, tmp_path):
    non_utf8_path = tmp_path / os.fsdecode(b"\xff.png")
    non_utf8_path.write_bytes((photo_directory / "000.png").read_bytes())
    arguments = [
        "score",
        model(),
        non_utf8_path,
        "missing.png",
        *[photo_directory] * 10,
        "--format",
        "jsonl",
        "--backend",
        "cpu",
    ]
    expected = parse_rows(run_cli(*arguments))
    environment = os.environ | {"RAY_ADDRESS": "local"}
    with subprocess.Popen(
        [*A4D, *arguments, "--ray"], stdout=subprocess.PIPE, env=environment, start_new_session=True
    ) as scan:
        driver = psutil.Process(scan.pid)
        wait_until(lambda: kill_busy_worker(driver), timeout=120)
        addresses = list_listening_addresses(driver)  # the scan cannot end before its rows are read
        rows = [json.loads(line) for line in scan.stdout]
    assert addresses and addresses <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
    assert scan.returncode == 1
    assert [(row["path"], row["status"]) for row in rows] == [(row["path"], row["status"]) for row in expected]
    assert [row.get("score") for row in rows] == pytest.approx([row.get("score") for row in expected], abs=1e-3)


@pytest.mark.slow
def test_file_that_kills_its_worker_gets_an_error_and_a_gpu_scan_reaches_its_backend(photo_directory):
    process = run_command(
        sys.executable, "-c", FAULTY_SCAN, *sorted(photo_directory.iterdir())[:16], timeout=300, start_new_session=True
    )
    assert f"errors {[index == 3 for index in range(16)]}" in process.stdout, process.stderr
    assert "gpu 1" in process.stdout or "backend 'cuda' needs an NVIDIA GPU" in process.stdout
