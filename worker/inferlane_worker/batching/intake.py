"""Checks a job against its model, and turns it into pieces that the batcher can take."""

import math
from collections.abc import Hashable, Iterator
from dataclasses import replace
from itertools import groupby

import numpy as np
from msgspec import structs

from inferlane_schemas.arrays.tensors import Array, unpack
from inferlane_schemas.detection.layouts import SIZES_INPUT
from inferlane_schemas.errors import INVALID_INPUT, InferenceError, quoted
from inferlane_schemas.wire.codec import Buffer, Parts
from inferlane_schemas.wire.common import STATE, TensorSpec
from inferlane_schemas.wire.detection import Detect
from inferlane_schemas.wire.sizes import cut_parts
from inferlane_schemas.wire.worker import Job
from inferlane_worker.batching.batch import AnyReplica, Piece, SplitPackage
from inferlane_worker.batching.broker_state import BrokerState
from inferlane_worker.batching.policy import ModelReplica, PackageLayout
from inferlane_worker.batching.state_intake import with_state
from inferlane_worker.batching.text_intake import TextReplica, is_text, text_pieces
from inferlane_worker.functions.function import Function
from inferlane_worker.images.unprepared import Unprepared
from inferlane_worker.models.detections import Decoding
from inferlane_worker.models.rows import stacked


def replica_for(replica: AnyReplica, job: Job) -> AnyReplica:
    """The replica that takes the job: this one, or its model's for text. Raises InferenceError."""
    if isinstance(replica, Function) or not is_text(replica.model, job.tensors):
        return replica
    if not replica.for_text:
        raise InferenceError(INVALID_INPUT, f"model {quoted(job.model)} takes no text: {replica.model.text}")
    return replica.for_text


def pieces_of(
    broker: BrokerState, replica: AnyReplica, job: Job, parts: Parts, now: float
) -> list[tuple[Piece, Hashable]]:
    """The job's pieces, each with the values of its inputs that have no rows. Raises InferenceError."""
    deadline = math.inf if job.ttl_ms is None else now + job.ttl_ms / 1000
    born = now - job.waited_ms / 1000
    if isinstance(replica, Function):
        if job.count != 1:
            raise InferenceError(INVALID_INPUT, "a function takes one package at a time")
        layout = PackageLayout((), replica.recent)
        piece = Piece(broker, job.id, 0, 1, layout, [], job.priority, deadline, born, now)
        piece.raw, piece.result_bytes = (job, parts), job.result_bytes
        return [(piece, None)]
    if isinstance(replica, TextReplica):
        return [(piece, None) for piece in text_pieces(broker, replica, job, parts, (deadline, born, now))]
    tensors, state = job.tensors, None
    if tensors and tensors[-1].role == STATE:
        tensors, state, parts = tensors[:-1], parts[-1], parts[:-1]
    if len(tensors) > 1:
        # Sort by name, so that the order of a caller's dict does not keep requests out of one batch.
        order = sorted(range(len(tensors)), key=lambda index: job.tensors[index].name)
        tensors, parts = tuple(tensors[index] for index in order), [parts[index] for index in order]
    images: dict[int, Unprepared] = {}
    for index, spec in enumerate(tensors):
        if spec.image:
            prepared, image = _as_prepared(replica, spec, job.count, parts[index])
            tensors = (*tensors[:index], prepared, *tensors[index + 1 :])
            if image:
                images[index] = image
        elif spec.shape == (0,) and spec.dtype == "float64":
            tensors = (*tensors[:index], replica.for_empty_list(spec), *tensors[index + 1 :])
    layout = replica.layout(tensors)
    arrays = [images.get(i) or unpack(layout.tensors[i], job.count, part) for i, part in enumerate(parts)]
    piece = Piece(broker, job.id, 0, job.count, layout, arrays, job.priority, deadline, born, now)
    piece.result_bytes = job.result_bytes
    if job.reduction:
        piece.reduction = _reduction(replica, job, piece)
    pieces: list[tuple[Piece, Hashable]] = []
    for each in with_state(replica, piece, tensors, state) if replica.model.slots else (piece,):
        # Frames are written with their rows first.
        if images and any(replica.row_axes.get(layout.tensors[index].name) != 0 for index in images):
            each.layout = replica.alone(each.layout.tensors)
        pieces += _cut(replica, each) if each.layout.is_cut else [(each, None)]
    return pieces


def _reduction(replica: ModelReplica, job: Job, piece: Piece) -> Decoding | int:
    if not isinstance(job.reduction, Detect):
        return job.reduction
    inputs = piece.layout.tensors[: len(piece.arrays)]
    for spec, array in zip(inputs, piece.arrays, strict=True):
        if spec.name == SIZES_INPUT and not isinstance(array, Unprepared):
            return Decoding(replica.model, job.reduction, inputs, array)
    return replica.decoding(job.reduction, inputs)


def _cut(replica: ModelReplica, piece: Piece) -> list[tuple[Piece, Hashable]]:
    """Cut the piece where an input without rows changes, and into rows if a package exceeds a batch."""
    layout = piece.layout
    shared = []
    for index, (spec, array) in enumerate(zip(layout.tensors, piece.arrays, strict=True)):
        if spec.name not in replica.row_axes and not isinstance(array, Unprepared):
            # The whole batch will use these values, so copy them out of any slot that their sender may reuse.
            piece.arrays[index] = copy = array.copy()
            shared.append(copy.reshape(piece.count, array.size // piece.count))
    values = [tuple(_as_key(each[index]) for each in shared) or None for index in range(piece.count)]
    pieces: list[tuple[Piece, Hashable]] = []
    for value, alike in groupby(values):
        alike_piece = piece.take(len(list(alike)))
        split = _as_rows(replica, alike_piece) if layout.rows > replica.max_rows else [alike_piece]
        pieces += ((each, value) for each in split)
    return pieces


def _as_key(values: Array) -> Hashable:
    return tuple(values) if values.dtype == object else values.tobytes()


def _as_prepared(
    replica: ModelReplica, spec: TensorSpec, count: int, part: Buffer
) -> tuple[TensorSpec, Unprepared | None]:
    """The tensor that an image will become, and the image."""
    if not (preparer := replica.image_preparer(spec)):
        return TensorSpec(spec.name, spec.dtype, spec.shape), None
    payloads = [cut_parts([part], count, index, index + 1)[0] for index in range(count)]
    shape = preparer.shape_of(payloads[0])
    image = Unprepared(preparer, [(payload, 0) for payload in payloads], shape)
    return TensorSpec(spec.name, preparer.dtype, shape), image


def _as_rows(replica: ModelReplica, piece: Piece) -> Iterator[Piece]:
    """Each package as a piece whose units are its rows, so that it can be spread over batches."""
    layout, axes = piece.layout, replica.row_axes

    def by_row(spec: TensorSpec, array: Array | Unprepared, index: int) -> Array | Unprepared:
        if isinstance(array, Unprepared):
            return array.rows_of(index)
        if spec.name in axes:
            return stacked(array[index], axes[spec.name], layout.rows)
        return np.broadcast_to(array[index, ...], (layout.rows, *spec.shape))

    one_row, cost, full = replace(layout, rows=1), layout.batch_class.cost, layout.batch_class.full
    expected_s = cost.expected(full) * layout.rows / full if cost.has_timed(full) else 0.0
    needs_s = replica.time_to_allow(expected_s, piece.arrived)
    for index in range(piece.count):
        arrays = [by_row(spec, each, index) for spec, each in zip(layout.tensors, piece.arrays, strict=True)]
        split = SplitPackage(piece.first + index, layout.rows, needs_s)
        yield structs.replace(piece, first=0, count=layout.rows, layout=one_row, arrays=arrays, split=split)
