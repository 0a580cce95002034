"""How often a detector flags clean images at their own size: unedited, after harmless edits, and drawn."""

import io
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from a4d.image.decode import Source, read_native_frame
from a4d.image.resize import read_first_frame
from a4d.progress import track_progress
from a4d_eval.detector_under_test import DetectorUnderTest
from a4d_eval.reporting.metrics import compute_flagged_percent, compute_strict_flagged_percent
from a4d_eval.reporting.mistakes import Mistake, list_mistakes
from a4d_eval.reporting.serialization import map_to_key
from a4d_export.training.drawings import DRAWINGS
from a4d_export.training.edits import EDITS

PAGE_COUNT = 50
DRAWING_SEED = 2027  # not the seed that training uses


@dataclass(frozen=True)
class FalseAlarms:
    """For each detector, the percent flagged at the file's threshold, and at a rate of 0.1%."""

    images: str
    count: int
    percent: dict[str, float | None]
    strict_percent: dict[str, float | None] = map_to_key("percent_at_0.1")
    flagged_images: dict[str, list[Mistake]] = field(default_factory=dict)  # drawings and documents have no file


def draw_chart(rng: np.random.Generator) -> Image.Image:
    """A kind of drawing that the residual network never trained on."""
    figure = Figure(rng.uniform(3, 8, 2).tolist())
    axes, values = figure.subplots(), rng.normal(size=(rng.integers(5, 200), rng.integers(2, 6))).cumsum(0)
    [
        lambda: axes.plot(values),
        lambda: axes.hist(values),
        lambda: axes.scatter(values[:, 0], values[:, 1], c=range(len(values))),
        lambda: axes.stackplot(range(len(values)), np.abs(values.T)),
    ][rng.integers(4)]()
    axes.set(title=f"Series {rng.integers(1000)}", xlabel="time", ylabel="value")
    figure.savefig(buffer := io.BytesIO(), format="png", pil_kwargs={"compress_level": 0})
    return Image.open(buffer)


def list_synthetic_sets(originals: Sequence[Source], drawing_count: int) -> dict[str, Callable[[], Iterable[Source]]]:
    """Return a generator for each harmless edit of `originals`, for each kind of drawing, and for documents."""

    def generate_edited(edit: Callable[[np.ndarray], np.ndarray]) -> Iterator[np.ndarray]:
        return (edit(read_native_frame(original)) for original in originals)

    def generate_drawings(draw: Callable[[np.random.Generator], Image.Image]) -> Iterator[Image.Image]:
        rng = np.random.default_rng(DRAWING_SEED)
        return (draw(rng) for _ in range(drawing_count))

    def generate_documents() -> Iterator[bytes]:
        rng, pages = np.random.default_rng(DRAWING_SEED), [Image.fromarray(read_first_frame(p)) for p in originals]
        for _ in range(drawing_count):
            first, *rest = (pages[index] for index in rng.integers(len(pages), size=PAGE_COUNT))
            first.save(buffer := io.BytesIO(), "TIFF", save_all=True, append_images=rest)
            yield buffer.getvalue()

    return {
        **{name: partial(generate_edited, edit) for name, edit in EDITS.items()},
        **{name: partial(generate_drawings, draw) for name, draw in (DRAWINGS | {"Charts": draw_chart}).items()},
        f"{PAGE_COUNT}-page TIFFs": generate_documents,
    }


def count_false_alarms(
    detectors: Sequence[DetectorUnderTest],
    clean: Sequence[Path],
    edited_count: int,
    others: Mapping[str, Sequence[Path]],
) -> list[FalseAlarms]:
    """Each edit is applied to the first `edited_count` of `clean`. `others` are further sets, scored unedited."""
    files, originals = {"Unedited": clean, **others}, clean[:edited_count]
    sets: dict[str, Callable[[], Iterable[Source]]] = {name: partial(iter, paths) for name, paths in files.items()}
    if originals:
        sets |= list_synthetic_sets(originals, max(len(originals) // 3, 1))
    rows = []
    for name, generate_images in track_progress(sets.items(), len(sets), "false alarms"):
        percent, strict_percent, flagged = {}, {}, {}
        for detector in detectors:
            verdicts = detector.score_sources(generate_images())
            percent[detector.name] = compute_flagged_percent(verdicts["adversarial"])
            strict_percent[detector.name] = compute_strict_flagged_percent(verdicts["p_value"], detector.metadata)
            paths = files.get(name, originals if name in EDITS else ())
            is_flagged = verdicts["adversarial"][: len(paths)]
            flagged[detector.name] = list_mistakes(paths, paths, verdicts["score"], is_flagged)
        rows.append(FalseAlarms(name, len(verdicts["score"]), percent, strict_percent, flagged))
    return rows
