import numpy as np
import pytest

import a4d
from a4d.explain import compute_heat_map, draw_ranked_heat_map, explain
from support import ROOT, add_binary_noise, load_sample_photo


@pytest.mark.parametrize("file", [None, ROOT / "tests/runtime/model/saved/format-2.onnx"], ids=["bundled", "format 2"])
@pytest.mark.parametrize("size", [(224, 224), (600, 400), (1280, 720)])
def test_heat_map_marks_only_the_attacked_quadrant(file, size):
    image, (width, height) = load_sample_photo("flower", size), size
    with a4d.Detector(file, "cpu") as detector:
        assert compute_heat_map(detector, image).max() <= 0
        image[: height // 2, width // 2 :] = add_binary_noise(image[: height // 2, width // 2 :], 16)
        excess, overlay = compute_heat_map(detector, image), np.asarray(draw_ranked_heat_map(detector, image), int)
        assert explain(detector, image).mode == "RGB"
    for is_marked in (excess > 0, overlay[..., 0] > overlay[..., 1]):
        row, column = np.array(is_marked.shape) // 2
        assert is_marked[:row, column:].mean() > 0.7 and is_marked[row:, :column].mean() < 0.05
