"""The views of an image. A view is one input of the graph: a resized frame, with its crops below it."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass

import numpy as np
from PIL import Image

from a4d.image.arrays import Pixels, copy_pixels
from a4d.image.crops import Origin, compute_view_height, copy_crops, list_crop_origins, split_origins
from a4d.image.decode import Source, decode_frames
from a4d.image.limits import DEFAULT_ADMISSION, Admission
from a4d.image.resize import SIZE, MapStrips, Resizer, resize_frame

BACKGROUNDS = ("white", "black")
BAND_HEIGHT = 128


@dataclass(frozen=True)
class Preprocessing:
    """How a detector file's views are made."""

    resize: str
    crops: bool
    composites: bool  # whether a frame with transparency is also viewed over each of BACKGROUNDS
    resizer: Resizer = "box"


@dataclass(frozen=True)
class View:
    pixels: Pixels  # H×224×3
    frame_size: tuple[int, int]  # width, height
    crop_origins: Sequence[Origin] = ()

    @property
    def resized(self) -> Pixels:
        return self.pixels[:SIZE]


def read_views(
    source: Source, preprocessing: Preprocessing, admission: Admission = DEFAULT_ADMISSION, map_strips: MapStrips = map
) -> Generator[View, None, None]:
    """Yield every view of every frame of `source`. No view shares its memory. Any failure is an `ImageError`."""
    composites = preprocessing.composites
    with closing(decode_frames(source, composites, admission, composites, map_strips)) as frames:
        for frame in frames:
            height, width = frame.shape[:2]
            origins = list_crop_origins(width, height) if preprocessing.crops else []
            for opaque in remove_alpha(frame):
                resized = resize_frame(opaque, preprocessing.resize, preprocessing.resizer, map_strips)
                for group in split_origins(origins):
                    pixels = np.empty((compute_view_height(len(group)), SIZE, 3), np.uint8)
                    copy_pixels(resized, pixels[:SIZE])
                    copy_crops(opaque, group, pixels[SIZE:])
                    yield View(pixels, (width, height), group)


def read_first_view(source: Source, preprocessing: Preprocessing) -> View:
    with closing(read_views(source, preprocessing)) as views:
        return next(views)


def remove_alpha(frame: Pixels) -> Iterator[Pixels]:
    """Yield the colour channels and then, if any pixel is not opaque, each composite. They share one buffer."""
    if frame.shape[2] == 3:
        yield frame
        return
    opaque = np.empty((*frame.shape[:2], 3), np.uint8)
    copy_pixels(frame[..., :3], opaque)
    yield opaque
    for background in BACKGROUNDS if frame[..., 3].min() < 255 else ():
        for top in range(0, len(frame), BAND_HEIGHT):
            band = Image.fromarray(frame[top : top + BAND_HEIGHT])
            (composite := Image.new("RGB", band.size, background)).paste(band, mask=band)
            opaque[top : top + BAND_HEIGHT] = np.asarray(composite)
        yield opaque
