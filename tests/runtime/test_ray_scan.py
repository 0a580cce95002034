import inspect
import json
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from shard_support import build_samples, call_score, load_rows, write_tar
from support import A4D, parse_rows, run_command, wait_until

LOOPBACK_ADDRESSES = {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
FAULTY_SCAN = """
import json, os, sys
import a4d.ray_scan
import psutil, ray
from contextlib import suppress
from a4d.cli import main
from a4d.datasets.inputs import list_files

def install_faults():
    import a4d.ray_scan
    from a4d.datasets import scoring

    def inspect_open(event, args):
        if event == "open" and str(args[0]).endswith("003.png"):
            with open(os.environ["DEVICE_LOG"], "w") as log:
                log.write(os.environ["CUDA_VISIBLE_DEVICES"])
            os._exit(1)

    def score_with_faults(*args, score_files=scoring.score_files, **options):
        for row in score_files(*args, **options):
            is_first_attempt = row.member == "once.png" and not os.path.exists(marker := row.path + ".crashed")
            if is_first_attempt:
                open(marker, "w").close()
            if is_first_attempt or row.member == "always.png":
                os._exit(1)
            yield row

    sys.addaudithook(inspect_open)
    scoring.score_files, a4d.ray_scan.ROWS_PER_CHUNK = score_with_faults, 2

runtime_env = {"worker_process_setup_hook": install_faults}
ray.init("local", num_cpus=1, num_gpus=1, include_dashboard=False, log_to_driver=False, runtime_env=runtime_env)
report = {"errors": [result.error is not None for result in a4d.ray_scan.score_on_ray(None, sys.argv[1:])]}
rows = a4d.ray_scan.connect_to_cluster().score_files(list_files(["a.tar", "b.tar"]), skip_count=1)
report["rows"] = [(row.name, row.result.error is not None) for row in rows]
report["status"] = main(["score", "a.tar", sys.argv[1], "missing.png", "--ray", "-o", "ray.jsonl"])
report["addresses"] = list(list_listening_addresses(psutil.Process()))
try:
    report["gpu"] = len(list(a4d.ray_scan.score_on_ray(None, sys.argv[1:2], "cuda")))
except a4d.BackendError as error:
    report["gpu"] = str(error)
open("report.json", "w").write(json.dumps(report))
"""


def kill_busy_worker(driver):
    """Return whether a worker was running a task."""
    for child in driver.children(recursive=True):
        with suppress(psutil.Error):
            if "ray::score_task_files" in " ".join(child.cmdline()):
                child.kill()
                return True
    return False


def list_listening_addresses(driver):
    addresses = set()
    for child in driver.children(recursive=True):
        with suppress(psutil.Error):
            addresses |= {socket.laddr.ip for socket in child.net_connections() if socket.status == "LISTEN"}
    return addresses


@pytest.mark.soak
def test_each_image_gets_one_row_though_a_worker_is_killed(small_photo_directory, tmp_path):
    pngs = [path.read_bytes() for path in sorted(small_photo_directory.iterdir())]
    non_utf8_path = tmp_path / os.fsdecode(b"\xff.png")
    non_utf8_path.write_bytes(pngs[0])
    shard = write_tar(tmp_path / "a.tar", build_samples(pngs * 4))
    arguments = [shard, non_utf8_path, "missing.png", small_photo_directory, shard, "--format", "jsonl"]
    expected = parse_rows(call_score(*arguments))
    command, environment = (
        [*A4D, "score", *arguments, "--backend", "cpu", "--ray"],
        os.environ | {"RAY_ADDRESS": "local"},
    )
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment, start_new_session=True) as scan:
        driver = psutil.Process(scan.pid)
        wait_until(lambda: scan.poll() is not None or kill_busy_worker(driver), timeout=180)
        assert scan.returncode is None
        addresses = list_listening_addresses(driver)
        rows = [json.loads(line) for line in scan.stdout]
    assert addresses and addresses <= LOOPBACK_ADDRESSES
    assert scan.returncode == 1
    assert rows == [pytest.approx(row, abs=1e-3) for row in expected]


@pytest.mark.slow
def test_fatal_inputs_get_errors_and_only_a_gpu_backend_sees_the_gpu(small_photo_directory, tmp_path, monkeypatch):
    paths = sorted(small_photo_directory.iterdir())
    names = [f"{index}.png" for index in range(5)]
    write_tar(tmp_path / "a.tar", dict.fromkeys([*names, "once.png", "last.png"], paths[0].read_bytes()))
    write_tar(tmp_path / "b.tar", dict.fromkeys(["always.png", "last.png"], paths[0].read_bytes()))
    environment = os.environ | {"DEVICE_LOG": str(tmp_path / "devices"), "CUDA_VISIBLE_DEVICES": "0"}
    options = {"cwd": tmp_path, "env": environment, "timeout": 500, "start_new_session": True}
    process = run_command(
        sys.executable, "-c", inspect.getsource(list_listening_addresses) + FAULTY_SCAN, *paths, **options
    )
    assert process.returncode == 0, process.stderr
    report = json.loads((tmp_path / "report.json").read_text())
    assert report["errors"] == [index == 3 for index in range(7)]
    assert report["rows"] == [
        *([f"a.tar::{name}", False] for name in [*names[1:], "once.png", "last.png"]),
        ["b.tar", True],
    ]
    assert report["addresses"] and set(report["addresses"]) <= LOOPBACK_ADDRESSES
    monkeypatch.chdir(tmp_path)
    expected = parse_rows(call_score("a.tar", paths[0], "missing.png", "--format", "jsonl"))
    assert report["status"] == 1 and load_rows(Path("ray.jsonl")) == [pytest.approx(row, abs=1e-3) for row in expected]
    assert (tmp_path / "devices").read_text() == "-1"
    assert report["gpu"] == 1 or "backend 'cuda' needs an NVIDIA GPU" in report["gpu"]
