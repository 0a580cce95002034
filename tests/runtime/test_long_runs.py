"""Long runs. They assert that every result is right, and that memory stops growing."""

from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import a4d
from a4d_eval.bench.costs import measure_peak_memory
from support import encode_image

pytestmark = pytest.mark.soak


@pytest.mark.parametrize("backend", ["cpu", "openvino"])
def test_a_hundred_thousand_scores_from_eight_threads(model, photos, backend):
    sources = [*photos[:100], *(encode_image(photo, "JPEG") for photo in photos[:25])]
    with a4d.Detector(model(), backend) as detector, ThreadPoolExecutor(8) as pool:
        expected, memory = [detector.score(source) for source in sources], []
        for _ in range(10):
            assert list(pool.map(detector.score, sources * 80)) == expected * 80
            memory.append(psutil.Process().memory_info().rss // 10**6)
    # A leak of 300 bytes for each score would exceed this. The first two rounds fill the allocators' pools.
    assert max(memory[2:]) - memory[1] <= 24, f"megabytes after each 10,000 scores: {memory}"


def test_a_scan_of_ten_thousand_files(model, photos, tmp_path):
    jpegs, peaks = [encode_image(photo, "JPEG") for photo in photos], {}
    with a4d.Detector(model()) as detector:
        for count in (1_000, 10_000):
            for number in range(count):
                (tmp_path / f"{number}.jpg").write_bytes(jpegs[number % len(jpegs)])
            peaks[count] = measure_peak_memory(detector, [str(tmp_path)], detector.batch_size)
        assert sum(result.error is None for result in detector.score_many(tmp_path.iterdir())) == 10_000
    assert peaks[10_000] - peaks[1_000] <= 24, f"peak megabytes by number of files: {peaks}"
