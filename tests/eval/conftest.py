import pytest

OWN_MODELS = """
import torch

def build(size=224):
    torch.manual_seed(0)
    pooling = torch.nn.AvgPool2d(size // 32)
    return torch.nn.Sequential(pooling, torch.nn.Flatten(), torch.nn.Linear(3 * 32 * 32, 12))

def build_for_32_pixels():
    return build(32)

def build_for_40_pixels():
    return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * 40 * 40, 12))
"""


@pytest.fixture
def own_models(tmp_path, monkeypatch):
    """Makes linear classifiers importable as `own_models:NAME`. They are attacked in milliseconds."""
    (tmp_path / "own_models.py").write_text(OWN_MODELS)
    monkeypatch.syspath_prepend(tmp_path)


@pytest.fixture
def linear_classifier(own_models):
    from a4d_eval.attacks.classifiers import load_classifier

    return load_classifier("own_models:build")
