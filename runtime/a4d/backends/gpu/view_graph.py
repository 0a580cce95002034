"""An ONNX graph that resizes, crops and channel-swaps frames of one shape into views, as `read_views` does."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from onnx import TensorProto, helper
from PIL import Image

from a4d.image.crops import compute_view_height, copy_crops, list_crop_origins
from a4d.image.resize import SIZE, compute_resize_matrix, plan_boxes, plan_resize
from a4d.image.views import Preprocessing
from a4d.model.graph import GraphBuilder, make_int64_array, make_model

FRAMES_NAME, VIEWS_NAME = "frames", "views"


class FrameLayout(NamedTuple):
    """Contiguous frames: N×3×H×W if `planar`, and otherwise N×H×W×3."""

    frame_count: int
    height: int
    width: int
    planar: bool
    bgr: bool

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.frame_count, *((3, self.height, self.width) if self.planar else (self.height, self.width, 3)))

    @property
    def view_height(self) -> int:
        return compute_view_height(len(list_crop_origins(self.width, self.height)))

    def to_rgb_frames(self, stored: np.ndarray) -> np.ndarray:
        """Return `stored`, which has this layout, as an N×H×W×3 RGB view."""
        return (np.moveaxis(stored, 1, 3) if self.planar else stored)[..., :: -1 if self.bgr else 1]


def infer_layout(shape: Sequence[int], strides: Sequence[int], bgr: bool) -> FrameLayout | None:
    """Return None unless exactly one axis can be the channels, and the frames are contiguous in either layout."""
    if len(shape) != 4 or (shape[1] == 3) == (shape[3] == 3):
        return None
    axes = (0, 2, 3, 1) if shape[1] == 3 else (0, 1, 2, 3)
    (count, height, width, _), (frame_stride, *inner_strides) = (
        [values[i] for i in axes] for values in (shape, strides)
    )
    planar = inner_strides == [width, 1, height * width]
    is_contiguous = (planar or inner_strides == [3 * width, 3, 1]) and (
        count == 1 or frame_stride == 3 * height * width
    )
    return FrameLayout(count, height, width, planar, bgr) if is_contiguous else None


def build_view_graph(layout: FrameLayout, preprocessing: Preprocessing, padded_height: int) -> bytes:
    """TensorRT has no antialiased Resize, so each pass is a product with the filter's weights.

    The products are 1×1 convolutions over the resized axis, since TensorRT-RTX has no FP32 MatMul for sm75.
    """
    builder = GraphBuilder("views")
    add_node = builder.add_node

    def add_reshape(values: str, *shape: int) -> str:
        return add_node("Reshape", values, make_int64_array(*shape))

    def add_resampling(values: str, length: int, scaled_length: int, start: int) -> str:
        """Resize axis 1, and round to 8 bits."""
        if length == scaled_length == SIZE:
            return values
        weights = compute_resize_matrix(length, scaled_length, Image.Resampling.BICUBIC)[start : start + SIZE]
        product = add_node("Conv", values, weights[..., None, None])
        return add_node("Clip", add_node("Floor", add_node("Add", product, 0.5)), 0.0, 255.0)

    count, height, width, planar, bgr = layout
    resized = levels = add_node("Cast", FRAMES_NAME, to=TensorProto.FLOAT)
    mode = preprocessing.resize
    if preprocessing.resizer == "box":
        resized, height, width = _add_box_reduction(builder, levels, layout, mode)
        mode = "squash"
    scaled_width, scaled_height, left, top = plan_resize(width, height, mode)
    # The order of the passes changes the rounding. Pillow filters the columns first only if they shrink far more.
    columns_first = preprocessing.resizer == "fixed_point" or height - scaled_height > max(
        2 * (width - scaled_width), 0
    )
    if columns_first:
        resized = add_reshape(resized, -1, height, width, 1) if planar else resized
        resized = add_resampling(resized, height, scaled_height, top)
        resized = add_reshape(resized, count, 3, SIZE, width) if planar else resized
    resized = add_node("Transpose", resized, perm=[0, 3, 2, 1] if planar else [0, 2, 1, 3])  # N×W×H×3
    resized = add_node("Transpose", add_resampling(resized, width, scaled_width, left), perm=[0, 2, 1, 3])
    if not columns_first:
        resized = add_resampling(resized, height, scaled_height, top)
    if bgr:
        resized = add_node("Gather", resized, np.array([2, 1, 0], np.int32), axis=3)
    views = add_reshape(resized, count, -1)
    if padded_height > SIZE:
        positions = _locate_crop_values(layout, padded_height).ravel()
        crops = add_node("Gather", add_reshape(levels, count, -1), np.maximum(positions - 1, 0), axis=1)
        views = add_node("Concat", views, add_node("Mul", crops, (positions > 0).astype(np.float32)), axis=1)
    views = add_reshape(views, count, padded_height, SIZE, 3)
    add_node("Cast", views, output=VIEWS_NAME, to=TensorProto.UINT8)

    shapes = {FRAMES_NAME: layout.shape, VIEWS_NAME: (count, padded_height, SIZE, 3)}
    source, target = (helper.make_tensor_value_info(name, TensorProto.UINT8, shape) for name, shape in shapes.items())
    return make_model([builder], [source], [target]).SerializeToString()


def _add_box_reduction(builder: GraphBuilder, levels: str, layout: FrameLayout, mode: str) -> tuple[str, int, int]:
    """Return the reduced frames in the same layout, and their height and width."""
    add_node, ints = builder.add_node, make_int64_array
    (top, box_height, height), (left, box_width, width) = plan_boxes(layout.width, layout.height, mode)
    ends, axes = ints(top + box_height * height, left + box_width * width), ints(1, 2) + layout.planar
    boxes = ints(-1, height, box_height, width, box_width, 1 if layout.planar else 3)
    covered = add_node("Reshape", add_node("Slice", levels, ints(top, left), ends, axes), boxes)
    sums, area = add_node("ReduceSum", covered, ints(2, 4)), box_width * box_height
    # The extra 0.5 keeps an exact quotient from falling just below its integer.
    means = add_node("Floor", add_node("Div", add_node("Add", sums, area // 2 + 0.5), float(area)))
    return add_node("Reshape", means, ints(*layout._replace(height=height, width=width).shape)), height, width


def _locate_crop_values(layout: FrameLayout, padded_height: int) -> np.ndarray:
    """Return one plus the offset in a frame of each value below the resized view, or 0 for padding."""
    offsets = np.arange(1, 3 * layout.height * layout.width + 1, dtype=np.int32).reshape(1, *layout.shape[1:])
    positions = np.zeros((padded_height - SIZE, SIZE, 3), np.int32)
    origins = list_crop_origins(layout.width, layout.height)
    copy_crops(layout.to_rgb_frames(offsets)[0], origins, positions[: layout.view_height - SIZE])
    return positions
