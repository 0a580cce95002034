import functools
import gc
import os
import shutil
from pathlib import Path

import filelock
import pytest
from hypothesis import HealthCheck, settings

import a4d
from a4d_export.exporter import export
from support import make_photo_crops, save_images

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="skip the tests that download a model or are marked slow")


def pytest_collection_finish():
    gc.freeze()  # otherwise each full collection traverses every object of the imported libraries


def pytest_runtest_setup(item):
    if item.config.getoption("--quick") and item.get_closest_marker("slow"):
        pytest.skip("--quick")


@pytest.fixture(scope="session", autouse=True)
def scratch_directory(tmp_path_factory):
    """Holds the large files, which pytest would keep, and a cache that starts empty."""
    directory = tmp_path_factory.mktemp("scratch")
    os.environ["A4D_CACHE"] = str(directory / "cache")
    os.environ["RAY_worker_niceness"] = "0"  # noqa: SIM112 - otherwise any other load starves Ray's workers
    yield directory
    shutil.rmtree(directory)


@pytest.fixture(scope="session")
def model(tmp_path_factory, scratch_directory, pytestconfig):
    # Parallel workers share their exports.
    is_worker = "PYTEST_XDIST_WORKER" in os.environ
    directory = tmp_path_factory.getbasetemp().parent if is_worker else scratch_directory

    @functools.cache
    def export_once(method, precision, resize):
        if method != "fast" and pytestconfig.getoption("--quick"):
            pytest.skip("--quick: it downloads CLIP")
        path = directory / f"{method}-{precision}-{resize}.onnx"
        with filelock.FileLock(path.with_suffix(".lock")):
            if not path.exists():
                export(path, method=method, precision=precision, resize=resize)
        return path

    return lambda method="fast", precision="fp32", resize="squash": export_once(method, precision, resize)


@pytest.fixture(scope="session")
def small_fused_model(photos, scratch_directory):
    """An FP16 `fused` file whose CLIP has two narrow layers, for tests that depend only on the graph's structure."""
    from a4d_eval.bench.random_clip import RandomClip

    RandomClip(128, 2).export_detector("fused", photos[-20:], path := scratch_directory / "small-fused.onnx")
    return path


@pytest.fixture(scope="session")
def fast(model):
    with a4d.Detector(model(), "cpu") as detector:
        yield detector


@pytest.fixture(scope="session")
def photos():
    return make_photo_crops(120)


@pytest.fixture(scope="session")
def photo_directory(photos, scratch_directory):
    return save_images(photos, scratch_directory / "photos")


@pytest.fixture(scope="session")
def small_photo_directory(photos, scratch_directory):
    return save_images(photos[:7], scratch_directory / "few")


@pytest.fixture(scope="session")
def data(pytestconfig):
    if pytestconfig.getoption("--quick"):
        pytest.skip("--quick: it reads the public images")
    if not (directory := os.environ.get("A4D_TEST_DATA")):
        pytest.skip("A4D_TEST_DATA is not set")
    return Path(directory)


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    if not (executable := os.environ.get("A4D_BROWSER") or shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("install Chromium, or set A4D_BROWSER")
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=executable) as launched:
        yield launched
