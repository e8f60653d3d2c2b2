"""Executes a model before it is offered, to measure its cost and spare the first request a slow start."""

import math
from collections.abc import Iterator

import numpy as np

from inferlane_schemas.arrays.tensors import Feed, dtype_name
from inferlane_schemas.errors import InferenceError
from inferlane_schemas.wire.common import TensorSpec
from inferlane_worker.batching.batch import Batch, BatchResult, Piece
from inferlane_worker.batching.broker_state import BrokerState
from inferlane_worker.batching.policy import ModelReplica
from inferlane_worker.batching.text_intake import TextReplica
from inferlane_worker.models.model import Model
from inferlane_worker.models.rows import first_row
from inferlane_worker.models.text_recipe import TextRecipe
from inferlane_worker.running.assembly import Clock, assemble
from inferlane_worker.running.runner import run

# No larger size is tried once an execution takes this long. Larger sizes are explored under load.
_SLOW_S = 0.03
# Nor once its inputs and outputs take this much, as the next size would take four times that.
_LARGE_BYTES = 16 << 20
# Where only warmed sizes are ever used, the limit is higher.
_SLOW_STEADY_S = 0.2
# Each size is measured up to three times, within this much time.
_MEASURE_S = 0.06


def warm_up(model: Model, clock: Clock) -> ModelReplica:
    replica = ModelReplica(model)
    for sample in model.samples:
        for feed in _lengths(replica, sample):
            _measure(replica, feed, clock)
    if isinstance(model.text, TextRecipe):
        replica.for_text = TextReplica(model, model.text)
    return replica


def _lengths(replica: ModelReplica, sample: Feed) -> Iterator[Feed]:
    """The sample as one row; with configured buckets, at each of their lengths."""
    feed, padding = first_row(replica.model.verdict, sample), replica.padding
    if not (padding and padding.buckets):
        yield feed
        return
    for bucket in padding.buckets:
        yield {
            name: a.take(np.arange(bucket), padding.axis, mode="wrap") if name in padding.values else a
            for name, a in feed.items()
        }


def _measure(replica: ModelReplica, feed: Feed, clock: Clock) -> None:
    specs = {name: TensorSpec(name, dtype_name(a), a.shape) for name, a in sorted(feed.items())}
    held = tuple(specs.pop(name) for name in replica.model.slot_names)
    try:
        layout = replica.layout(tuple(specs.values()), held)
    except InferenceError:
        return
    steps = [4**power for power in range(8) if 4**power < replica.max_rows]
    sizes = (replica.sizes or [*steps, replica.max_rows]) if layout.batch_class.batched else [1]

    def execute(size: int) -> BatchResult:
        arrays = [np.repeat(feed[spec.name][np.newaxis], size, axis=0) for spec in layout.tensors]
        piece = Piece(BrokerState(), 0, 0, size, layout, [*arrays], 0, 0.0, 0.0, 0.0)
        return run(assemble(Batch(replica, [piece], size, "full", 0.0), clock), clock)

    slow_s = _SLOW_STEADY_S if replica.steady else math.inf if replica.sizes else _SLOW_S
    warmed = 0
    for size in sizes:
        # The first execution at a size allocates, and on some devices compiles.
        if not (first := execute(size)).outputs:
            break
        if replica.steady:
            replica.observe(layout.batch_class, size, first.total_s, clock())
        warmed, started = size, clock()
        for _ in range(3):
            replica.observe(layout.batch_class, size, seconds := execute(size).total_s, clock())
            if clock() - started > _MEASURE_S:
                break
        row_bytes = sum(array.nbytes for array in feed.values())
        is_large = size * row_bytes + sum(array.nbytes for array in first.outputs[0]) >= _LARGE_BYTES
        if seconds > slow_s or (is_large and not replica.sizes):
            break
    if replica.steady and warmed and layout.batch_class.batched:
        replica.stop_at(warmed)
        # This shows what a change of size costs.
        replica.observe(layout.batch_class, 1, execute(1).total_s, clock())
