import numpy as np
import pytest

import a4d
from support import add_binary_noise, encode_image, make_photo_crops


@pytest.fixture(scope="session")
def detector():
    with a4d.Detector(backend="cpu") as opened:
        yield opened


@pytest.fixture(scope="session")
def clean_pixels(detector):
    """The six of twelve photos that score lowest, so that no false alarm decides a test."""
    crops = make_photo_crops(12)
    return crops[np.argsort([result.score for result in detector.score_many(crops)])[:6]]


@pytest.fixture(scope="session")
def images(clean_pixels):
    """Six PNG files. Those at indices 1 and 4 are perturbed."""
    return [
        encode_image(add_binary_noise(pixels, 16) if index in (1, 4) else pixels, compress_level=1)
        for index, pixels in enumerate(clean_pixels)
    ]


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()


@pytest.fixture
def hugging_face(monkeypatch, tmp_path):
    """The `datasets` library, offline and with a temporary cache."""
    import datasets

    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    return datasets
