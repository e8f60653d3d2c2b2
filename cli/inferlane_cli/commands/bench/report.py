"""Runs the sweep, and shows it as a table, as JSON and as a plot."""

import gc
import json
import sys
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path

from inferlane_cli.commands.bench import load
from inferlane_cli.commands.bench.feeds import feeds_for
from inferlane_cli.commands.bench.sweep import ON_TIME, Step, highest_rate, summarize, sweep
from inferlane_cli.commands.bench.target import Target
from inferlane_cli.output.plotting import latency_plot
from inferlane_cli.output.printing import print_line
from inferlane_schemas.errors import DEADLINE_EXCEEDED

_HEADINGS = ("offered/s", "answered/s", "p50 ms", "p90 ms", "p99 ms", "on time", "batch", "sent late ms")


def run_bench(
    target: Target,
    samples: Sequence[str],
    deadline_ms: float | None,
    seconds: float,
    plot: Path | None,
    as_json: bool,
) -> bool:
    """False if there is a deadline and no rate met it."""
    say = partial(print_line, silent=as_json)

    def measure(rate: float) -> Step:
        before = target.status()
        measurement = load.offer(target, feeds, load.schedule(rate, seconds), deadline_ms)
        after = target.status()
        rows, batches = (after[key] - before[key] for key in ("batch_rows", "batches"))
        return summarize(rate, measurement, deadline_ms, rows / batches if batches > 0 else None)

    feeds, description = feeds_for(target, samples)
    # The generator's own pauses would count as latency, so shorten garbage collections and GIL waits.
    gc.freeze()
    sys.setswitchinterval(0.001)
    workers = target.workers()
    say(f"{target.model}, {workers} worker{'s' * (workers != 1)}, {description}")
    capacity = load.capacity(target, feeds, seconds)
    say(f"capacity: {_figure(capacity)} requests a second")
    say()
    say(_row(_HEADINGS, deadline_ms))
    steps = []
    for step in sweep(measure, capacity):
        steps.append(step)
        failures = (f"  {n:,} {code}" for code, n in step.failures.items() if code != DEADLINE_EXCEEDED)
        say(_row(_cells(step), deadline_ms) + "".join(failures))
    steps.sort(key=lambda step: step.rate)
    highest = highest_rate(steps, capacity)
    if deadline_ms is not None:
        goal = f"{ON_TIME:.0%} answered within {deadline_ms:g} ms"
        say()
        if highest is None:
            say(f"no rate had {goal}, down to {_figure(steps[0].rate)} requests a second")
            say("allow more time, use a faster --device, or try `inferlane optimize`")
        else:
            say(f"highest rate with {goal}: {_figure(highest)} requests a second")
    if as_json:
        report = {
            "model": target.model,
            "workers": workers,
            "capacity": capacity,
            "deadline_ms": deadline_ms,
            "highest_rate": highest,
            "steps": [asdict(step) for step in steps],
        }
        print(json.dumps(report), flush=True)
    if plot:
        lines = {
            "median": [(step.rate, step.p50_ms) for step in steps if step.p50_ms],
            "99th percentile": [(step.rate, step.p99_ms) for step in steps if step.p99_ms],
        }
        if deadline_ms is not None:
            lines["deadline"] = [(step.rate, deadline_ms) for step in (steps[0], steps[-1])]
        latency_plot(plot, {target.model: lines})
        say(f"drew {plot}")
    return deadline_ms is None or highest is not None


def _figure(value: float | None) -> str:
    return "-" if value is None else f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f}"


def _cells(step: Step) -> list[str]:
    figures = map(_figure, (step.rate, step.answered_rate, step.p50_ms, step.p90_ms, step.p99_ms))
    # Rounded down, so that a near miss does not read as 99.0%.
    on_time = f"{int((step.on_time or 0) * 1000 + 1e-9) / 1000:.1%}"
    batch = f"{step.mean_batch_rows:.1f}" if step.mean_batch_rows else "-"
    return [*figures, on_time, batch, _figure(step.send_lag_p99_ms)]


def _row(cells: Sequence[str], deadline_ms: float | None) -> str:
    pairs = zip(_HEADINGS, cells, strict=True)
    return "  ".join(
        cell.rjust(max(7, len(heading))) for heading, cell in pairs if deadline_ms or heading != "on time"
    )
