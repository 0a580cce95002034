"""The studies' scaling attacks. Each takes a few tens of milliseconds, so they are not stored."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from a4d.image.resize import read_first_frame
from a4d_eval.attacks.scaling import VULNERABLE_RESIZERS, ScalingAttack, draw_text_payload, run_scaling_attack
from a4d_eval.studies.attack_sets import list_test_photos, read_large_crop

FILTERS = {
    "nearest": ("Pillow nearest", "OpenCV nearest"),
    "bilinear": ("OpenCV bilinear",),
    "bicubic": ("OpenCV bicubic",),
}
# The sides of the cover and of the payload.
SIDES = ((448, 224), (672, 224), (896, 224), (1000, 180), (1024, 128), (1152, 96), (1280, 80))


def generate_scaling_attacks(data_directory: Path, filter_name: str, count: int) -> Iterator[ScalingAttack]:
    """The payloads alternate between hidden text and a hidden photo, and the factors cycle from 2 to 16."""
    photos, resizers = list_test_photos(data_directory), FILTERS[filter_name]
    for index in range(count):
        (side, payload_side), resizer = SIDES[index % len(SIDES)], resizers[index // 2 % len(resizers)]
        cover = read_large_crop(data_directory, index, (side, side))
        if index % 2:
            payload = read_first_frame(photos[index % len(photos)], "squash", payload_side)
        else:
            reduced_cover = VULNERABLE_RESIZERS[resizer](cover, (payload_side, payload_side))
            payload = draw_text_payload(reduced_cover, np.random.default_rng(index))
        yield run_scaling_attack(cover, payload, resizer)
