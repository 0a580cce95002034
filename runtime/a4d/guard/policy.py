"""What happens to an image after it is scored."""

from dataclasses import dataclass
from typing import Literal

from a4d.errors import A4dError
from a4d.model.metadata import Metadata
from a4d.result import Result
from a4d.server import DEFAULT_MAX_IMAGES

Action = Literal["pass", "sanitize", "block"]


@dataclass(frozen=True)
class Policy:
    """The default blocks every image that is flagged or was not scored, and changes no other.

    Attributes:
        block_rate: If set, a flagged image blocks only if its p-value is at most this, and is otherwise sanitized.
        sanitize_all: Whether images that were not flagged are sanitized too.
        allow_unscored: Whether remote URLs, file ids and unknown parts pass. An unreadable image still blocks.
        max_images: The largest number of images, documents and unknown parts in one request.
    """

    block_rate: float | None = None
    sanitize_all: bool = False
    allow_unscored: bool = False
    max_images: int = DEFAULT_MAX_IMAGES

    def check_block_rate(self, metadata: Metadata) -> None:
        """Below the calibration's smallest p-value, `block_rate` would never block."""
        min_rate = 1 / (metadata.calibration_count + 1)
        if self.block_rate is not None and not min_rate <= self.block_rate <= metadata.false_alarm:
            raise A4dError(
                f"block_rate={self.block_rate:g} must be between {min_rate:.3g}, the smallest rate that the "
                f"calibration supports, and the false-alarm rate of {metadata.false_alarm:g}"
            )

    def select_action(self, result: Result) -> Action:
        if result.error:
            return "block"
        if not result.adversarial:
            return "sanitize" if self.sanitize_all else "pass"
        # P-values are rounded to six digits.
        return "block" if self.block_rate is None or result.p_value <= self.block_rate * (1 + 1e-5) else "sanitize"
