"""Compares scans of shards with scans of loose files, and measures their memory: `python -m a4d_eval.bench.shards`."""

import argparse
import io
import statistics
import subprocess
import sys
import tarfile
import time
import zipfile
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from a4d.datasets.inputs import list_files
from a4d.datasets.scoring import score_files
from a4d.detector import Detector
from a4d_eval.datasets.samples import list_sample_photos

MEMBER_COUNTS = (10_000, 100_000)
# The child reports its own peak, because ru_maxrss would include this process's memory from before the exec.
PRINT_PEAK = "\nprint(next(line.split()[1] for line in open('/proc/self/status') if line.startswith('VmHWM')))"
READ_SCRIPT = """import sys
from a4d.datasets.images import read_images
from a4d.datasets.inputs import list_files
assert not any(image.error for image in read_images(list_files(sys.argv[1:])))"""
SCAN_SCRIPT = """import sys
from a4d.cli import main
assert main(["score", sys.argv[1], "--backend", "cpu", "-o", sys.argv[1] + ".jsonl"]) in (0, 1)"""


def write_loose_files(path: Path, images: Sequence[bytes]) -> None:
    path.mkdir()
    for index, content in enumerate(images):
        (path / f"{index:06}.jpg").write_bytes(content)


def write_tar(path: Path, images: Sequence[bytes]) -> None:
    with tarfile.open(path, "w") as archive:
        for index, content in enumerate(images):
            info = tarfile.TarInfo(f"{index:06}.jpg")
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))


def write_zip(path: Path, images: Sequence[bytes]) -> None:
    with zipfile.ZipFile(path, "w") as archive:
        for index, content in enumerate(images):
            archive.writestr(f"{index:06}.jpg", content)


def write_parquet(path: Path, images: Sequence[bytes]) -> None:
    table = pa.table({"image": [{"bytes": content, "path": f"{index:06}.jpg"} for index, content in enumerate(images)]})
    pq.write_table(table, path, row_group_size=100, use_dictionary=False)  # the row groups that `datasets` writes


SHARD_WRITERS = {"tar": write_tar, "zip": write_zip, "parquet": write_parquet}


def encode_photos(size: tuple[int, int], count: int) -> list[bytes]:
    contents = []
    for path in list_sample_photos():
        Image.open(path).convert("RGB").resize(size).save(buffer := io.BytesIO(), "JPEG", quality=90)
        contents.append(buffer.getvalue())
    return [contents[index % len(contents)] for index in range(count)]


def measure_seconds(run: Callable[[], object]) -> tuple[float, float]:
    """Return the wall time and the CPU time."""
    wall_start, cpu_start = time.perf_counter(), time.process_time()
    run()
    return time.perf_counter() - wall_start, time.process_time() - cpu_start


def print_rates(directory: Path, image_count: int, round_count: int, threads: int) -> None:
    """The layouts take turns in each round, so that a change in the machine's speed affects all of them."""
    images, writers = encode_photos((500, 375), image_count), {"loose": write_loose_files, **SHARD_WRITERS}
    for name, write in writers.items():
        write(directory / name, images)
    with Detector(threads=threads) as detector:

        def scan(name: str) -> None:
            deque((row.result.raise_on_error() for row in score_files(detector, list_files([directory / name]))), 0)

        scan("loose")
        rounds = np.array([[measure_seconds(partial(scan, name)) for name in writers] for _ in range(round_count)])
    print(f"{'500x375 JPEGs':<16}{'images/s':>10}{'of loose':>10}{'by CPU time':>13}")
    for index, name in enumerate(writers):
        wall_ratio, cpu_ratio = np.median(rounds[:, 0] / rounds[:, index], axis=0)
        rate = image_count / statistics.median(rounds[:, index, 0])
        print(f"{name:<16}{rate:>10.0f}{wall_ratio:>10.0%}{cpu_ratio:>13.0%}", flush=True)


def print_memory(directory: Path, scored_formats: Sequence[str], valid_step: int) -> None:
    """Every `valid_step`-th member is a 16x16 JPEG. The others are empty, and get an error row at little cost."""
    print(f"{'peak MB':<16}" + "".join(f"{count:>10}" for count in MEMBER_COUNTS))
    for name, write in SHARD_WRITERS.items():
        paths = [directory / f"{count}.{name}" for count in MEMBER_COUNTS]
        for path, count in zip(paths, MEMBER_COUNTS):
            images = encode_photos((16, 16), count)
            write(path, [b"" if index % valid_step else image for index, image in enumerate(images)])
        for label, script in {"read": READ_SCRIPT, **({"scan": SCAN_SCRIPT} if name in scored_formats else {})}.items():
            outputs = [subprocess.check_output([sys.executable, "-c", script + PRINT_PEAK, path]) for path in paths]
            print(f"{f'{label} {name}':<16}" + "".join(f"{int(kib) / 1024:>10.1f}" for kib in outputs), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measurement", choices=["rate", "memory"], help="memory needs Linux")
    parser.add_argument("--images", type=int, default=400, help="the images in each timed scan")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument(
        "--scan", nargs="+", choices=SHARD_WRITERS, default=[], help="also score these formats, which takes minutes"
    )
    parser.add_argument("--valid-step", type=int, default=1, metavar="N", help="make only every Nth member decodable")
    options = parser.parse_args()
    with TemporaryDirectory() as directory:
        if options.measurement == "rate":
            print_rates(Path(directory), options.images, options.rounds, options.threads)
        else:
            print_memory(Path(directory), options.scan, options.valid_step)


if __name__ == "__main__":
    main()
