import pytest


@pytest.fixture(scope="module", autouse=True)
def few_drawings():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("a4d_export.training.corpus.DRAWING_COUNT", 6)
        yield
