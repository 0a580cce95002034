"""A benchmark as a plot: latency on the left, and throughput on the right."""

import io
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter

from a4d.escaping import escape_unprintable
from a4d.storage import write_atomically
from a4d_eval.bench.output import group_rows
from a4d_eval.bench.run import Benchmark


@matplotlib.rc_context({"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False})
def draw_plot(benchmark: Benchmark) -> Figure:
    groups = group_rows(benchmark)
    figure = Figure((11, 0.28 * len(benchmark.rows) + 0.7 * len(groups) + 0.6), layout="constrained")
    heights = [len(rows) + 1 for rows in groups.values()]
    panels = figure.subplots(len(groups), 2, sharex="col", sharey="row", squeeze=False, height_ratios=heights)
    for pair, (title, rows) in zip(panels, groups.items()):
        names, colours = [escape_unprintable(row.name) for row in rows], ["C7" if row.peer else "C0" for row in rows]
        series = [row.latency.mean for row in rows], [row.latency.images_per_second for row in rows]
        for axes, values in zip(pair, series):
            axes.bar_label(axes.barh(names, values, color=colours, log=True), fmt=" %.1f")
            axes.margins(x=0.15)
        pair[0].set_title(title, loc="left")
        pair[0].invert_yaxis()
    for axes, label in zip(panels[-1], ("mean milliseconds for one call", "images per second")):
        axes.set_xlabel(label)
        axes.xaxis.set_major_formatter("{x:g}")  # the default labels are math text, which file names must not be
        axes.xaxis.set_minor_formatter(NullFormatter())
    figure.suptitle(f"{benchmark.machine}, {benchmark.threads} threads; peers in grey")
    return figure


def save_plot(benchmark: Benchmark, path: Path) -> None:
    draw_plot(benchmark).savefig(buffer := io.BytesIO(), format="png", dpi=100)
    write_atomically(path, buffer.getbuffer())
