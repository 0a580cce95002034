"""Writes sanitized copies of image files into a directory."""

import io
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from PIL import Image

from a4d.cores import count_available_cores
from a4d.errors import A4dError, ImageError
from a4d.image.sanitize import DEFAULT_STRENGTH, check_strength, sanitize_frames
from a4d.storage import StrPath, derive_file_name, write_atomically


@dataclass(frozen=True)
class SanitizedFile:
    """The PNG files written for one input, one for each frame, or the reason why there are none."""

    source: Path
    outputs: Sequence[Path] = ()
    error: str | None = None


def sanitize_files(
    paths: Sequence[StrPath], output_directory: StrPath, strength: float = DEFAULT_STRENGTH, *, seed: int | None = None
) -> Iterator[SanitizedFile]:
    """Sanitize each file on a thread pool, and yield the outcomes in order.

    Args:
        paths: Image files. Their directory layout below their common parent is kept.
        output_directory: Receives `NAME.png` for each file, and `NAME.frame-N.png` for frames after the first.
        strength: As for `sanitize`.
        seed: As for `sanitize`.

    Raises:
        A4dError: An input is inside `output_directory`, where it could be overwritten, or a write fails.
    """
    check_strength(strength)
    sources, output_directory = list(dict.fromkeys(map(Path, paths))), Path(output_directory)
    resolved_directory = output_directory.resolve()
    for source in sources:
        if any(Path(os.path.realpath(path)).is_relative_to(resolved_directory) for path in (source, source.parent)):
            raise A4dError(f"{source} is inside the output directory {output_directory}; choose another directory")
    targets = [output_directory / name for name in _derive_output_names(sources)]
    with ThreadPoolExecutor(count_available_cores()) as pool:
        try:
            yield from pool.map(partial(_sanitize_file, strength=strength, seed=seed), sources, targets)
        finally:
            pool.shutdown(cancel_futures=True)


def _derive_output_names(sources: Sequence[Path]) -> list[Path]:
    """Names that could collide, also on a case-insensitive file system or with a frame's name, get a path hash."""
    absolute = [Path(os.path.abspath(source)) for source in sources]  # noqa: PTH100 - also removes ".."
    root = os.path.commonpath([path.parent for path in absolute]) if absolute else ""
    names = [path.parent.relative_to(root) / f"{path.stem}.png" for path in absolute]
    counts = Counter(str(name).casefold() for name in names)
    return [
        name.with_name(derive_file_name(str(source), ".png"))
        if counts[str(name).casefold()] > 1 or ".frame-" in name.name.casefold()
        else name
        for source, name in zip(sources, names)
    ]


def _sanitize_file(source: Path, target: Path, strength: float, seed: int | None) -> SanitizedFile:
    outputs: list[Path] = []
    try:
        for index, pixels in enumerate(sanitize_frames(source, strength, seed=seed)):
            Image.fromarray(pixels).save(buffer := io.BytesIO(), "PNG", compress_level=1)
            outputs.append(target.with_suffix(f".frame-{index}.png") if index else target)
            write_atomically(outputs[-1], buffer.getbuffer())
    except ImageError as error:
        for output in outputs:
            output.unlink()
        return SanitizedFile(source, error=str(error))
    return SanitizedFile(source, outputs)
