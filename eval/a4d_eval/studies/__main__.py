"""The evaluations behind the figures in the docs. `make reproduce` and `make threats` run this."""

import argparse
import shutil
from pathlib import Path

from a4d_eval.budgets import BUDGETS
from a4d_eval.report import evaluate, format_summary
from a4d_eval.studies.plans import CLASSIFIERS, STUDIES, StudyConfig
from a4d_export.tensors import retain_freed_memory


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m a4d_eval.studies", description=__doc__)
    parser.add_argument("studies", nargs="+", choices=STUDIES)
    parser.add_argument("--data", type=Path, required=True, help="the directory with the sources of sources.toml")
    parser.add_argument("--build", type=Path, required=True, help="holds the detector files, and receives the reports")
    parser.add_argument("--results", type=Path, required=True, help="receives each report's JSON")
    parser.add_argument("--budget", choices=BUDGETS, default="default")
    parser.add_argument("--classifiers", nargs="+", default=CLASSIFIERS)
    options = parser.parse_args()
    retain_freed_memory()
    config = StudyConfig(options.data, options.build, BUDGETS[options.budget], options.classifiers)
    for study in options.studies:
        for name, plan in STUDIES[study](config).items():
            directory = options.build / "reports" / name
            print(f"\n{name}\n{format_summary(evaluate(plan, directory))}", flush=True)
            shutil.copyfile(directory / "report.json", options.results / f"{name}.json")


if __name__ == "__main__":
    main()
