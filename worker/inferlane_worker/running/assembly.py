"""A batch's pieces as one feed for the model."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from inferlane_schemas.arrays.tensors import Array, Feed, dtype_name
from inferlane_schemas.errors import InferenceError, quoted
from inferlane_schemas.wire.messages import Failure, TensorSpec
from inferlane_worker.batching.batch import Batch
from inferlane_worker.batching.policy import Served
from inferlane_worker.images.unprepared import Unprepared

Clock = Callable[[], float]


@dataclass(slots=True)
class Staged:
    """A batch with its inputs assembled, or with the reason why they could not be."""

    batch: Batch
    run_rows: int = 1
    feed: Feed = field(default_factory=dict)
    # By the index of a piece: one array for each of its images.
    transforms: dict[int, list[Array]] = field(default_factory=dict)
    failure: Failure | None = None
    prepare_s: float = 0.0


def stage(batch: Batch, clock: Clock) -> Staged:
    started = clock()
    served, first = batch.served, batch.pieces[0]
    batched = first.plan.kind.batched
    staged = Staged(batch, served.filled(batch.rows) if batched else 1)
    try:
        for index, spec in enumerate(first.plan.tensors):
            if batched and spec.name in served.model.verdict.row_inputs:
                staged.feed[spec.name] = _gather(staged, index)
            elif first.plan.empty and spec.name in served.model.verdict.row_inputs:
                staged.feed[spec.name] = _stand_in(served, spec)
            elif isinstance(source := first.arrays[index], Unprepared):
                staged.feed[spec.name] = np.empty(spec.shape, spec.dtype)
                staged.transforms.setdefault(0, []).append(source.write(staged.feed[spec.name]))
            else:
                staged.feed[spec.name] = source[0, ...]
    except InferenceError as error:
        staged.failure = Failure(error.code, f"model {quoted(served.model.name)} {error.message}")
    staged.prepare_s = clock() - started
    return staged


def _stand_in(served: Served, spec: TensorSpec) -> Array:
    """Rows to run for a request that has none to copy, from values that the model is known to accept."""
    shape = (served.filled(1), *spec.shape[1:])
    for sample in served.model.samples:
        if (known := sample[spec.name]).size and dtype_name(known) == spec.dtype:
            return np.resize(known, shape)
    return np.full(shape, "1", object) if spec.dtype == "string" else np.ones(shape, spec.dtype)


def _gather(staged: Staged, index: int) -> Array:
    batch = staged.batch
    plan, padding = batch.pieces[0].plan, batch.served.padding
    spec = plan.tensors[index]
    if padding and spec.name not in padding.values:
        padding = None
    if staged.run_rows == batch.rows and not padding:
        blocks = [
            source.reshape(piece.count * piece.plan.rows, *spec.shape[1:])
            for piece in batch.pieces
            if not isinstance(source := piece.arrays[index], Unprepared)
        ]
        if len(blocks) == len(batch.pieces):
            return blocks[0] if len(blocks) == 1 else np.concatenate(blocks)
    shape = [staged.run_rows, *spec.shape[1:]]
    if padding:
        shape[padding.axis] = plan.bucket if padding.buckets else max(p.plan.length for p in batch.pieces)
    buffer = np.empty(shape, object if spec.dtype == "string" else spec.dtype)
    if padding:
        buffer[: batch.rows] = padding.values[spec.name]
    row = 0
    for number, piece in enumerate(batch.pieces):
        rows, source = piece.count * piece.plan.rows, piece.arrays[index]
        place = buffer[(slice(row, row + rows), *map(slice, piece.plan.tensors[index].shape[1:]))]
        if isinstance(source, Unprepared):
            target = place if place.flags.c_contiguous else np.empty_like(place)
            staged.transforms.setdefault(number, []).append(source.write(target))
            if target is not place:
                place[...] = target
        else:
            place[...] = source.reshape(place.shape)
        row += rows
    # Filler repeats a real row. Zeros could fail the run, as a divisor does, or turn into NaN in the model.
    buffer[row:] = buffer[row - 1 : row]
    return buffer
