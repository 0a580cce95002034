import itertools
import queue
import threading

import pytest

from support import encode_image, wait_until


@pytest.mark.parametrize("encode", [encode_image, lambda pixels: pixels])
def test_producer_may_wait_for_each_result(fast, photos, encode):
    frames, results = queue.Queue(), []

    def generate_frames():
        while (frame := frames.get(timeout=20)) is not None:
            yield frame

    remaining = [None, *map(encode, photos[4:0:-1])]
    frames.put(encode(photos[0]))
    for result in fast.score_many(generate_frames()):
        results.append(result)
        frames.put(remaining.pop())
    assert results == list(fast.score_many(photos[:5]))


def test_abandoned_iteration_stops_reading_and_ends_its_thread(fast, photos):
    threads_before, indices = set(threading.enumerate()), itertools.count()
    results = fast.score_many(photos[0] for _ in indices)
    next(results)
    (reader,) = (thread for thread in set(threading.enumerate()) - threads_before if thread.name == "a4d-source")
    results.close()
    wait_until(lambda: not reader.is_alive())
    assert next(indices) <= fast.concurrency


def test_finished_results_precede_the_source_exception(fast, photos):
    def generate_then_fail():
        yield from (encode_image(photo, "BMP") for photo in photos[:25])
        raise OSError("the camera was unplugged")

    results = []
    with pytest.raises(OSError, match="unplugged"):
        results.extend(fast.score_many(generate_then_fail()))
    assert len(results) == 25
