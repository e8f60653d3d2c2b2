"""Turns a job from the broker into pieces that the batcher can take."""

import math
from collections.abc import Hashable, Iterator
from dataclasses import replace
from itertools import groupby

import numpy as np

from inferlane_schemas.codec import Frames
from inferlane_schemas.messages import Job
from inferlane_schemas.tensors import unpack
from inferlane_worker.served import Served
from inferlane_worker.work import Piece, Whole


def pieces_of(served: Served, job: Job, frames: Frames, now: float) -> list[tuple[Piece, Hashable]]:
    """The job's pieces, each with the values of its inputs that have no rows. Raises InferenceError."""
    tensors = job.tensors
    if len(tensors) > 1:
        # One order for everyone, so that the order of a caller's dict does not keep requests apart.
        order = sorted(range(len(tensors)), key=lambda index: job.tensors[index].name)
        tensors, frames = tuple(tensors[index] for index in order), [frames[index] for index in order]
    plan = served.plan(tensors)
    arrays = [unpack(spec, job.count, frame) for spec, frame in zip(plan.tensors, frames, strict=True)]
    deadline = math.inf if job.ttl_ms is None else now + job.ttl_ms / 1000
    piece = Piece(job.id, 0, job.count, plan, arrays, job.priority, deadline, now - job.waited_ms / 1000, now)
    row_inputs = served.model.verdict.row_inputs
    if not plan.kind.batched or (len(tensors) == len(row_inputs) and plan.rows <= served.max_rows):
        return [(piece, None)]
    shared = [frame for spec, frame in zip(plan.tensors, frames, strict=True) if spec.name not in row_inputs]
    values = [
        tuple(
            bytes(frame[len(frame) // job.count * i : len(frame) // job.count * (i + 1)]) for frame in shared
        )
        or None
        for i in range(job.count)
    ]
    pieces: list[tuple[Piece, Hashable]] = []
    for value, alike in groupby(values):
        part = piece.take(len(list(alike)))
        parts = _as_rows(served, part) if plan.rows > served.max_rows else [part]
        pieces += ((each, value) for each in parts)
    return pieces


def _as_rows(served: Served, piece: Piece) -> Iterator[Piece]:
    """Each package as a piece whose units are its rows, so that it can be spread over batches."""
    plan, row_inputs = piece.plan, served.model.verdict.row_inputs
    by_row = replace(plan, rows=1)
    for index in range(piece.count):
        arrays = [
            array[index][:, None]
            if spec.name in row_inputs
            else np.broadcast_to(array[index], (plan.rows, *spec.shape))
            for spec, array in zip(plan.tensors, piece.arrays, strict=True)
        ]
        whole = Whole(piece.first + index, plan.rows)
        yield replace(piece, first=0, count=plan.rows, plan=by_row, arrays=arrays, whole=whole)
