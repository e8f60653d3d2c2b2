"""Turns raw results into ratios, verdicts, the table and the plot."""

import math
import operator
import statistics
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.peers.rows import BEST_PEER, CAPACITY, LABELS, PEER_NAMES, Row, Target
from inferlane_cli.output.plotting import latency_plot

# By side: its `values`, its `settings`, and the `run` in which they were taken.
Figures = Mapping[str, Mapping[str, Any]]
# By the row's name.
Results = Mapping[str, Figures]

BEGIN, END = "<!-- peers -->", "<!-- /peers -->"
_RELATIONS = {"at least": operator.ge, "over": operator.gt, "at most": operator.le, "under": operator.lt}


@dataclass(frozen=True)
class Ratio:
    against: str
    median: float
    # The lowest and highest turn. None for figures from different runs, which have no turns in common.
    spread: tuple[float, float] | None


def _median(figures: Figures, side: str) -> float:
    return statistics.median(figures[side]["values"])


def _divide(ours: float, theirs: float) -> float:
    return ours / theirs if theirs else math.inf if ours else 1.0


def ratio(row: Row, figures: Figures, against: str) -> Ratio | None:
    if against == BEST_PEER:
        peers = [name for name in PEER_NAMES if name in figures]
        best = min if row.less_is_better else max
        against = best(peers, key=lambda name: _median(figures, name), default=against)
    if not {"inferlane", against} <= figures.keys():
        return None
    ours, theirs = figures["inferlane"], figures[against]
    if ours["run"] != theirs["run"]:
        return Ratio(against, _divide(_median(figures, "inferlane"), _median(figures, against)), None)
    turns = [_divide(*pair) for pair in zip(ours["values"], theirs["values"], strict=True)]
    return Ratio(against, statistics.median(turns), (min(turns), max(turns)))


def verdict(row: Row, figures: Figures, target: Target) -> str:
    if not target.relation:
        return ""
    if not (found := ratio(row, figures, target.against)):
        return "not measured"
    word = "yes" if _RELATIONS[target.relation](found.median, target.bound) else "**no**"
    if target.against == BEST_PEER and not set(PEER_NAMES) <= figures.keys():
        return f"{word}, of the peers measured"
    return word


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 or not value else f"{value:#.3g}"


def _ratio_text(figures: Figures, found: Ratio | None) -> str:
    if not found:
        return ""
    spread = "{:.2f} to {:.2f}".format(*found.spread) if found.spread else "separate runs"
    names = {**LABELS, "bare": "bare"}
    name = (
        f"capacity, {_number(_median(figures, CAPACITY))}"
        if found.against == CAPACITY
        else names[found.against]
    )
    return f"{found.median:.2f} ({spread}) of {name}"


def _markdown(head: list[str], lines: Iterable[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (head, ["---"] * len(head), *lines))


def table(rows: Iterable[Row], results: Results, *, with_targets: bool) -> str:
    """One line for each ratio. The terminal shows targets and verdicts; the manual shows only the figures."""
    lines = []
    for row in (row for row in rows if row.targets):
        figures = results.get(row.name, {})
        cells = [row.title, *(_number(_median(figures, side)) if side in figures else "" for side in LABELS)]
        for target in row.targets:
            found = _ratio_text(figures, ratio(row, figures, target.against))
            wanted = f"{target.relation} {target.bound:g}" if target.relation else ""
            judged = [wanted, verdict(row, figures, target)] if with_targets else []
            lines.append([*cells, found, *judged])
            cells = [""] * len(cells)
    head = ["Measure", *LABELS.values(), "Inferlane's ratio"]
    return _markdown([*head, "Target", "Met"] if with_targets else head, lines)


def settings_table(rows: Iterable[Row], results: Results) -> str:
    sides = [*PEER_NAMES, "bare"]
    lines = [
        [
            row.title.rpartition(", ")[0],
            *(results[row.name].get(side, {}).get("settings", "") for side in sides),
        ]
        for row in rows
        if row.targets and row.name in results
    ]
    return _markdown(["Measure", *(LABELS[side] for side in sides)], lines)


def replace_section(page: str, text: str) -> str:
    before, begin, rest = page.partition(BEGIN)
    _, end, after = rest.partition(END)
    if not end:
        raise ValueError(f"the page needs {BEGIN} and then {END}")
    return f"{before}{begin}\n{text}\n{end}{after}"


def write(rows: list[Row], results: Results, page: Path, plot: Path) -> None:
    parts = [table(rows, results, with_targets=False)]
    panels = {
        f"{row.title}: {what}": {
            label: [(point[0], point[column]) for point in series["values"]]
            for label, series in results[row.name].items()
        }
        for row in rows
        if row.method == "curve" and row.name in results
        for column, what in ((1, "median"), (2, "95th percentile"))
    }
    if panels:
        latency_plot(plot, panels)
        parts.append(f"![Latency against throughput, under open-loop load]({plot.name})")
    summary = '<details markdown="1"><summary>The settings that each side ran with</summary>'
    parts += [summary, settings_table(rows, results), "</details>"]
    page.write_text(replace_section(page.read_text(), "\n" + "\n\n".join(parts) + "\n"))
