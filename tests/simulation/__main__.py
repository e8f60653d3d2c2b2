"""Runs many seeds on all cores: `python -m tests.simulation [--seeds N] [--first SEED]`."""

import argparse
import gc
import logging
import sys
import time
import traceback
from collections import Counter
from multiprocessing import get_context

from tests.simulation.scenario import simulate

_SHOWN_FAILURES = 20


def attempt(seed):
    try:
        return seed, simulate(seed), None
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        return seed, Counter(), f"{place.name}:{place.lineno}: {error!r}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=100_000, help="how many; 1 shows a failure's traceback")
    parser.add_argument("--first", type=int, default=0)
    arguments = parser.parse_args()
    if arguments.seeds == 1:
        print(dict(simulate(arguments.first)))
        return 0
    logging.disable(logging.WARNING)
    # A seed's garbage is cyclic and short-lived, so collecting it seldom is quicker.
    gc.set_threshold(50_000)
    started, seen, failed = time.monotonic(), Counter(), 0
    # Forks keep these settings, and can find `attempt`, which a new interpreter could not import from here.
    with get_context("fork").Pool() as pool:
        seeds = range(arguments.first, arguments.first + arguments.seeds)
        for done, (seed, counts, failure) in enumerate(pool.imap(attempt, seeds, chunksize=50), 1):
            seen += counts
            failed += bool(failure)
            if failure and failed <= _SHOWN_FAILURES:
                print(f"seed {seed}: {failure}", flush=True)
            if done % 5000 == 0:
                print(f"{done:,} seeds, {failed} failed", flush=True)
    print(", ".join(f"{name} {count:,}" for name, count in sorted(seen.items())))
    print(f"{arguments.seeds:,} seeds in {time.monotonic() - started:.0f} s: {failed} failed")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
