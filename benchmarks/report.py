"""Turning a row's repeats into tables: medians with their range, and verdicts."""

import math
from statistics import median
from typing import Any

from benchmarks.rows.row import Row, Run, Target

Table = list[list[str]]


def number(value: float) -> str:
    if math.isnan(value):
        return "none"
    return f"{value:,.0f}" if abs(value) >= 100 else f"{round(value, 4):.3g}"


def _spread(values: list[float]) -> str:
    if any(map(math.isnan, values)):
        return " / ".join(map(number, values))
    low, high = number(min(values)), number(max(values))
    return number(median(values)) + (f" ({low} to {high})" if low != high else "")


def column(runs: list[Run], line: str, name: str) -> list[Any]:
    return [run[line][name] for run in runs if name in run.get(line, {})]


def figures(runs: list[Run]) -> Table:
    lines = dict.fromkeys(line for run in runs for line in run)
    widest_first = sorted((each for run in runs for each in run.values()), key=len, reverse=True)
    names = dict.fromkeys(
        name for each in widest_first for name in each if isinstance(each[name], int | float)
    )
    table = [["", *names]]
    for line in lines:
        cells = (column(runs, line, name) for name in names)
        table.append([line, *(_spread(values) if values else "" for values in cells)])
    return table


def notes(runs: list[Run]) -> list[str]:
    return [
        f"{line}: {each['note']}" for run in runs for line, each in run.items() if "note" in each
    ]


def _judge(target: Target, runs: list[Run]) -> tuple[str, str]:
    """Each ratio is taken within one repeat, never across two."""
    try:
        values = [target.value(run) for run in runs]
    except KeyError:
        return "", "not run"
    judged = values if target.always else [median(values)]
    met = all(v >= target.limit if target.at_least else v <= target.limit for v in judged)
    return _spread(values), "met" if met and not any(map(math.isnan, values)) else "MISSED"


def verdicts(row: Row, runs: list[Run]) -> Table:
    table = [["Target", "Limit", "Measured", "Verdict"]]
    for target in row.targets:
        limit = f"{'≥' if target.at_least else '≤'} {number(target.limit)}"
        table.append([target.text, limit, *_judge(target, runs)])
    return table


def heading(row: Row, result: dict[str, Any]) -> str:
    return f"{row.name}: {row.title}" + (" (quick, so smaller than this)" * result["quick"])


def markdown(row: Row, result: dict[str, Any]) -> str:
    runs = result["runs"]
    parts = [f"## {heading(row, result)}", f"Repeats: {len(runs)}. {result['setting']}."]
    for head, *body in (figures(runs), verdicts(row, runs)):
        lines = [head, ["---"] + ["--:"] * (len(head) - 1), *body]
        parts.append("\n".join(f"| {' | '.join(cells)} |" for cells in lines))
    if remarks := notes(runs):
        parts.append("\n".join(f"- {note}" for note in remarks))
    return "\n\n".join(parts) + "\n"
