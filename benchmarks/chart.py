"""One picture of the results, with a panel for each row."""

from pathlib import Path
from statistics import median
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.report import column, number
from benchmarks.rows import ROWS
from benchmarks.rows.row import US, Row, Run


def _bars(axes: Axes, row: Row, runs: list[Run]) -> None:
    lines = [line for line, figures in runs[0].items() if row.chart[0] in figures]
    ends = [0.0] * len(lines)
    for name in row.chart:
        widths = [median(column(runs, line, name) or [0]) for line in lines]
        axes.barh(lines, widths, left=ends, label=name)
        ends = [end + width for end, width in zip(ends, widths, strict=True)]
    for line, end in zip(lines, ends, strict=True):
        totals = [sum(run[line].get(name, 0) for name in row.chart) for run in runs]
        axes.plot([min(totals), max(totals)], [line, line], color="black", linewidth=1)
        axes.text(max(end, *totals, 0), line, f" {number(end)}", va="center", fontsize=8)
    axes.invert_yaxis()
    axes.set_xlim(right=axes.get_xlim()[1] * 1.15)


def _series(axes: Axes, row: Row, runs: list[Run]) -> None:
    figures = runs[-1][US]
    for name in row.chart:
        step = figures["minutes"] / len(figures[name])
        axes.plot([step * n for n in range(len(figures[name]))], figures[name], label=name)
    axes.set(xlabel="minutes", ylim=(0, None))


def draw(results: dict[str, Any], path: Path) -> None:
    across = min(len(results), 3)
    down = -(-len(results) // across)
    figure = Figure(figsize=(6.5 * across, 3.4 * down), layout="constrained")
    for index, (name, result) in enumerate(results.items(), 1):
        row, runs, axes = ROWS[name], result["runs"], figure.add_subplot(down, across, index)
        over_time = isinstance(runs[0].get(US, {}).get(row.chart[0]), list)
        (_series if over_time else _bars)(axes, row, runs)
        axes.set_title(name + " (quick)" * result["quick"], loc="left")
        axes.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=2, frameon=False, fontsize=8)
        axes.tick_params(labelsize=8)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=100)
