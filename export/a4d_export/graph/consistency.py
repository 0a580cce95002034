"""The second image of the `consistency` head, which measures how far a loss of detail moves CLIP's embedding."""

import numpy as np
from PIL import Image

from a4d.image.resize import SIZE, compute_resize_matrix
from a4d.model.graph import GraphBuilder

MAX_REDUCED_SIZE = 160


def count_reduced_patches(patch_size: int) -> int:
    """Return the number of patches along a side of the reduced image."""
    return MAX_REDUCED_SIZE // patch_size


def add_reduction(builder: GraphBuilder, pixels: str, patch_size: int) -> str:
    """Reduce float N×224×224×3 `pixels` with an antialiased bilinear filter.

    TensorRT has no antialiased Resize, so each pass is a 1×1 convolution over the resized axis.
    """
    weights = compute_resize_matrix(SIZE, count_reduced_patches(patch_size) * patch_size, Image.Resampling.BILINEAR)
    for _ in range(2):
        pixels = builder.add_node(
            "Transpose", builder.add_node("Conv", pixels, weights[..., None, None]), perm=[0, 2, 1, 3]
        )
    return pixels


def reduce_positions(positions: np.ndarray, patch_size: int) -> np.ndarray:
    """Interpolate the patches' positional embeddings, which have a row for each patch, to the reduced image's grid."""
    weights = compute_resize_matrix(SIZE // patch_size, count_reduced_patches(patch_size), Image.Resampling.BICUBIC)
    return np.kron(weights, weights) @ positions
