"""What the benchmarks share. Run each from the repository's root, as `python -m benchmarks.NAME`."""

import os
import statistics
import tempfile
import time
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

from tests.support.graphs import normal, parse
from tests.support.models import configure
from tests.support.service import serve


def mlp(*widths):
    """`x` through fully connected layers to `y`."""
    layers = list(enumerate(pairwise(widths or (784, 256, 10))))
    weights = {f"w{i}": normal(a, b, seed=i) / a**0.5 for i, (a, b) in layers}
    weights |= {f"b{i}": normal(b, seed=i) for i, (_, b) in layers}
    nodes = [f"g{i} = Gemm({f'h{i - 1}' if i else 'x'}, w{i}, b{i})" for i, _ in layers]
    nodes = " ".join(f"{node} h{i} = Relu(g{i})" for i, node in enumerate(nodes[:-1])) + f" {nodes[-1]}"
    first, last = layers[0][1][0], layers[-1][1][1]
    return parse(
        f"(float[N,{first}] x) => (float[N,{last}] y) {{ {nodes} y = Identity(g{len(layers) - 1}) }}",
        **weights,
    )


@contextmanager
def serving(models, workers=None, **tables):
    with (
        tempfile.TemporaryDirectory() as folder,
        serve(configure(Path(folder), models, **tables), workers=workers) as service,
    ):
        yield service


def rate(action, seconds):
    """Items a second. `action` does some and returns how many."""
    done, started = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - started) < seconds:
        done += action()
    return done / elapsed


def median_seconds(action, times):
    durations = []
    for _ in range(times):
        started = time.perf_counter()
        action()
        durations.append(time.perf_counter() - started)
    return statistics.median(durations)


def compare(title, unit, ours, reference, turns=5):
    """Take turns, then print both medians, and the median ratio with its spread. Returns that ratio."""
    pairs = [(ours(), reference()) for _ in range(turns)]
    ratios = sorted(a / b for a, b in pairs)
    a, b = map(statistics.median, zip(*pairs, strict=True))
    digits = 0 if min(a, b) >= 100 else 3
    print(
        f"{title}: {a:,.{digits}f} against {b:,.{digits}f} {unit}, "
        f"ratio {statistics.median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})",
        flush=True,
    )
    return statistics.median(ratios)
