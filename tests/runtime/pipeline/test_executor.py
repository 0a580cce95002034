import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from PIL import Image

import a4d
from a4d.pipeline.batch_executor import BatchExecutor
from a4d.pipeline.executor import Executor
from a4d.pipeline.parallel_map import map_in_parallel
from a4d.pipeline.scorer import Scorer
from support import encode_image, wait_until


class BlockingPath:
    """A path whose reader blocks until `release` is set."""

    def __init__(self, path):
        self.path, self.release = path, threading.Event()

    def __fspath__(self):
        assert self.release.wait(30)
        return str(self.path)


@pytest.fixture
def open_with_executor(monkeypatch):
    def open_detector(executor, **options):
        monkeypatch.setattr(a4d.detector, "select_executor", lambda config: executor)
        return a4d.Detector(backend="cpu", threads=2, **options)

    return open_detector


@pytest.fixture
def batch_sizes(monkeypatch):
    sizes, score_views = [], Scorer.score_views

    def record_size(scorer, views):
        sizes.extend([len(views)] if views else [])
        return score_views(scorer, views)

    monkeypatch.setattr(Scorer, "score_views", record_size)
    return sizes


@pytest.mark.parametrize("executor", [Executor, BatchExecutor])
def test_every_interface_gives_the_same_results(open_with_executor, photos, executor):
    sources = [*photos[:3], *map(encode_image, photos[3:6]), Image.fromarray(photos[6]), photos[7].repeat(3, 0)]
    with open_with_executor(executor, batch_size=3) as detector:
        expected = pytest.approx([detector.score(source).score for source in sources], abs=1e-4)
        assert [future.result(30).score for future in list(map(detector.submit, sources))] == expected
        assert [result.score for result in detector.score_many(sources)] == expected
        assert [result.score for result in detector.score_many(iter(sources))] == expected
        assert [asyncio.run(detector.score_async(source)).score for source in sources] == expected
        with pytest.raises(a4d.ImageError, match="not an image"):
            detector.submit(b"junk").result(30)


def test_concurrent_calls_each_get_their_own_result(fast, photos):
    async def main():
        calls = [fast.score_async(source) for source in [b"junk", *map(encode_image, photos[:40])]]
        return await asyncio.gather(*calls, return_exceptions=True)

    bad, *results = asyncio.run(main())
    assert isinstance(bad, a4d.ImageError)
    assert [r.score for r in results] == pytest.approx([r.score for r in fast.score_many(photos[:40])], abs=1e-4)


def test_cancelled_calls_release_their_queue_slots(model, photos):
    async def main(detector):
        tasks = [asyncio.create_task(detector.score_async(photo)) for photo in photos[:20]]
        await asyncio.sleep(0)
        for task in tasks[::2]:
            task.cancel()
        return await asyncio.gather(*tasks[1::2])

    with a4d.Detector(model(), "cpu", max_queue=40) as detector:
        expected = [result.score for result in detector.score_many(photos[1:20:2])]
        for _ in range(6):
            assert [result.score for result in asyncio.run(main(detector))] == pytest.approx(expected, abs=1e-4)


def test_requests_are_batched_and_overload_is_refused(open_with_executor, batch_sizes, small_photo_directory):
    path = BlockingPath(small_photo_directory / "000.png")
    with open_with_executor(BatchExecutor, batch_size=4, max_wait=30, max_queue=9) as detector:
        futures = [detector.submit(path) for _ in range(9)]
        with pytest.raises(a4d.OverloadedError):
            detector.submit(path)
        path.release.set()
        assert all(future.result(20).error is None for future in futures)
        assert batch_sizes == [4, 4, 1]
        assert detector.submit(path).result(20).error is None


def test_partial_batch_runs_after_max_wait_and_close_finishes_the_rest(open_with_executor, small_photo_directory):
    path = BlockingPath(small_photo_directory / "000.png")
    with open_with_executor(BatchExecutor, max_wait=0.01) as detector:
        blocked, result = detector.submit(path), detector.submit(path.path).result(20)
        assert not blocked.done()
        path.release.set()
    assert blocked.result(20) == result
    with pytest.raises(a4d.A4dError, match="closed"):
        detector.submit(path)


@pytest.mark.parametrize("executor", [Executor, BatchExecutor])
def test_inference_failure_reaches_its_caller_and_releases_its_slot(open_with_executor, photos, monkeypatch, executor):
    with open_with_executor(executor, max_queue=1) as detector:
        with monkeypatch.context() as patch:
            patch.setattr(a4d.backends.onnx_runtime.CpuBackend, "infer", lambda *arguments: 1 / 0)
            with pytest.raises(a4d.BackendError, match="division by zero"):
                detector.submit(photos[0]).result(20)
        assert detector.submit(photos[0]).result(20) == detector.score(photos[0])


@pytest.mark.parametrize("executor", [Executor, BatchExecutor])
def test_memory_error_fails_only_its_own_image(open_with_executor, photos, monkeypatch, executor):
    list_crop_origins, sources = a4d.image.views.list_crop_origins, [photos[0], photos[1, :99], photos[2]]

    def fail_on_short_frames(width, height):
        if height == 99:
            raise MemoryError
        return list_crop_origins(width, height)

    monkeypatch.setattr(a4d.image.views, "list_crop_origins", fail_on_short_frames)
    with open_with_executor(executor) as detector:
        for images in (sources, iter(sources)):
            assert [result.error is None for result in detector.score_many(images)] == [True, False, True]
        for call in (detector.score, detector.pixels, lambda image: detector.submit(image).result(20)):
            with pytest.raises(a4d.ImageError, match="not enough memory"):
                call(sources[1])


def test_parallel_map_keeps_the_order_and_does_not_wait_for_a_busy_pool():
    with ThreadPoolExecutor(1) as pool:
        assert map_in_parallel(pool, abs, range(-50, 0)) == list(range(50, 0, -1))
        blocker = pool.submit((release := threading.Event()).wait, 30)
        assert map_in_parallel(pool, abs, [-1, -2]) == [1, 2] and not blocker.done()
        release.set()


def test_expensive_images_neither_block_cheap_ones_nor_outlive_their_callers(model, photos, monkeypatch):
    first, *rest = (Image.new("L", (9, 9), index) for index in range(100))
    pages, release, decoded = encode_image(first, "TIFF", save_all=True, append_images=rest), threading.Event(), []

    def decode_when_released(image):
        decoded.append(image)
        release.wait(30)

    async def main(detector):
        expensive = [asyncio.create_task(detector.score_async(pages)) for _ in range(6)]
        await asyncio.to_thread(wait_until, lambda: len(decoded) == 2)
        result = await asyncio.wait_for(detector.score_async(photos[0]), 20)
        for task in expensive:
            task.cancel()
        await asyncio.gather(*expensive, return_exceptions=True)
        release.set()
        return result

    monkeypatch.setattr(a4d.image.frames, "load_untruncated", decode_when_released)
    with a4d.Detector(model(), "cpu", threads=2) as detector:
        assert asyncio.run(main(detector)) == detector.score(photos[0])
    assert len(decoded) == 2


def test_the_event_loop_runs_while_an_image_is_read(fast, photos):
    async def main():
        task = asyncio.create_task(fast.score_async(path := BlockingPath("missing.png")))
        await asyncio.sleep(0.01)
        path.release.set()
        await task

    with pytest.raises(a4d.ImageError, match="no such file"):
        asyncio.run(main())
