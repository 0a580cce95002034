"""The verdict on one image, or the error that prevented one."""

from dataclasses import dataclass

import numpy as np

from a4d.errors import ImageError


@dataclass(frozen=True, repr=False)
class Result:
    """The outcome for one image. If `error` is set, reading any other field raises `ImageError`.

    Attributes:
        error: Why the image could not be scored, or None.
    """

    _verdict: tuple[float, float, bool] | None = None
    error: str | None = None

    @property
    def score(self) -> float:
        """Higher is more suspicious."""
        return self._get_verdict()[0]

    @property
    def p_value(self) -> float:
        """The estimated probability that a clean image scores as high."""
        return self._get_verdict()[1]

    @property
    def adversarial(self) -> bool:
        """Whether `p_value` is at most the false-alarm rate."""
        return self._get_verdict()[2]

    def to_dict(self) -> dict[str, float | bool | str]:
        """Return `score`, `p_value` and `adversarial` by name, or only `error`."""
        if self._verdict is None:
            return {"error": str(self.error)}
        return dict(zip(("score", "p_value", "adversarial"), self._verdict))

    def raise_on_error(self) -> "Result":
        self._get_verdict()
        return self

    def _get_verdict(self) -> tuple[float, float, bool]:
        if self._verdict is None:
            raise ImageError(self.error)
        return self._verdict

    def __repr__(self) -> str:
        if self._verdict is None:
            return f"Result(error={self.error!r})"
        return f"Result(score={self.score}, p_value={self.p_value}, adversarial={self.adversarial})"


@dataclass(frozen=True)
class BatchResult:
    """The verdicts on a batch of N images.

    Attributes:
        score: A float array of length N.
        p_value: A float array of length N.
        adversarial: A bool array of length N.
    """

    score: np.ndarray
    p_value: np.ndarray
    adversarial: np.ndarray


@dataclass(frozen=True)
class FrameResult:
    """The outcome for one video frame.

    Attributes:
        index: The frame's position in the video, from 0.
        timestamp: Its presentation time in seconds, or None if the file has none.
        result: Its verdict.
    """

    index: int
    timestamp: float | None
    result: Result
