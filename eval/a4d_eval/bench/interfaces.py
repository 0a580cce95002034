"""`make bench-interfaces`: the bundled detector through Python, the command line, C++ and HTTP, beside a baseline.

Each figure is the median of interleaved rounds, and excludes start-up. It needs `make cpp` and wrk.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from PIL import Image
from tabulate import tabulate

from a4d.model.bundled import BUNDLED_DETECTOR
from a4d.scan import find_images
from a4d_eval.bench.inputs import encode_jpeg, make_frame, select_files
from a4d_eval.environment import get_machine_name

Measure = Callable[[], float]  # returns milliseconds per image
CPP_LABELS = {"1080p frame": "1920x1080 BGR", "224-pixel array": "224x224", "12-megapixel JPEG": "score, file"}
CLIENT_COUNT, LOAD_SECONDS = 64, 3
# It uses only what every release has. Each line of its input is a job, and each line of its output the time per image.
PYTHON_WORKER = """
import json, sys, time, numpy, a4d
detector = a4d.Detector(sys.argv[1])
for line in sys.stdin:
    mode, paths = json.loads(line)
    images = [numpy.load(path) if path.endswith(".npy") else open(path, "rb").read() for path in paths]
    start = time.perf_counter()
    list(map(detector.score, images) if mode == "score" else detector.score_many(images))
    print(1000 * (time.perf_counter() - start) / len(images), flush=True)
"""
WRK_SCRIPT = """
local requests, index = {}, 0
function init(paths)
  for _, path in ipairs(paths) do
    table.insert(requests, wrk.format("POST", nil, nil, io.open(path, "rb"):read("*a")))
  end
end
function request() index = index % #requests + 1; return requests[index] end
"""


@contextmanager
def start_python_worker(model: Path, runtime: Path | None) -> Iterator[Callable[[str, Sequence[str]], float]]:
    environment = os.environ | ({"PYTHONPATH": str(runtime)} if runtime else {})
    command, pipe = [sys.executable, "-c", PYTHON_WORKER, str(model)], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=environment) as worker:

        def run_job(mode: str, paths: Sequence[str]) -> float:
            assert worker.stdout
            print(json.dumps([mode, paths]), file=worker.stdin, flush=True)
            return float(worker.stdout.readline())

        yield run_job


@contextmanager
def start_server() -> Iterator[str]:
    with subprocess.Popen(
        [sys.executable, "-m", "a4d", "serve", "--port", "0"], stderr=subprocess.PIPE, text=True
    ) as server:
        assert server.stderr
        try:
            yield f"{server.stderr.readline().split()[-1]}/v1/score"
        finally:
            server.terminate()


def measure_command(command: Sequence[str], paths: Sequence[str]) -> float:
    """Time the rows of a second pass over `paths`, after a first that absorbs the start-up."""
    with subprocess.Popen([*command, *paths, *paths], stdout=subprocess.PIPE) as process:
        assert process.stdout
        arrivals = [time.perf_counter() for _ in process.stdout]
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return 1000 * (arrivals[-1] - arrivals[len(paths) - 1]) / len(paths)


def measure_http(url: str, script: Path, client_count: int, paths: Sequence[str]) -> float:
    command = ["wrk", "-t1", f"-c{client_count}", f"-d{LOAD_SECONDS}", "-s", str(script), url, "--", *set(paths)]
    report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    if "Non-2xx" in report or not (rate := re.search(r"Requests/sec:\s*([\d.]+)", report)):
        raise RuntimeError(report)
    return 1000 / float(rate[1])


def measure_cpp_latency(program: Path, label: str, arguments: Sequence[str]) -> float:
    command = [str(program), str(BUNDLED_DETECTOR), *arguments]
    report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return float(report.partition(label)[2].split()[1])


def write_inputs(files: Sequence[str], directory: Path) -> dict[str, tuple[str, list[str]]]:
    """Return each row's mode and paths. A scan has 128 or 256 files, a multiple of every interface's batch."""
    frame, array = (
        make_frame(files[0], (1920, 1080)),
        np.asarray(Image.open(files[0]).convert("RGB").resize((224, 224))),
    )
    np.save(frame_path := str(directory / "frame.npy"), frame)
    np.save(array_path := str(directory / "array.npy"), array)
    Image.fromarray(array).save(png_path := str(directory / "small.png"))
    for name, pixels in {"frame": frame, "photo": make_frame(files[0], (4000, 3000))}.items():
        (directory / f"{name}.jpg").write_bytes(encode_jpeg(pixels))
    return {
        "1080p frame": ("score", [frame_path] * 30),
        "224-pixel array": ("score", [array_path] * 200),
        "12-megapixel JPEG": ("score", [str(directory / "photo.jpg")] * 5),
        "scan of the files": ("score_many", np.resize(files, 256).tolist()),
        "scan of 1080p JPEGs": ("score_many", [str(directory / "frame.jpg")] * 128),
        "scan of 224-pixel PNGs": ("score_many", [png_path] * 256),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", help="a directory of JPEGs (default: synthetic ones of 500x375)")
    parser.add_argument("--cpp", type=Path, default=Path("build/cpp"), help="the C++ build directory")
    parser.add_argument("--baseline", nargs=2, type=Path, required=True, metavar=("RUNTIME", "MODEL"), help="a release")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with ExitStack() as stack:
        directory = Path(stack.enter_context(TemporaryDirectory()))
        files = select_files(find_images([options.files]).paths if options.files else [], directory)
        (script := directory / "post.lua").write_text(WRK_SCRIPT)
        run_baseline = stack.enter_context(start_python_worker(options.baseline[1], options.baseline[0]))
        run_python, url = (
            stack.enter_context(start_python_worker(BUNDLED_DETECTOR, None)),
            stack.enter_context(start_server()),
        )
        rows = []
        for name, (mode, paths) in write_inputs(files, directory).items():
            measures: dict[str, Measure] = {
                "baseline": partial(run_baseline, mode, paths),
                "Python": partial(run_python, mode, paths),
            }
            if mode == "score_many":
                measures["CLI"] = partial(
                    measure_command, [sys.executable, "-m", "a4d", "score", "--format", "jsonl"], paths
                )
                measures["C++"] = partial(
                    measure_command, [str(options.cpp / "a4d-score"), str(BUNDLED_DETECTOR)], paths
                )
            else:
                arguments = ["5", paths[0]] if paths[0].endswith(".jpg") else ["150"]
                measures["C++"] = partial(measure_cpp_latency, options.cpp / "a4d-bench", CPP_LABELS[name], arguments)
            if not paths[0].endswith(".npy"):
                measures["HTTP"] = partial(
                    measure_http, url, script, CLIENT_COUNT if mode == "score_many" else 1, paths
                )
            for run_job in (run_baseline, run_python):
                run_job(mode, paths[:32:2])  # compiles the models
            times = np.median([[measure() for measure in measures.values()] for _ in range(options.rounds)], axis=0)
            rows.append({"input": name} | dict(zip(measures, times)) | {"baseline / Python": times[0] / times[1]})
    print(f"{get_machine_name()}. Milliseconds per image.\n{tabulate(rows, 'keys', 'github', floatfmt='.2f')}")


if __name__ == "__main__":
    main()
