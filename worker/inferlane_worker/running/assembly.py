"""A batch's pieces as one feed for the model."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from inferlane_schemas.arrays.tensors import Array, Feed, dtype_name
from inferlane_schemas.errors import InferenceError, quoted
from inferlane_schemas.wire.common import Failure, TensorSpec
from inferlane_worker.batching.batch import Batch
from inferlane_worker.batching.policy import BatchPolicy
from inferlane_worker.images.unprepared import Unprepared

Clock = Callable[[], float]


@dataclass(slots=True)
class AssembledBatch:
    """A batch with its inputs assembled, or with the reason why they could not be."""

    batch: Batch
    run_rows: int = 1
    feed: Feed = field(default_factory=dict)
    # By the index of a piece: one array for each of its images.
    transforms: dict[int, list[Array]] = field(default_factory=dict)
    failure: Failure | None = None
    prepare_s: float = 0.0


def assemble(batch: Batch, clock: Clock) -> AssembledBatch:
    started = clock()
    policy, first = batch.policy, batch.pieces[0]
    batched = first.layout.batch_class.batched
    assembled = AssembledBatch(batch, policy.filled(batch.rows) if batched else 1)
    try:
        for index, spec in enumerate(first.layout.tensors):
            if batched and spec.name in policy.model.verdict.row_inputs:
                assembled.feed[spec.name] = _gather(assembled, index)
            elif first.layout.empty and spec.name in policy.model.verdict.row_inputs:
                assembled.feed[spec.name] = _stand_in(policy, spec)
            elif isinstance(source := first.arrays[index], Unprepared):
                assembled.feed[spec.name] = np.empty(spec.shape, spec.dtype)
                assembled.transforms.setdefault(0, []).append(source.write(assembled.feed[spec.name]))
            else:
                assembled.feed[spec.name] = source[0, ...]
    except InferenceError as error:
        assembled.failure = Failure(error.code, f"model {quoted(policy.model.name)} {error.message}")
    assembled.prepare_s = clock() - started
    return assembled


def _stand_in(policy: BatchPolicy, spec: TensorSpec) -> Array:
    """Rows to run for a request that has none to copy, from values that the model is known to accept."""
    shape = (policy.filled(1), *spec.shape[1:])
    for sample in policy.model.samples:
        if (known := sample[spec.name]).size and dtype_name(known) == spec.dtype:
            return np.resize(known, shape)
    return np.full(shape, "1", object) if spec.dtype == "string" else np.ones(shape, spec.dtype)


def _gather(assembled: AssembledBatch, index: int) -> Array:
    batch = assembled.batch
    layout, padding = batch.pieces[0].layout, batch.policy.padding
    spec = layout.tensors[index]
    if padding and spec.name not in padding.values:
        padding = None
    if assembled.run_rows == batch.rows and not padding:
        blocks = [
            source.reshape(piece.count * piece.layout.rows, *spec.shape[1:])
            for piece in batch.pieces
            if not isinstance(source := piece.arrays[index], Unprepared)
        ]
        if len(blocks) == len(batch.pieces):
            return blocks[0] if len(blocks) == 1 else np.concatenate(blocks)
    shape = [assembled.run_rows, *spec.shape[1:]]
    if padding:
        shape[padding.axis] = layout.bucket if padding.buckets else max(p.layout.length for p in batch.pieces)
    buffer = np.empty(shape, object if spec.dtype == "string" else spec.dtype)
    if padding:
        buffer[: batch.rows] = padding.values[spec.name]
    row = 0
    for number, piece in enumerate(batch.pieces):
        rows, source = piece.count * piece.layout.rows, piece.arrays[index]
        place = buffer[(slice(row, row + rows), *map(slice, piece.layout.tensors[index].shape[1:]))]
        if isinstance(source, Unprepared):
            target = place if place.flags.c_contiguous else np.empty_like(place)
            assembled.transforms.setdefault(number, []).append(source.write(target))
            if target is not place:
                place[...] = target
        else:
            place[...] = source.reshape(place.shape)
        row += rows
    # Filler repeats a real row. Zeros could fail the run, as a divisor does, or turn into NaN in the model.
    buffer[row:] = buffer[row - 1 : row]
    return buffer
