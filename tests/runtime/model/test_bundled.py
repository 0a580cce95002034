import multiprocessing
import pickle
import shutil
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import onnx
import pytest
from scipy.stats import beta

import a4d
from a4d.model.bundled import BUNDLED_DETECTOR
from a4d.model.false_alarm import compute_upper_bound, override_false_alarm
from a4d.model.metadata import read_metadata
from a4d_export.exporter import export
from support import ROOT


def test_bundled_detector_is_what_export_builds(model):
    bundled, exported = onnx.load(BUNDLED_DETECTOR).graph, onnx.load(model()).graph
    assert list(bundled.node) == list(exported.node), "run `make bundled`"
    for pair in zip(bundled.initializer, exported.initializer, strict=True):
        assert np.allclose(*map(onnx.numpy_helper.to_array, pair), atol=1e-4), "run `make bundled`"
    for name, value in a4d.Detector(model(), "cpu").metadata.to_dict().items():
        if isinstance(value, str | int | float):
            assert a4d.Detector(backend="cpu").metadata.to_dict()[name] == pytest.approx(value, abs=1e-4), name
    assert BUNDLED_DETECTOR.stat().st_size < 2_000_000


def test_rate_set_at_load_time_equals_a_file_exported_with_it(photos, tmp_path):
    export(tmp_path / "lenient.onnx", method="fast", false_alarm=0.3)
    noise = np.random.default_rng(0).standard_normal(photos[0].shape)
    images = [np.rint(photos[0] + sigma * noise).clip(0, 255).astype(np.uint8) for sigma in np.geomspace(0.1, 12, 40)]
    expected, overridden = a4d.Detector(tmp_path / "lenient.onnx", "cpu"), a4d.Detector(backend="cpu", false_alarm=0.3)
    flags = [[result.adversarial for result in detector.score_many(images)] for detector in (expected, overridden)]
    assert flags[0] == flags[1] != [result.adversarial for result in a4d.Detector(backend="cpu").score_many(images)]
    for name in ("threshold", "false_alarm", "false_alarm_upper_bound"):
        assert getattr(overridden.metadata, name) == pytest.approx(getattr(expected.metadata, name), abs=1e-4)


@pytest.mark.parametrize("file", sorted(ROOT.glob("tests/runtime/model/saved/*.onnx")), ids=lambda path: path.name)
def test_rate_can_be_set_on_a_released_file(file):
    stored = read_metadata(file)
    assert override_false_alarm(file, stored, stored.false_alarm).threshold == stored.threshold
    assert override_false_alarm(file, stored, 0.3).threshold < stored.threshold


@pytest.mark.parametrize(("rate", "cause"), [(1e-5, "at least 99999"), (0, "between 0 and 1"), (np.nan, "between")])
def test_unsupported_rate_is_an_error(rate, cause):
    with pytest.raises(a4d.A4dError, match=cause):
        a4d.Detector(false_alarm=rate)


@pytest.mark.parametrize(("rate", "count", "rank"), [(0.01, 200, 2), (0.05, 20, 1), (0.5, 3000, 1500)])
def test_upper_bound_matches_scipy(rate, count, rank):
    assert compute_upper_bound(rate, count) == pytest.approx(beta.ppf(0.95, rank, count + 1 - rank), abs=1e-6)


def test_detector_reaches_a_spawned_worker(photos):
    detector = a4d.Detector(backend="cpu", false_alarm=0.9)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert pool.submit(detector.score, photos[0]).result() == detector.score(photos[0])


def test_unpickling_refuses_a_replaced_file(tmp_path):
    pickled = pickle.dumps(a4d.Detector(shutil.copy(BUNDLED_DETECTOR, tmp_path / "own.onnx"), "cpu"))
    shutil.copy(ROOT / "tests/runtime/model/saved/format-1.onnx", tmp_path / "own.onnx")
    with pytest.raises(a4d.DetectorFileError, match="changed"):
        pickle.loads(pickled)
