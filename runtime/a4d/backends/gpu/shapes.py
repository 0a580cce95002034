"""The fixed input shapes that the GPU backends run. A CUDA graph fixes its shapes, so inputs are padded to one."""

from collections.abc import Mapping
from typing import NamedTuple

from a4d.image.crops import CROP_SIZE, MAX_VIEW_HEIGHT
from a4d.image.resize import SIZE

# No crops; 16 crops (about 512×512 pixels); 96 crops (1080p); the largest view.
PADDED_HEIGHTS = (SIZE, SIZE + 4 * CROP_SIZE, SIZE + 24 * CROP_SIZE, MAX_VIEW_HEIGHT)


class InputShape(NamedTuple):
    batch_size: int
    height: int


def plan_batch_limits(max_batch: int, has_crops: bool) -> dict[int, int]:
    """Return the largest batch for each padded height. Taller views get smaller batches, for equal memory."""
    heights = PADDED_HEIGHTS if has_crops else PADDED_HEIGHTS[:1]
    return {height: max(max_batch * SIZE // height, 1) for height in heights}


def round_up_shape(batch_limits: Mapping[int, int], count: int, height: int) -> InputShape:
    """Return the smallest shape for `count` views of `height` rows. Its batch is below `count` at the limit."""
    padded_height = min(candidate for candidate in batch_limits if candidate >= height)
    return InputShape(min(1 << (count - 1).bit_length(), batch_limits[padded_height]), padded_height)


def list_shapes(batch_limits: Mapping[int, int]) -> list[InputShape]:
    """Return every shape that `round_up_shape` can return, the largest first."""
    shapes = {
        round_up_shape(batch_limits, count, height)
        for height, limit in batch_limits.items()
        for count in range(1, limit + 1)
    }
    return sorted(shapes, key=lambda shape: (shape.batch_size * shape.height, shape), reverse=True)
