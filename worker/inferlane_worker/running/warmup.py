"""Runs a model before it is offered: so that the first request is not the slow one, and to learn its cost."""

from collections.abc import Iterator

import numpy as np

from inferlane_schemas.arrays.tensors import Feed, dtype_name
from inferlane_schemas.errors import InferenceError
from inferlane_schemas.wire.messages import TensorSpec
from inferlane_worker.batching.batch import Batch, Piece
from inferlane_worker.batching.broker_state import Account
from inferlane_worker.batching.policy import Served
from inferlane_worker.models.model import Model
from inferlane_worker.running.assembly import Clock, stage
from inferlane_worker.running.runner import run

# No larger size is tried once a run takes this long; the sizes above it are explored under load.
_SLOW_RUN_S = 0.03
# Each size is measured up to three times, within this much time.
_MEASURE_S = 0.06


def warm_up(model: Model, clock: Clock) -> Served:
    served = Served(model)
    for sample in model.samples:
        for feed in _lengths(served, sample):
            _measure(served, feed, clock)
    return served


def _lengths(served: Served, sample: Feed) -> Iterator[Feed]:
    """The sample as one row; with configured buckets, at each of their lengths."""
    row_inputs, padding = served.model.verdict.row_inputs, served.padding
    feed = {name: a[:1] if served.batched and name in row_inputs else a for name, a in sorted(sample.items())}
    if not (padding and padding.buckets):
        yield feed
        return
    for bucket in padding.buckets:
        yield {
            name: a.take(np.arange(bucket), padding.axis, mode="wrap") if name in padding.values else a
            for name, a in feed.items()
        }


def _measure(served: Served, feed: Feed, clock: Clock) -> None:
    try:
        plan = served.plan(tuple(TensorSpec(name, dtype_name(a), a.shape) for name, a in feed.items()))
    except InferenceError:
        return
    steps = [4**power for power in range(8) if 4**power < served.max_rows]
    sizes = (served.sizes or [*steps, served.max_rows]) if plan.kind.batched else [1]
    for size in sizes:
        arrays = [np.repeat(array[np.newaxis], size, axis=0) for array in feed.values()]
        piece = Piece(Account(), 0, 0, size, plan, [*arrays], 0, 0.0, 0.0, 0.0)
        batch = Batch(served, [piece], size, "full", 0.0)
        # The first run at a size allocates, and on some devices compiles.
        if not run(stage(batch, clock), clock).outputs:
            return
        started = clock()
        for _ in range(3):
            ran = run(stage(batch, clock), clock)
            served.observe(plan.kind, size, ran.total_s, clock())
            if clock() - started > _MEASURE_S:
                break
        if ran.total_s > _SLOW_RUN_S and not served.sizes:
            return
