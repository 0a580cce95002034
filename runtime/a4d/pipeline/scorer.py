"""Turns views into results on one backend."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

import numpy as np

from a4d.backends import CPU_BATCH_SIZE, GPU_BACKENDS
from a4d.backends.handle import BackendHandle
from a4d.errors import ImageError
from a4d.image.arrays import Pixels, is_array
from a4d.image.box import MapStrips
from a4d.image.crops import CROP_SIZE, MAX_VIEW_HEIGHT
from a4d.image.limits import Admission
from a4d.image.resize import SIZE
from a4d.image.views import View
from a4d.model.false_alarm import compute_alarm_rank
from a4d.model.metadata import Metadata
from a4d.pipeline.distinct_views import DistinctViewCounter
from a4d.result import Result

VERDICT_OUTPUTS = ("score", "p_value", "adversarial")


@dataclass(frozen=True)
class LoadedImage:
    """An image's most suspicious view. Choosing among several views scores them, which sets `result`."""

    view: View
    view_index: int = 0
    result: Result | None = None


class Scorer:
    """With `overrides_rate`, the verdict follows `metadata.false_alarm` instead of the rate in the graph."""

    def __init__(self, handle: BackendHandle, metadata: Metadata, overrides_rate: bool) -> None:
        self.handle, self._metadata, self.overrides_rate = handle, metadata, overrides_rate
        self.map_strips: MapStrips = map  # runs the parts of one frame's decoding and resize
        self._heights = range(SIZE, (MAX_VIEW_HEIGHT if metadata.has_crops else SIZE) + 1, CROP_SIZE)

    def infer(self, pixels: Pixels, outputs: Sequence[str]) -> list[np.ndarray]:
        if pixels.dtype != np.uint8 or pixels.shape[2:] != (SIZE, 3) or pixels.shape[1] not in self._heights:
            raise ImageError(f"the array is {pixels.dtype} {pixels.shape}; expected uint8 Nx{SIZE}x{SIZE}x3")
        names = [*outputs, "p_value"] if "adversarial" in outputs and "p_value" not in outputs else outputs
        return self._apply_rate(names, self.handle.run(lambda backend: backend.infer(pixels, names)))[: len(outputs)]

    def infer_views(self, views: Sequence[View], outputs: Sequence[str]) -> list[np.ndarray]:
        if len(views) == 1:
            return self.infer(views[0].pixels[None], outputs)
        indices_by_height = defaultdict(list)
        for index, view in enumerate(views):
            indices_by_height[len(view.pixels)].append(index)
        groups = list(indices_by_height.values())
        parts = [self.infer(np.stack([views[index].pixels for index in group]), outputs) for group in groups]
        order = np.argsort(np.concatenate(groups))
        return [np.concatenate(values)[order] for values in zip(*parts)]

    def score_views(self, views: Sequence[View]) -> list[Result]:
        return self._build_results(self.infer_views(views, VERDICT_OUTPUTS)) if views else []

    def score_frame_on_gpu(self, image: Any, channel_order: str, admission: Admission) -> Result | None:
        """Do for one uint8 array what `score_frames_on_gpu` does for a batch."""
        if self.handle.name in GPU_BACKENDS and is_array(image) and str(getattr(image, "dtype", "")).endswith("uint8"):
            results = self.score_frames_on_gpu(image[None], channel_order, admission)
            return results[0] if results else None
        return None

    def score_frames_on_gpu(self, frames: Any, channel_order: str, admission: Admission) -> list[Result] | None:
        """Resize, crop and score a batch of frames on the GPU, or return None if the host must prepare them."""
        if self.handle.name not in GPU_BACKENDS or not is_array(frames):
            return None

        def infer_frames(backend: Any) -> list[np.ndarray] | None:
            return backend.infer_frames(frames, channel_order.lower() == "bgr", admission, VERDICT_OUTPUTS)

        verdicts = self.handle.run(infer_frames)
        return None if verdicts is None else self._build_results(self._apply_rate(VERDICT_OUTPUTS, verdicts))

    def select_view(self, views: Iterator[View]) -> LoadedImage:
        """If there are several views, score them one batch at a time and keep the highest."""
        first = next(views)
        if (second := next(views, None)) is None:
            return LoadedImage(first)
        views, metadata = chain([first, second], views), self._metadata
        outputs = [*VERDICT_OUTPUTS, *["tail_p_value"] * metadata.has_per_file_rate]
        view_index, highest_score, distinct_views = 0, -math.inf, DistinctViewCounter()
        while batch := list(islice(views, CPU_BATCH_SIZE if metadata.has_clip else 1)):
            for view, *values in zip(batch, *(values.tolist() for values in self.infer_views(batch, outputs))):
                if not math.isfinite(values[0]):
                    return LoadedImage(view, view_index, self._build_result(*values[:3]))
                if values[0] > highest_score:
                    highest_view, highest_index, highest_score, highest_values = view, view_index, values[0], values
                distinct_views.add_view(view.pixels)
                view_index += 1
        _, p_value, adversarial, *tail = highest_values
        # The Šidák correction: the probability that any of this many clean views scores as high.
        if metadata.has_per_file_rate and distinct_views.count > 1:
            p_value = max(1 - (1 - tail[0]) ** distinct_views.count, 1 / (metadata.calibration_count + 1))
            adversarial = p_value <= metadata.false_alarm
        return LoadedImage(highest_view, highest_index, self._build_result(highest_score, p_value, adversarial))

    def _apply_rate(self, names: Sequence[str], values: list[np.ndarray]) -> list[np.ndarray]:
        if self.overrides_rate and "adversarial" in names:
            count = self._metadata.calibration_count
            ranks = np.rint(values[names.index("p_value")] * (count + 1))
            values[names.index("adversarial")] = ranks <= compute_alarm_rank(self._metadata.false_alarm, count)
        return values

    def _build_results(self, verdicts: Sequence[np.ndarray]) -> list[Result]:
        return list(map(self._build_result, *(values.tolist() for values in verdicts)))

    def _build_result(self, score: float, p_value: float, adversarial: bool) -> Result:
        if not math.isfinite(score):
            return Result(error=f"its score on backend {self.handle.name!r} is not finite")
        # Rounding removes float32's representation error, so that a p-value of 0.05 compares equal to 0.05.
        return Result((float(f"{score:.7g}"), float(f"{p_value:.6g}"), adversarial))
