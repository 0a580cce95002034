"""The limits on one image, and the bound on decoded pixels across threads."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import asdict, dataclass
from functools import partial

from a4d.errors import ImageError
from a4d.fork import ProcessLocal

Size = tuple[int, int]  # width, height
# An image within all three bounds is cheap: it takes tens of milliseconds, and never waits for an expensive one.
MAX_CHEAP_PIXELS, MAX_CHEAP_FRAMES, MAX_CHEAP_BYTES = 2_500_000, 4, 8_000_000


@dataclass(frozen=True)
class Limits:
    """The largest image that is scored. A larger one is refused from its header, with an `ImageError`.

    Attributes:
        max_bytes: The size of an encoded file.
        max_pixels: The pixels in one frame. It also bounds the pixels of large images that are decoded at once.
        max_frames: The frames or pages in one file.
        max_total_pixels: The pixels in all frames together.
        max_aspect_ratio: The longer side divided by the shorter.
        max_pdf_seconds: The time that PDFium may take to parse and render one PDF.

    Raises:
        ValueError: A limit is below 1.
    """

    max_bytes: int = 400_000_000
    max_pixels: int = 160_000_000
    max_frames: int = 1_000
    max_total_pixels: int = 1_000_000_000
    max_aspect_ratio: int = 200
    max_pdf_seconds: int = 60

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            if not value >= 1:
                raise ValueError(f"{name}={value} must be at least 1")


class PixelBudget:
    """A counting semaphore of pixels: a decode blocks until concurrent decodes have released enough of them."""

    def __init__(self, capacity: int) -> None:
        self._available = capacity
        self._queue_lock, self._released = threading.Lock(), threading.Condition()

    @contextmanager
    def reserve(self, pixels: int) -> Iterator[None]:
        # Holding the queue lock while waiting keeps smaller images from starving a larger one.
        with self._queue_lock, self._released:
            self._released.wait_for(lambda: self._available >= pixels)
            self._available -= pixels
        try:
            yield
        finally:
            with self._released:
                self._available += pixels
                self._released.notify()


class Admission:
    """Decides from an image's header whether it is decoded now, later or never."""

    def __init__(self, limits: Limits) -> None:
        self.limits, self._budget = limits, ProcessLocal(partial(PixelBudget, limits.max_pixels))

    def check_bytes(self, count: int) -> None:
        if count > self.limits.max_bytes:
            raise ImageError(f"file size {count} exceeds the limit max_bytes={self.limits.max_bytes}")

    def check_frames(self, sizes: Sequence[Size]) -> None:
        limits = self.limits
        if len(sizes) > limits.max_frames:
            raise ImageError(f"frame count exceeds the limit max_frames={limits.max_frames}")
        for width, height in sizes:
            if width * height == 0:
                raise ImageError("it has no pixels")
            if width * height > limits.max_pixels:
                raise ImageError(f"image size {width}x{height} exceeds the limit max_pixels={limits.max_pixels}")
            if max(width, height) > limits.max_aspect_ratio * min(width, height):
                raise ImageError(
                    f"image size {width}x{height} exceeds the limit max_aspect_ratio={limits.max_aspect_ratio}"
                )
        total = sum(width * height for width, height in sizes)
        if total > limits.max_total_pixels:
            raise ImageError(f"the frames together exceed the limit max_total_pixels={limits.max_total_pixels}")

    def reserve_frames(self, sizes: Sequence[Size]) -> AbstractContextManager[None]:
        """Check `sizes`, and return a context that holds the largest frame's share of the pixel budget."""
        self.check_frames(sizes)
        largest = max(width * height for width, height in sizes)
        return self._budget.get().reserve(largest) if largest > MAX_CHEAP_PIXELS else nullcontext()


DEFAULT_ADMISSION = Admission(Limits())
