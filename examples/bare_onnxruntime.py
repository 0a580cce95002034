"""A verdict without a4d: `python examples/bare_onnxruntime.py detector.onnx IMAGE...`

docs/file-format.md specifies the input that this builds.
"""

import math
import sys

import numpy as np
import onnxruntime
from PIL import Image, ImageOps


def list_origins(side: int, is_long: bool) -> list[int]:
    last = max(side - 56, 0) // 8
    count = min(max(math.ceil((side - 217) / 168), min(4 if is_long else 2, math.ceil(side / 56))), last + 1)
    extent = min(last, 21 * (count - 1))
    return [8 * (math.ceil((last - extent) / 2) + index * extent // max(count - 1, 1)) for index in range(count)]


def cut_crop_strips(image: Image.Image) -> np.ndarray:
    pixels = np.asarray(image)
    pixels = np.pad(pixels, [(0, max(56 - side, 0)) for side in pixels.shape[:2]] + [(0, 0)], "symmetric")
    is_wide = image.width >= image.height
    lefts, tops = list_origins(image.width, is_wide), list_origins(image.height, not is_wide)
    crops = [pixels[y : y + 56, x : x + 56] for y in tops for x in lefts]
    crops += [np.zeros_like(crops[0])] * (-len(crops) % 4)
    return np.vstack([np.hstack(crops[index : index + 4]) for index in range(0, len(crops), 4)])


def reduce_by_boxes(image: Image.Image) -> Image.Image:
    sums, area = np.asarray(image), 1
    for _ in range(2):  # each pass sums along the first axis, and then exchanges the first two
        factor = max(len(sums) // 224, 1)
        start, count = len(sums) % factor // 2, len(sums) // factor
        sums = sums[start : start + count * factor].reshape(count, factor, -1, 3).sum(1).swapaxes(0, 1)
        area *= factor
    return Image.fromarray(((sums + area // 2) // area).astype(np.uint8))


session = onnxruntime.InferenceSession(sys.argv[1])
metadata = session.get_modelmeta().custom_metadata_map
if metadata["a4d.resize"] != "squash":
    sys.exit("this example knows only the default resize mode, squash")
for path in sys.argv[2:]:
    source = Image.open(path)
    is_animated = source.format != "MPO" and getattr(source, "is_animated", False)
    if source.mode[0] in "IF" or is_animated or source.convert("RGBA").getchannel("A").getextrema() != (255, 255):
        sys.exit(f"{path}: this example reads only still, opaque 8-bit images; use `a4d score`")
    image = ImageOps.exif_transpose(source).convert("RGB")
    uses_boxes = metadata["a4d.method"] == "fast" and int(metadata["a4d.format_version"]) >= 3
    reduced = reduce_by_boxes(image) if uses_boxes else image
    view = np.asarray(reduced.resize((224, 224), Image.Resampling.BICUBIC))  # any other filter would change the score
    if session.get_inputs()[0].shape[1] != 224 and image.size != (224, 224):  # the file takes crops
        view = np.vstack([view, cut_crop_strips(image)])
    score, adversarial = session.run(["score", "adversarial"], {"image": view[None]})
    print(f"{score[0]:.4f} {'adversarial' if adversarial[0] else 'clean'} {path}")
