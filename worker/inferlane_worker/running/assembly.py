"""Builds a model's inputs from a batch's pieces, with images prepared and padding and filler added."""

from collections.abc import Callable

import numpy as np
from msgspec import Struct, field

from inferlane_schemas.arrays.tensors import Array, Feed, dtype_name
from inferlane_schemas.errors import InferenceError, quoted
from inferlane_schemas.wire.common import Failure, TensorSpec
from inferlane_worker.batching.batch import Batch
from inferlane_worker.batching.policy import ModelReplica
from inferlane_worker.images.unprepared import Unprepared
from inferlane_worker.models.rows import merged, with_size

Clock = Callable[[], float]


class AssembledBatch(Struct):
    """A batch with its inputs assembled, or with the reason why they could not be."""

    batch: Batch
    executed_rows: int = 1
    feed: Feed = field(default_factory=dict)
    # By the index of a piece: for each of its images, how the frame was fitted to the input.
    transforms: dict[int, list[Array]] = field(default_factory=dict)
    failure: Failure | None = None
    prepare_s: float = 0.0


def assemble(batch: Batch, clock: Clock) -> AssembledBatch:
    replica, first = batch.replica, batch.pieces[0]
    if not isinstance(replica, ModelReplica):
        # A function unpacks its own arguments.
        return AssembledBatch(batch)
    started = clock()
    batched = first.layout.batch_class.batched
    assembled = AssembledBatch(batch, batch.size or (replica.filled(batch.rows) if batched else 1))
    try:
        for index, spec in enumerate(first.layout.tensors):
            if batched and spec.name in replica.row_axes:
                assembled.feed[spec.name] = _gather(replica, assembled, index)
            elif first.layout.empty and spec.name in replica.row_axes:
                assembled.feed[spec.name] = _filler(replica, spec)
            elif isinstance(source := first.arrays[index], Unprepared):
                assembled.feed[spec.name] = np.empty(spec.shape, spec.dtype)
                assembled.transforms.setdefault(0, []).append(source.write(assembled.feed[spec.name]))
            else:
                assembled.feed[spec.name] = source[0, ...]
    except InferenceError as error:
        assembled.failure = Failure(error.code, f"model {quoted(replica.model.name)} {error.message}")
    assembled.prepare_s = clock() - started
    return assembled


def _filler(replica: ModelReplica, spec: TensorSpec) -> Array:
    """Filler for a request that has no row to copy, made of values that the model is known to accept."""
    shape = with_size(spec.shape, replica.row_axes[spec.name], replica.filled(1))
    for sample in replica.model.samples:
        if (known := sample[spec.name]).size and dtype_name(known) == spec.dtype:
            return np.resize(known, shape)
    return np.full(shape, "1", object) if spec.dtype == "string" else np.ones(shape, spec.dtype)


def _gather(replica: ModelReplica, assembled: AssembledBatch, index: int) -> Array:
    batch = assembled.batch
    layout, padding = batch.pieces[0].layout, replica.padding
    spec = layout.tensors[index]
    axis = replica.row_axes[spec.name]
    if padding and spec.name not in padding.values:
        padding = None
    if axis or (assembled.executed_rows == batch.rows and not padding):
        blocks = [
            merged(source, axis)
            for piece in batch.pieces
            if not isinstance(source := piece.arrays[index], Unprepared)
        ]
        if len(blocks) == len(batch.pieces):
            if filler := assembled.executed_rows - batch.rows:
                blocks.append(blocks[-1].take([-1] * filler, axis))
            return blocks[0] if len(blocks) == 1 else np.concatenate(blocks, axis)
    # Frames and padding are only for tensors that have their rows first.
    shape = [assembled.executed_rows, *spec.shape[1:]]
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
    # Filler repeats a real row. Zeros could fail the execution, as a divisor would, or turn into NaN.
    buffer[row:] = buffer[row - 1 : row]
    return buffer
