"""The evaluations behind the figures in the docs. Each study prints its table, and writes it as NAME.json."""

import argparse
import json
import shutil
from collections.abc import Callable, Iterable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from tabulate import tabulate

from a4d.cli.options import parse_positive_int
from a4d.errors import A4dError
from a4d.model.bundled import BUNDLED_DETECTOR
from a4d.storage import write_atomically
from a4d_eval.attacks.classifiers import PAPER_CLASSIFIERS
from a4d_eval.budgets import BUDGETS
from a4d_eval.report import evaluate, format_summary
from a4d_eval.studies import attackers, reproduction, sanitizing, threats
from a4d_eval.studies.attack_sets import AttackSetStore
from a4d_eval.studies.config import StudyConfig
from a4d_export.tensors import retain_freed_memory

REPORT_STUDIES = {"tiny-imagenet": reproduction.plan_tiny_imagenet, "photos": reproduction.plan_photos}
TABLE_STUDIES: dict[str, Callable[[StudyConfig], Iterable[Any]]] = {
    "threats": threats.measure_attack_detection,
    "false-alarms": threats.measure_false_alarms,
    "evasion": attackers.measure_evasion,
    "bypass": attackers.measure_bypass,
    "fused": attackers.measure_fused,
    "sanitizer-accuracy": sanitizing.measure_accuracy,
    "sanitizer-attacks": sanitizing.measure_undone_attacks,
    "sanitizer-scaling": sanitizing.measure_scaling_defence,
}


def run_study(name: str, config: StudyConfig, result_path: Path) -> str:
    """Write the study's JSON to `result_path`, and return its table. A table's JSON is rewritten after each row."""
    if name in REPORT_STUDIES:
        directory = config.model_directory / "reports" / name
        summary = format_summary(evaluate(REPORT_STUDIES[name](config), directory))
        shutil.copyfile(directory / "report.json", result_path)
        return summary
    rows = []
    for row in TABLE_STUDIES[name](config):
        rows.append(asdict(row))
        lines = ",\n".join(f" {json.dumps(row, ensure_ascii=False)}" for row in rows)
        write_atomically(result_path, f"[\n{lines}\n]\n".encode())
    return tabulate(rows, "keys", "github", floatfmt=".1f", missingval="-")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m a4d_eval.studies", description=__doc__)
    parser.add_argument("studies", nargs="+", choices=[*REPORT_STUDIES, *TABLE_STUDIES])
    parser.add_argument("--data", type=Path, required=True, help="the directory with the sources of sources.toml")
    parser.add_argument("--build", type=Path, required=True, help="holds the detector files, and receives the reports")
    parser.add_argument("--results", type=Path, required=True, help="receives each study's JSON")
    parser.add_argument("--attack-sets", type=Path, default=Path("build/attack-sets"), help="stores the attack sets")
    parser.add_argument("--stored-only", action="store_true", help="use only the attacks that are already stored")
    parser.add_argument("--detector", type=Path, default=BUNDLED_DETECTOR, help="the file that the tables measure")
    parser.add_argument("--budget", choices=BUDGETS, default="default")
    parser.add_argument("--steps", type=parse_positive_int, help="against the detector (default: the budget's)")
    parser.add_argument("--classifiers", nargs="+", default=tuple(PAPER_CLASSIFIERS), help="for the paper's tables")
    options = parser.parse_args()
    retain_freed_memory()
    budget = BUDGETS[options.budget]
    budget = replace(budget, adaptive_steps=options.steps or budget.adaptive_steps)
    store = AttackSetStore(options.data, options.attack_sets, options.stored_only)
    config = StudyConfig(options.data, options.build, store, options.detector, budget, options.classifiers)
    for name in options.studies:
        try:
            print(f"\n{name}\n{run_study(name, config, options.results / f'{name}.json')}", flush=True)
        except A4dError as error:
            parser.exit(2, f"{parser.prog}: {error}\n")


if __name__ == "__main__":
    main()
