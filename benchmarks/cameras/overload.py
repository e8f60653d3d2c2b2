"""At twice the detector's capacity: how old results are, and how evenly the cameras share them."""

import math
import os
from collections import Counter

import numpy as np

from benchmarks.cameras.detector import detector
from benchmarks.cameras.plain import FPS, SIZE
from benchmarks.cameras.rig import spread, watching
from benchmarks.common import median_seconds
from benchmarks.peers.workloads import BenchmarkError
from tests.support.graphs import bare

_TRIAL_LAYERS = 8
# Leaves 0.1 s of the target for delivery to the consumer.
_DEADLINE_MS = 400


def _heavy_detector(cameras):
    """Deep enough that all the cores, with nothing else to do, could detect only half of the frames."""
    feed = {"images": np.zeros((1, 3, SIZE, SIZE), np.float32)}
    runs = [bare(detector(cameras.video, layers)) for layers in (0, _TRIAL_LAYERS)]
    # The least of several timings, since the cameras take turns on these cores.
    light_s, trial_s = (min(median_seconds(lambda run=run: run(feed), 1) for _ in range(20)) for run in runs)
    wanted_s = len(os.sched_getaffinity(0)) / (FPS * len(cameras.urls) / 2)
    return detector(cameras.video, math.ceil(_TRIAL_LAYERS * (wanted_s - light_s) / (trial_s - light_s)))


def _served(seen):
    if not (served := [each for each in seen if each.outcome == "ok"]):
        raise BenchmarkError("a turn detected no frame; give more --seconds")
    return served


def measure(cameras, turns, seconds):
    model, count = _heavy_detector(cameras), len(cameras.urls)
    # Sending every frame takes CPU from the detector, so the second measurement sends fewer.
    capacity = math.inf
    for _ in range(2):
        with watching(cameras, model, fps=min(FPS, 3 * capacity / count)) as watched:
            capacity = len(_served(watched.during(2 * seconds))) / (2 * seconds)
    print(f"overload: a deeper detector has a capacity of {capacity:.0f} frames/s")
    for title, keys in (
        ("no deadline", {}),
        (f"deadline_ms = {_DEADLINE_MS}", {"deadline_ms": _DEADLINE_MS}),
    ):
        with watching(cameras, model, fps=2 * capacity / count, **keys) as watched:
            outcomes = [watched.during(seconds) for _ in range(turns)]
        print(f"with {title}:")
        _report(cameras.urls, outcomes, capacity * seconds)


def _report(names, outcomes, capacity):
    """`outcomes` has a list for each turn, and `capacity` is in frames a turn."""
    served = [_served(seen) for seen in outcomes]
    ages = [[each.age_s for each in seen] for seen in served]
    counts = [Counter(each.camera for each in seen) for seen in served]
    shares = np.array([[each[name] for name in names] for each in counts])
    least, most = (pick(shares, axis=1) / shares.mean(axis=1) for pick in (np.min, np.max))
    whole = shares.sum(axis=0) / shares.sum(axis=0).mean()
    for title, values, style in (
        ("sent, against capacity", [len(seen) / capacity for seen in outcomes], ".2f"),
        ("detected, against capacity", [len(seen) / capacity for seen in served], ".2f"),
        ("median age in s", [np.median(each) for each in ages], ".3f"),
        ("99th percentile of age in s", [np.quantile(each, 0.99) for each in ages], ".3f"),
        ("the least served camera, against the mean", least, ".2f"),
        ("the most served camera, against the mean", most, ".2f"),
    ):
        print(f"  {title}: {spread(values, style)}")
    print(f"  over all turns, cameras got {whole.min():.2f} to {whole.max():.2f} of the mean")
    print(f"  outcomes: {dict(Counter(each.outcome for seen in outcomes for each in seen))}")
    print(f"  the oldest result: {max(map(max, ages)):.3f} s; the target is under 0.5", flush=True)
