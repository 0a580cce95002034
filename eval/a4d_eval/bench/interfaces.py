"""`make bench-interfaces`: the bundled detector through Python, the command line, C++ and HTTP, beside a baseline.

Each figure is the median of interleaved rounds, and excludes start-up. It needs `make cpp`, wrk and PyAV.
"""

import argparse
import json
import os
import re
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import av
import numpy as np
from PIL import Image
from tabulate import tabulate

from a4d.model.bundled import BUNDLED_DETECTOR
from a4d.scan import find_images
from a4d_eval.bench.inputs import encode_jpeg, make_frame, select_files
from a4d_eval.bench.timing import measure_milliseconds
from a4d_eval.environment import get_machine_name

Measure = Callable[[], float]  # returns milliseconds per image
CPP_LABELS = {"1080p frame": "1920x1080 BGR", "224-pixel array": "224x224", "12-megapixel JPEG": "score, file"}
CLIENT_COUNT = 8  # wrk does not count the requests in flight at its end, so more clients would understate the rate
SHORT_SCAN_COUNT = 8  # a single image would skip part of a scan's start-up, such as the second inference session
VIDEO_FRAME_RATE = 30
# The baseline has no `sanitize`. Each line of its input is a job, and each line of its output the time per image.
PYTHON_WORKER = """
import json, sys, time, numpy, a4d
detector = a4d.Detector()
for line in sys.stdin:
    mode, paths = json.loads(line)
    images = [numpy.load(path) if path.endswith(".npy") else open(path, "rb").read() for path in paths]
    start = time.perf_counter()
    if mode == "score_video":
        outputs = detector.score_video(paths[0])
    elif mode == "score_many":
        outputs = detector.score_many(images)
    else:
        outputs = map(a4d.sanitize if mode == "sanitize" else detector.score, images)
    count = sum(1 for _ in outputs)
    print(1000 * (time.perf_counter() - start) / count, flush=True)
"""
WRK_SCRIPT = """
local requests, index = {}, 0
function init(paths)
  for _, path in ipairs(paths) do
    local file = io.open(path, "rb")
    table.insert(requests, wrk.format("POST", nil, nil, file:read("*a")))
    file:close()  -- wrk cannot connect through a high file descriptor
  end
end
function request() index = index % #requests + 1; return requests[index] end
"""


@dataclass(frozen=True)
class Workload:
    """How much work one round of one row does."""

    scan_count: int  # a multiple of every interface's batch size
    call_count: int
    load_seconds: int


FULL_WORKLOAD, QUICK_WORKLOAD = Workload(256, 32, 3), Workload(64, 16, 1)


@contextmanager
def start_python_worker(runtime: Path | None) -> Iterator[Callable[[str, Sequence[str]], float]]:
    environment = os.environ | ({"PYTHONPATH": str(runtime)} if runtime else {})
    command, pipe = [sys.executable, "-c", PYTHON_WORKER], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=environment) as worker:

        def run_job(mode: str, paths: Sequence[str]) -> float:
            assert worker.stdout
            print(json.dumps([mode, paths]), file=worker.stdin, flush=True)
            return float(worker.stdout.readline())

        yield run_job


@contextmanager
def start_server() -> Iterator[str]:
    command = [sys.executable, "-m", "a4d", "serve", "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as server:
        assert server.stderr
        try:
            address = next(line for line in server.stderr if line.startswith("listening on")).split()[-1]
            yield f"{address}/v1/score"
        finally:
            server.terminate()


def measure_command(command: Sequence[str], paths: Sequence[str]) -> float:
    """Subtract a short scan, which is mostly start-up. Rows cannot be timed, since a command may buffer them."""
    short_scan, whole_scan = (
        measure_milliseconds(partial(subprocess.run, [*command, *arguments], capture_output=True, check=True))
        for arguments in (paths[:SHORT_SCAN_COUNT], paths)
    )
    return (whole_scan - short_scan) / (len(paths) - SHORT_SCAN_COUNT)


def measure_http(url: str, script: Path, client_count: int, seconds: int, paths: Sequence[str]) -> float:
    command = ["wrk", "-t1", f"-c{client_count}", f"-d{seconds}", "-s", str(script), url, "--", *set(paths)]
    report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    if "Non-2xx" in report or not (rate := re.search(r"Requests/sec:\s*([\d.]+)", report)):
        raise RuntimeError(report)
    return 1000 / float(rate[1])


def measure_cpp_latency(program: Path, label: str, arguments: Sequence[str]) -> float:
    command = [str(program), str(BUNDLED_DETECTOR), *arguments]
    report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return float(report.partition(label)[2].split()[1])


def write_video(frame: np.ndarray, frame_count: int, path: Path) -> None:
    """Write an H.264 pan across `frame`."""
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", VIDEO_FRAME_RATE, {"preset": "veryfast"})
        stream.height, stream.width = frame.shape[:2]
        for index in range(frame_count):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.roll(frame, 2 * index, 1), "rgb24")))
        container.mux(stream.encode())


def write_inputs(files: Sequence[str], directory: Path, workload: Workload) -> dict[str, tuple[str, list[str]]]:
    """Return each row's mode and paths."""
    frame = make_frame(files[0], (1920, 1080))
    array = np.asarray(Image.open(files[0]).convert("RGB").resize((224, 224)))
    np.save(frame_path := str(directory / "frame.npy"), frame)
    np.save(array_path := str(directory / "array.npy"), array)
    Image.fromarray(array).save(png_path := str(directory / "small.png"))
    for name, pixels in {"frame": frame, "photo": make_frame(files[0], (4000, 3000))}.items():
        (directory / f"{name}.jpg").write_bytes(encode_jpeg(pixels))
    write_video(frame, 2 * workload.call_count, directory / "video.mp4")
    frame_jpeg, photos = str(directory / "frame.jpg"), [str(directory / "photo.jpg")] * (workload.call_count // 8)
    return {
        "1080p frame": ("score", [frame_path] * workload.call_count),
        "224-pixel array": ("score", [array_path] * 6 * workload.call_count),
        "12-megapixel JPEG": ("score", photos),
        "scan of the files": ("score_many", np.resize(files, workload.scan_count).tolist()),
        "scan of 1080p JPEGs": ("score_many", [frame_jpeg] * (workload.scan_count // 2)),
        "scan of 224-pixel PNGs": ("score_many", [png_path] * workload.scan_count),
        "1080p H.264 video": ("score_video", [str(directory / "video.mp4")]),
        "the files": ("sanitize", np.resize(files, 2 * workload.call_count).tolist()),
        "1080p JPEG": ("sanitize", [frame_jpeg] * (workload.call_count // 2)),
        "12 megapixels": ("sanitize", photos),
    }


def list_native_measures(
    name: str, mode: str, paths: list[str], cpp_directory: Path, workload: Workload
) -> dict[str, Measure]:
    """Return the command-line and C++ measures of a row."""
    if mode == "score_many":
        return {
            "CLI": partial(measure_command, [sys.executable, "-m", "a4d", "score", "--format", "jsonl"], paths),
            "C++": partial(measure_command, [str(cpp_directory / "a4d-score"), str(BUNDLED_DETECTOR)], paths),
        }
    arguments = ["5", paths[0]] if paths[0].endswith(".jpg") else [str(4 * workload.call_count)]
    return {"C++": partial(measure_cpp_latency, cpp_directory / "a4d-bench", CPP_LABELS[name], arguments)}


def measure_row(measures: dict[str, Measure], round_count: int) -> dict[str, float]:
    """Return each measure's median time, and the ratio of the first two."""
    for measure in list(measures.values())[:2]:
        measure()  # compiles the models
    times = np.median([[measure() for measure in measures.values()] for _ in range(round_count)], axis=0)
    return dict(zip(measures, times)) | {" / ".join(list(measures)[:2]): times[0] / times[1]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", help="a directory of JPEGs (default: synthetic ones of 500x375)")
    parser.add_argument("--cpp", type=Path, default=Path("build/cpp"), help="the C++ build directory")
    parser.add_argument("--baseline", type=Path, required=True, metavar="RUNTIME", help="holds a release's a4d package")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--quick", action="store_true", help="fewer images in each round; about two minutes")
    options = parser.parse_args()
    if not (options.baseline / "a4d").is_dir():
        parser.error(f"--baseline {options.baseline} has no a4d directory")
    workload = QUICK_WORKLOAD if options.quick else FULL_WORKLOAD
    with ExitStack() as stack:
        directory = Path(stack.enter_context(TemporaryDirectory()))
        files = select_files(find_images([options.files]).paths if options.files else [], directory)
        (script := directory / "post.lua").write_text(WRK_SCRIPT)
        run_baseline, run_python = (stack.enter_context(start_python_worker(x)) for x in (options.baseline, None))
        url = stack.enter_context(start_server())
        scoring_rows, sanitizing_rows = [], []
        for name, (mode, paths) in write_inputs(files, directory, workload).items():
            measures: dict[str, Measure]
            if mode == "sanitize":
                measures = {each: partial(run_python, each, paths) for each in ("sanitize", "score")}
                sanitizing_rows.append({"input": name, **measure_row(measures, options.rounds)})
                continue
            measures = {"baseline": partial(run_baseline, mode, paths), "Python": partial(run_python, mode, paths)}
            if mode != "score_video":
                measures |= list_native_measures(name, mode, paths, options.cpp, workload)
            if not paths[0].endswith((".npy", ".mp4")):
                client_count = CLIENT_COUNT if mode == "score_many" else 1
                measures["HTTP"] = partial(measure_http, url, script, client_count, workload.load_seconds, paths)
            scoring_rows.append({"input": name, **measure_row(measures, options.rounds)})
    print(f"{get_machine_name()}. Milliseconds per image.")
    for rows in (scoring_rows, sanitizing_rows):
        print(f"\n{tabulate(rows, 'keys', 'github', floatfmt='.2f')}")


if __name__ == "__main__":
    main()
