"""Measures Inferlane beside mosec, Triton, LitServe and bare onnxruntime. See docs/benchmark.md."""

import argparse
import gc
import json
import sys
import time
from contextlib import closing

import numpy as np
import psutil

from benchmarks.peers import install, report
from benchmarks.peers.measures import Measurement
from benchmarks.peers.processes import prepare_for_load
from benchmarks.peers.rows import LABELS, PEER_NAMES, ROWS
from benchmarks.peers.stage import Stage
from benchmarks.peers.workloads import BenchmarkError
from inferlane_cli.output.plotting import check_plot
from inferlane_schemas.errors import SetupError

MOST_STOLEN = 0.05
RESULTS = install.CACHE / "results.json"
PAGE, PLOT = install.ROOT / "docs" / "performance.md", install.ROOT / "docs" / "peers.png"


def parse() -> argparse.Namespace:
    names = [row.name for row in ROWS]
    parser = argparse.ArgumentParser(prog="python -m benchmarks.peers", description=__doc__)
    add, switch = parser.add_argument, argparse.BooleanOptionalAction
    add("--only", nargs="*", choices=names, metavar="MEASURE", help=f"some of: {' '.join(names)}")
    add("--sides", nargs="+", choices=list(LABELS), help="leave the other sides' figures as they are")
    add("--turns", type=int, default=5, help="for each side (default: 5)")
    add(
        "--seconds",
        type=float,
        default=1.5,
        help="of a turn; half as long again on large models (default: 1.5)",
    )
    add("--search", action=switch, help="seek the best settings anew (default: on a full run)")
    add("--write", action=switch, help="write the table and the plot into docs/ (default: on a full run)")
    options = parser.parse_args()
    if options.turns < 1 or not 0 < options.seconds <= 600:
        parser.error("--turns must be 1 or more, and --seconds above 0 and at most 600")
    full = options.only is None and options.sides is None
    options.search = full if options.search is None else options.search
    options.write = full if options.write is None else options.write
    return options


def main() -> None:
    options, started = parse(), time.time()
    if options.write:
        check_plot(PLOT)
    rows = [row for row in ROWS if options.only is None or row.name in options.only]
    sides = {row.name: [name for name in row.sides if name in (options.sides or LABELS)] for row in rows}
    for peer in PEER_NAMES:
        if any(peer in names for names in sides.values()):
            install.environment(peer)
    install.load_generator()
    prepare_for_load()
    # The collector would walk everything imported here in the middle of Inferlane's turns.
    gc.freeze()

    results = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    with closing(Stage(options.search)) as stage:
        for row in (row for row in rows if sides[row.name]):
            print(f"{row.name}, after {time.time() - started:.0f} s", flush=True)
            before = psutil.cpu_times()
            figures = Measurement(stage, row, sides[row.name], options.turns, options.seconds).run()
            for name, figure in figures.items():
                results.setdefault(row.name, {})[name] = {**figure, "run": started}
                print(f"  {name}: {np.round(figure['values'], 3).tolist()}", flush=True)
            RESULTS.write_text(json.dumps(results, indent=1))
            after = psutil.cpu_times()
            if (stolen := (after.steal - before.steal) / (sum(after) - sum(before))) > MOST_STOLEN:
                print(
                    f"  the host withheld {stolen:.0%} of the CPU time; measure {row.name} again", flush=True
                )
    print(f"\n{report.table(rows or ROWS, results, with_targets=True)}")
    print(f"\ntook {time.time() - started:.0f} s")
    if options.write:
        report.write(ROWS, results, PAGE, PLOT)


if __name__ == "__main__":
    try:
        main()
    except (BenchmarkError, SetupError) as error:
        sys.exit(f"error: {error}")
