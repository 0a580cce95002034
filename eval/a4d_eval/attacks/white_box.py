"""A detector as its attacker sees it: differentiable, from an image of any size to each head's excess."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, interpolate, pad

from a4d.image.crops import CROP_SIZE, CROPS_PER_STRIP
from a4d.image.resize import SIZE, plan_boxes
from a4d.image.views import View, read_first_view
from a4d_eval.reference import Reference
from a4d_export.tensors import to_pixel_values, to_tensor
from a4d_export.training.edits import round_to_pixels


@dataclass(frozen=True)
class WhiteBoxDetector:
    fingerprint: str
    reference: Reference

    def compute_excess(self, images: Tensor) -> Tensor:
        """Map N×3×H×W images, in [0, 1] and rounded to 8 bits, to how far each head is above the threshold."""
        return self.reference.compute_heads(self._build_views(images)) - self.reference.metadata.threshold

    def _build_views(self, images: Tensor) -> Tensor:
        """The values are the runtime's own views, and the gradient is that of the same steps without rounding."""
        if images.shape[2:] == (SIZE, SIZE):
            return images
        preprocessing = self.reference.metadata.preprocessing
        views = [read_first_view(pixels, preprocessing) for pixels in round_to_pixels(to_pixel_values(images))]
        exact = torch.cat([to_tensor(view.pixels[None]) for view in views])
        if not images.requires_grad:
            return exact
        unrounded = build_unrounded_views(images, views[0], preprocessing.resize)
        return exact + (unrounded - unrounded.detach())


def build_unrounded_views(images: Tensor, view: View, resize_mode: str) -> Tensor:
    """Resize `images` and cut the crops of `view` from them, as `read_views` does."""
    shape = images.shape[2:]
    (top, box_height, row_count), (left, box_width, column_count) = plan_boxes(shape[1], shape[0], resize_mode)
    covered = images[..., top : top + box_height * row_count, left : left + box_width * column_count]
    resized = interpolate(avg_pool2d(covered, (box_height, box_width)), (SIZE, SIZE), mode="bicubic", antialias=True)
    if not view.crop_origins:
        return resized
    # A side that is shorter than a crop is mirrored. The indices count up, and then down.
    rows, columns = ((torch.arange(max(side, CROP_SIZE)) + side) % (2 * side) - side for side in shape)
    rows, columns = (torch.where(indices < 0, -1 - indices, indices) for indices in (rows, columns))
    lefts, tops = torch.tensor(view.crop_origins).T[..., None] + torch.arange(CROP_SIZE)
    indices = rows[tops][:, :, None] * shape[1] + columns[lefts][:, None]
    crops = images.flatten(2).index_select(2, indices.flatten().to(images.device)).unflatten(2, indices.shape)
    strips = pad(crops, (0, 0, 0, 0, 0, -len(indices) % CROPS_PER_STRIP)).unflatten(2, (-1, CROPS_PER_STRIP))
    return torch.cat([resized, strips.transpose(3, 4).reshape(len(images), 3, -1, SIZE)], 2)
