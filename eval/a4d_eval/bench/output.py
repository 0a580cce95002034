"""A benchmark as a table and as JSON."""

import json
from dataclasses import asdict, astuple
from pathlib import Path

from a4d.escaping import escape_unprintable
from a4d.storage import write_atomically
from a4d_eval.bench.run import Benchmark, Row

EXTRA_COLUMNS = {"pixels": ("decode", "resize", "transfer", "infer"), "files": ("peak MB",)}


def format_table(benchmark: Benchmark) -> str:
    width = max(len(row.name) for row in benchmark.rows) + 2
    lines = [
        f"{benchmark.machine}; {benchmark.threads} threads.",
        ", ".join(f"{name} {version}" for name, version in benchmark.versions.items()),
        "Times are in milliseconds. A percentile is omitted where there were too few calls; --rounds adds more.",
    ]
    for title, rows in group_rows(benchmark).items():
        stock = max((row for row in rows if row.peer), key=lambda row: row.latency.images_per_second, default=None)
        columns = ("calls", "p50", "p95", "p99", "images/s", *["vs peer"] * bool(stock))
        columns += EXTRA_COLUMNS.get(rows[0].source, ())
        lines += ["", title, " " * width + "".join(f"{column:>9}" for column in columns)]
        for row in rows:
            rate = row.latency.images_per_second
            percentiles = ["-" if time is None else f"{time:.2f}" for time in astuple(row.latency)[:3]]
            cells = [str(row.latency.calls), *percentiles, f"{rate:.1f}"]
            cells += [f"{rate / stock.latency.images_per_second:.2f}x"] if stock else []
            cells += [f"{time:.2f}" for time in astuple(row.stages)] if row.stages else []
            cells += [str(row.peak_megabytes)] if row.peak_megabytes else []
            lines.append(f"{row.name:<{width}}" + "".join(f"{cell:>9}" for cell in cells))
    lines += ["", f"{'':<{width}}{'cold start':>12}{'score adds':>12}"]
    for name, seconds in benchmark.cold_start_seconds.items():
        lines.append(f"{name:<{width}}{1000 * seconds:>12.0f}{benchmark.score_overhead_milliseconds[name]:>12.3f}")
    return "\n".join(map(escape_unprintable, lines))


def save_json(benchmark: Benchmark, path: Path) -> None:
    write_atomically(path, (json.dumps(asdict(benchmark), indent=1) + "\n").encode())


def group_rows(benchmark: Benchmark) -> dict[str, list[Row]]:
    """Return the rows under each section's title."""
    groups: dict[str, list[Row]] = {}
    for row in benchmark.rows:
        titles = {
            "pixels": f"Inference alone, a batch of {row.batch}",
            "files": f"A scan of {benchmark.file_count} files, in batches of {row.batch}",
        }
        groups.setdefault(titles.get(row.source, f"From a {row.source} to its verdict"), []).append(row)
    return groups
