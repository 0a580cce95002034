"""Evaluates a plan, and writes one self-contained HTML page with JSON beside it."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import jinja2
import numpy as np
from tabulate import tabulate

from a4d.escaping import escape_unprintable
from a4d.model.metadata import Metadata
from a4d.storage import write_atomically
from a4d_eval.attacks.registry import ATTACKS, PAPER_ATTACKS
from a4d_eval.budgets import Budget
from a4d_eval.evaluation import Plan, Scores, Trial, filter_usable_images, run_trials
from a4d_eval.reporting.false_alarms import FalseAlarms, count_false_alarms
from a4d_eval.reporting.figures import draw_figures
from a4d_eval.reporting.metrics import (
    DetectionMetrics,
    compute_detection_metrics,
    compute_flagged_percent,
    compute_strict_flagged_percent,
)
from a4d_eval.reporting.mistakes import Mistake
from a4d_eval.reporting.published import PUBLISHED
from a4d_eval.reporting.serialization import map_to_key, to_stored_form


@dataclass(frozen=True)
class Cell:
    """One method against one attack on one classifier."""

    classifier: str
    attack: str
    method: str
    ablation: bool
    clean_count: int
    success_rate: float | None
    all: DetectionMetrics | None
    successful: DetectionMetrics | None
    flagged: float | None  # percent of the successful attacks, at the file's own threshold
    strict_flagged: float | None = map_to_key("flagged_at_0.1")
    published: float | None = None
    missed: Sequence[Mistake] = ()  # the successful attacks that pass
    bypassed: float | None = None  # for an attacker who knows the detector, the percent of attacks that work and pass
    sanitized_bypassed: float | None = None  # the same if each image that passes is then sanitized

    @property
    def counted(self) -> DetectionMetrics | None:
        """The metrics of the successful attacks, or of all where success is unknown."""
        return self.all if self.success_rate is None else self.successful


@dataclass(frozen=True)
class Report:
    """The figures of an evaluation, as report.json stores them."""

    dataset: str
    eps: float
    budget: Budget
    detectors: dict[str, str]
    cells: list[Cell]
    false_alarms: list[FalseAlarms]
    warnings: list[str]

    def to_json(self) -> str:
        """Indented, but with each cell on one line, so that two runs can be compared by diff."""
        stored = to_stored_form(self)
        cells = ",\n".join(f"  {json.dumps(cell, default=to_stored_form)}" for cell in stored.pop("cells"))
        return f'{json.dumps(stored, indent=1, default=to_stored_form)[:-2]},\n "cells": [\n{cells}\n ]\n}}\n'


@dataclass(frozen=True)
class PooledRate:
    """The percent of `count` successful attacks that a detector flags, over all classifiers."""

    count: int
    flagged: float
    strict_flagged: float | None


def evaluate(plan: Plan, output_directory: Path) -> Report:
    """Run an evaluation, and write report.html and report.json.

    Args:
        plan: The detector files, dataset, classifiers, attacks and budget.
        output_directory: The directory for both files. It is created if necessary.

    Returns:
        The figures in report.json.

    Raises:
        A4dError: The dataset has too few usable images, or a classifier or detector file cannot be loaded.
    """
    output_directory.mkdir(parents=True, exist_ok=True)
    plan = filter_usable_images(plan)
    trials, detectors = run_trials(plan), plan.open_detectors()
    metadata = {detector.name: detector.metadata for detector in detectors}
    cells = [
        _build_cell(plan, trial, method, scores, metadata.get(method))
        for trial in trials
        for method, scores in (trial.scores | trial.ablations).items()
    ]
    descriptions = {
        d.name: f"{d.metadata.method}, run on {d.detector.backend} in {d.detector.arithmetic}, calibrated on "
        f"{d.metadata.calibration_count} {d.metadata.calibration_source} images "
        f"for {d.metadata.false_alarm:.2%} false alarms"
        for d in detectors
    }
    clean_paths, edited_count = [sample.path for sample in plan.dataset.test], plan.budget.edited * plan.edits
    false_alarms = count_false_alarms(detectors, clean_paths, edited_count, plan.clean_sources)
    report = Report(
        plan.dataset.name,
        plan.eps,
        plan.budget,
        descriptions,
        cells,
        false_alarms,
        _list_warnings(len(clean_paths), metadata),
    )
    write_atomically(output_directory / "report.json", report.to_json().encode())
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("a4d_eval", "reporting"), autoescape=True, undefined=jinja2.StrictUndefined
    )
    page = environment.get_template("report.html.jinja").render(
        report=report,
        budget=to_stored_form(report.budget),
        tables=_group_cells(cells),
        rates=pool_flagged_rates(report),
        summary=average_aurocs(report),
        figures=draw_figures(trials, detectors, plan.dataset.read_pixels(plan.dataset.test)),
    )
    write_atomically(output_directory / "report.html", page.encode(errors="backslashreplace"))
    return report


def average_aurocs(report: Report) -> dict[str, dict[str, float]]:
    """For each attack and method, return AU-ROC on the successful attacks, averaged over the classifiers."""
    return {
        attack: {method: float(np.mean([m.auroc for m, _ in rows])) for method, rows in methods.items() if rows}
        for attack, methods in _group_counted_cells(report.cells).items()
    }


def pool_flagged_rates(report: Report) -> dict[str, dict[str, PooledRate]]:
    """For each attack and detector file, return the share of the successful attacks flagged at its threshold."""

    def pool_cells(rows: list[tuple[DetectionMetrics, Cell]]) -> PooledRate:
        counts = [metrics.count for metrics, _ in rows]
        rates = np.array([(cell.flagged, cell.strict_flagged) for _, cell in rows], float)  # None becomes NaN
        flagged, strict_flagged = np.average(rates, axis=0, weights=counts).tolist()
        return PooledRate(sum(counts), flagged, None if np.isnan(strict_flagged) else strict_flagged)

    cells = [cell for cell in report.cells if cell.method in report.detectors]
    return {
        attack: {
            method: pool_cells(rows) for method, rows in methods.items() if rows and rows[0][1].flagged is not None
        }
        for attack, methods in _group_counted_cells(cells).items()
    }


def format_summary(report: Report) -> str:
    """Return the terminal's tables: detection and false alarms at each file's threshold."""
    aurocs, names = average_aurocs(report), [escape_unprintable(name) for name in report.detectors]
    attack_rows = []
    for attack, rates in pool_flagged_rates(report).items():
        row: list[object] = [escape_unprintable(attack), max((rate.count for rate in rates.values()), default=None)]
        for name in report.detectors:
            rate = rates.get(name)
            row += [rate and rate.flagged, rate and rate.strict_flagged, aurocs[attack].get(name)]
        attack_rows.append(row)
    clean_rows = [
        [
            row.images,
            row.count,
            *(rates[name] for name in report.detectors for rates in (row.percent, row.strict_percent)),
        ]
        for row in report.false_alarms
    ]
    attack_headers = [header for name in names for header in (f"{name}\nflagged %", "\nat 0.1%", "\nAU-ROC")]
    clean_headers = [header for name in names for header in (f"{name}\nflagged %", "\nat 0.1%")]
    bypass_rows = [
        [escape_unprintable(text) for text in (cell.attack, cell.classifier, cell.method)]
        + [cell.all.count, cell.bypassed, cell.sanitized_bypassed]
        for cell in report.cells
        if cell.all and cell.bypassed is not None
    ]
    tables = (
        (bypass_rows, ["Attacker", "classifier", "detector", "count", "works and passes %", "with sanitize %"]),
        (attack_rows, ["\nSuccessful attacks", "\ncount", *attack_headers]),
        (clean_rows, ["\nClean images", "\ncount", *clean_headers]),
    )
    sections = [tabulate(rows, headers, floatfmt=".1f", missingval="-") for rows, headers in tables if rows]
    return "\n\n".join([*sections, *(escape_unprintable(f"Warning: {warning}") for warning in report.warnings)])


def _list_warnings(clean_count: int, metadata: dict[str, Metadata]) -> list[str]:
    return [
        f"{clean_count} clean test images are too few to measure the false-alarm rate of {name}, "
        f"{file.false_alarm * 100:g}%; that needs at least {math.ceil(1 / file.false_alarm)}."
        for name, file in metadata.items()
        if clean_count * file.false_alarm < 1
    ]


def _group_counted_cells(cells: Sequence[Cell]) -> dict[str, dict[str, list[tuple[DetectionMetrics, Cell]]]]:
    groups: dict[str, dict[str, list[tuple[DetectionMetrics, Cell]]]] = {}
    for cell in cells:
        rows = groups.setdefault(cell.attack, {}).setdefault(cell.method, [])
        rows += [(cell.counted, cell)] if cell.counted else []
    return groups


def _build_cell(plan: Plan, trial: Trial, method: str, scores: Scores, metadata: Metadata | None) -> Cell:
    counted = slice(None) if trial.success is None else trial.success
    flagged = strict_flagged = bypassed = sanitized_bypassed = None
    if scores.verdicts and metadata:
        flagged = compute_flagged_percent(scores.verdicts["adversarial"][counted])
        strict_flagged = compute_strict_flagged_percent(scores.verdicts["p_value"][counted], metadata)
        if trial.sanitized_success is not None:
            passed = ~scores.verdicts["adversarial"]
            bypassed = compute_flagged_percent(trial.success & passed)
            sanitized_bypassed = compute_flagged_percent(trial.sanitized_success & passed)
    columns = [ATTACKS[name].title for name in PAPER_ATTACKS]
    published_name = "paper" if metadata and not metadata.has_residual else method
    row = PUBLISHED.get((trial.classifier, published_name)) if plan.dataset.name == "Tiny-ImageNet" else None
    return Cell(
        trial.classifier,
        trial.attack,
        method,
        method in trial.ablations,
        len(scores.clean),
        None if trial.success is None else compute_flagged_percent(trial.success),
        compute_detection_metrics(scores.clean, scores.attacked),
        None if trial.success is None else compute_detection_metrics(scores.clean, scores.attacked[counted]),
        flagged,
        strict_flagged,
        row[columns.index(trial.attack)] if row and trial.attack in columns and plan.eps == 8 else None,
        trial.missed.get(method, ()),
        bypassed,
        sanitized_bypassed,
    )


def _group_cells(cells: Sequence[Cell]) -> dict[str, dict[str, dict[str, Cell]]]:
    """Group by classifier, then attack, then method."""
    tables: dict[str, dict[str, dict[str, Cell]]] = {}
    for cell in cells:
        if not cell.ablation:
            tables.setdefault(cell.classifier, {}).setdefault(cell.attack, {})[cell.method] = cell
    return tables
