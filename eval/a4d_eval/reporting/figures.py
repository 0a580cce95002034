"""The report's figures: ROC curves, and the paper's five figures."""

import base64
import io
import math
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from sklearn.decomposition import PCA

from a4d_eval.detector_under_test import DetectorUnderTest
from a4d_eval.evaluation import Trial
from a4d_eval.reporting.metrics import compute_auroc, compute_roc
from a4d_export.clip import embed_prompts

COUNTEREXAMPLE = "A noisy image"
SWEPT_EPS = (0, 1, 2, 4, 8, 16, 32)
GALLERY_COLUMNS = 7
# Names and prompts come from users, and a dollar sign in one is not mathematics.
STYLE: Any = {"text.parse_math": False, "font.size": 9, "axes.spines.top": False, "axes.spines.right": False}


@dataclass(frozen=True)
class EncodedFigure:
    caption: str
    png_base64: str


@matplotlib.rc_context(STYLE)
def draw_figures(
    trials: Sequence[Trial], detectors: Sequence[DetectorUnderTest], clean: np.ndarray
) -> list[EncodedFigure]:
    first = list({trial.attack: trial for trial in reversed(trials)}.values())[::-1]
    fgsm = [trial for trial in trials if trial.attack == "FGSM"]
    figures = {
        "ROC curves, with all classifiers pooled and failed attacks included.": _draw_roc_curves(trials, detectors)
    }
    if shown := [trial for trial in first if trial.examples]:
        figures["Each attack: clean, attacked, and the difference amplified."] = _draw_gallery(shown, by_attack=True)
    if len(fgsm) > 1:
        figures["FGSM on each classifier."] = _draw_gallery(fgsm, by_attack=False)
    if clip := next((detector for detector in detectors if detector.metadata.has_clip), None):
        if fgsm and (pairs := fgsm[0].examples) and len(pairs[0]) > 1:
            figures["What FGSM does to CLIP's embeddings."] = _draw_embedding_geometry(clip, clean, *pairs)
            caption = (
                f"Similarity to each prompt, clean and under FGSM. “{COUNTEREXAMPLE}” is the paper's counterexample."
            )
            figures[caption] = _draw_prompt_histograms(clip, clean, pairs[1])
        figures["Correlation between the prompts on clean images."] = _draw_prompt_correlations(clip, clean)
    if any(trial.edge_correlations is not None for trial in trials):
        caption = f"AU-ROC of {detectors[0].name} against how closely each attack follows the image's Sobel edges."
        figures[caption] = _draw_edge_correlations(trials, detectors[0].name)
    return [EncodedFigure(caption, _encode_figure(figure)) for caption, figure in figures.items()]


def _create_grid(count: int, columns: int, width: float = 3.0, height: float = 2.6) -> tuple[Figure, list[Any]]:
    columns = min(columns, count)
    rows = math.ceil(count / columns)
    figure = Figure((columns * width, rows * height), layout="constrained")
    return figure, [figure.add_subplot(rows, columns, index + 1) for index in range(count)]


def _encode_figure(figure: Figure) -> str:
    figure.savefig(buffer := io.BytesIO(), format="png", dpi=100, bbox_inches="tight")
    return base64.b64encode(buffer.getvalue()).decode()


def _pool_scores(trials: Sequence[Trial], attack: str, method: str) -> tuple[np.ndarray, np.ndarray] | None:
    scores = [trial.scores[method] for trial in trials if trial.attack == attack and method in trial.scores]
    if not scores:
        return None
    return np.concatenate([s.clean for s in scores]), np.concatenate([s.attacked for s in scores])


def _draw_roc_curves(trials: Sequence[Trial], detectors: Sequence[DetectorUnderTest]) -> Figure:
    attacks = list(dict.fromkeys(trial.attack for trial in trials))
    methods = [detector.name for detector in detectors] + ["Wavelet", "Feature squeezing"]
    figure, panels = _create_grid(len(attacks), 4)
    lines = {}
    for axes, attack in zip(panels, attacks):
        for index, method in enumerate(methods):
            if pooled := _pool_scores(trials, attack, method):
                (lines[method],) = axes.plot(
                    *compute_roc(*pooled), "-" if index < len(detectors) else ":", color=f"C{index}"
                )
        axes.set(
            title=attack, xlabel="false alarms, %", ylabel="detected, %", xscale="log", xlim=(0.1, 100), ylim=(-3, 103)
        )
        axes.set_xticks([0.1, 1, 10, 100], ["0.1", "1", "10", "100"])
    figure.legend(list(lines.values()), list(lines), loc="outside upper center", ncols=min(len(lines), len(panels) * 2))
    return figure


def _draw_gallery(trials: Sequence[Trial], by_attack: bool) -> Figure:
    figure, panels = _create_grid(len(trials), GALLERY_COLUMNS, 1.75, 5.8)
    for axes, trial in zip(panels, trials):
        assert trial.examples is not None
        clean, attacked = (images[0] for images in trial.examples)
        difference = attacked.astype(np.float32) - clean
        gain = 127 / max(np.abs(difference).max(), 1)
        axes.imshow(np.concatenate([clean, attacked, (128 + gain * difference).astype(np.uint8)]))
        title = textwrap.fill(trial.attack if by_attack else trial.classifier, 22)
        axes.set(title=title, xlabel=f"difference ×{gain:.3g}", xticks=[], yticks=[])
    return figure


def _draw_embedding_geometry(
    clip: DetectorUnderTest, clean: np.ndarray, before: np.ndarray, after: np.ndarray
) -> Figure:
    def compute_embeddings(images: np.ndarray) -> np.ndarray:
        return clip.compute_outputs(images)["embedding"]

    figure, (cosines, shell, drift, cloud) = _create_grid(4, 4)
    cosines.hist((compute_embeddings(before) * compute_embeddings(after)).sum(1))
    cosines.set(xlabel="cosine of clean and attacked", ylabel="images")
    shell.hist(np.linalg.norm(compute_embeddings(clean) - compute_embeddings(clean).mean(0), axis=1), 30, range=(0, 1))
    shell.set(xlabel="distance from the mean embedding", ylabel="clean images")
    direction = np.sign(after.astype(np.int16) - before)  # FGSM's, at any ε
    swept = [compute_embeddings((before + eps * direction).clip(0, 255).astype(np.uint8)) for eps in SWEPT_EPS]
    drift.plot(SWEPT_EPS, [np.linalg.norm(points.mean(0) - swept[0].mean(0)) for points in swept], "o-")
    drift.set(xlabel="ε, 8-bit levels", ylabel="distance between the centres")
    plane = PCA(2).fit([points.mean(0) for points in swept])
    for eps in (0, 8, 32):
        cloud.scatter(*plane.transform(swept[SWEPT_EPS.index(eps)]).T, s=10, label=f"ε = {eps}")
    cloud.set(xlabel="the plane in which the centre moves")
    cloud.legend()
    return figure


def _draw_prompt_histograms(clip: DetectorUnderTest, clean: np.ndarray, attacked: np.ndarray) -> Figure:
    prompts = [*clip.metadata.prompts[:23], COUNTEREXAMPLE]
    matrix = embed_prompts(clip.metadata.clip, prompts)
    before, after = (clip.compute_outputs(images)["embedding"] @ matrix.T for images in (clean, attacked))
    figure, panels = _create_grid(len(prompts), 4, height=1.9)
    for axes, prompt, low, high in zip(panels, prompts, before.T, after.T):
        bins = np.histogram_bin_edges(np.r_[low, high], 24)
        for values, label in ((low, "clean"), (high, "FGSM")):
            axes.hist(values, bins, density=True, alpha=0.6, label=label)
        axes.set_title(f"{textwrap.shorten(prompt, 44)}\nAU-ROC {compute_auroc(low, high):.0f}", fontsize=9)
        axes.set_yticks([])
    panels[0].legend()
    return figure


def _draw_prompt_correlations(clip: DetectorUnderTest, clean: np.ndarray) -> Figure:
    figure, (axes,) = _create_grid(1, 1, 8, 4.5)
    correlations = np.atleast_2d(np.corrcoef(clip.compute_outputs(clean)["similarities"].T))
    figure.colorbar(axes.imshow(correlations, vmin=-1, vmax=1, cmap="RdBu_r"))
    numbers = range(len(correlations))
    axes.set_xticks(numbers, [str(number + 1) for number in numbers])
    axes.set_yticks(numbers, [f"{textwrap.shorten(p, 50)}  {n + 1}" for n, p in enumerate(clip.metadata.prompts)])
    return figure


def _draw_edge_correlations(trials: Sequence[Trial], method: str) -> Figure:
    figure, (axes,) = _create_grid(1, 1, 9, 4.5)
    for index, attack in enumerate(dict.fromkeys(trial.attack for trial in trials)):
        correlations = [
            c for t in trials if t.attack == attack and t.edge_correlations is not None for c in t.edge_correlations
        ]
        if correlations and (pooled := _pool_scores(trials, attack, method)):
            axes.errorbar(
                np.mean(correlations),
                compute_auroc(*pooled),
                xerr=np.std(correlations),
                fmt="os^"[index // 10 % 3],
                label=attack,
            )
    axes.set(xlabel="correlation of edges: mean and deviation", ylabel="AU-ROC")
    figure.legend(loc="outside right center")
    return figure
