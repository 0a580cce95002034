"""Every photograph that scikit-image and scikit-learn install with themselves."""

from importlib.resources import files
from pathlib import Path

# Their other images are scans, micrographs and drawings, or are downloaded on demand.
SKIMAGE_PHOTOS = (
    *(
        "astronaut.png",
        "brick.png",
        "camera.png",
        "chelsea.png",
        "clock_motion.png",
        "coffee.png",
        "coins.png",
    ),
    *("grass.png", "gravel.png", "hubble_deep_field.jpg", "moon.png", "motorcycle_left.png", "rocket.jpg"),
)
SKLEARN_PHOTOS = ("china.jpg", "flower.jpg")


def list_sample_photos() -> list[Path]:
    paths = [Path(str(files("skimage")), "data", name) for name in SKIMAGE_PHOTOS]
    paths += [Path(str(files("sklearn")), "datasets", "images", name) for name in SKLEARN_PHOTOS]
    return [path for path in paths if path.exists()]
