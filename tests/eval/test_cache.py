import importlib
import sys

import numpy as np

from a4d_eval.cache import compute_cached

MODULE = """
import numpy as np
def scale(): return {}
def compute(): return dict(value=np.array([scale()]))
"""


def test_editing_a_helper_invalidates_the_cached_result(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    values = []
    for scale in ("1", "20"):
        (tmp_path / "edited_attack.py").write_text(MODULE.format(scale))
        sys.modules.pop("edited_attack", None)
        values.append(compute_cached(importlib.import_module("edited_attack").compute, "key")["value"])
    assert np.concatenate(values).tolist() == [1, 20]
