"""Gives each request of a job its stream's state, as further inputs."""

import numpy as np

from inferlane_schemas.errors import InferenceError
from inferlane_schemas.wire.codec import Buffer
from inferlane_schemas.wire.common import Failure, Signature
from inferlane_worker.batching.answers import fail
from inferlane_worker.batching.batch import Piece
from inferlane_worker.batching.policy import ModelReplica
from inferlane_worker.models.state.blob import Malformed, alike_runs, layout_of
from inferlane_worker.models.state.fitting import state_lost


def with_state(replica: ModelReplica, piece: Piece, tensors: Signature, state: Buffer | None) -> list[Piece]:
    """`piece` is a whole job of these `tensors`, with the layout of a first step and no arrays for slots.

    A job may hold the steps of many streams. One whose state cannot be used is answered here, by itself.
    """
    if state is None:
        for spec in piece.layout.tensors[len(tensors) :]:
            piece.arrays.append(np.broadcast_to(np.zeros((), spec.dtype), (piece.count, *spec.shape)))
        return [piece]
    size = len(state) // piece.count
    blobs = np.frombuffer(state, np.uint8, size * piece.count).reshape(piece.count, size)
    pieces = []
    for start, end, header in alike_runs(blobs):
        alike = piece if end == len(blobs) else piece.take(end - start)
        try:
            try:
                held = layout_of(header, size)
            except Malformed:
                raise state_lost(replica.model, "its state is malformed") from None
            alike.layout = replica.layout(tensors, held.tensors)
        except InferenceError as error:
            fail(alike, Failure(error.code, error.message))
        else:
            alike.arrays += [a if a.flags.aligned else a.copy() for a in held.read(blobs[start:end])]
            pieces.append(alike)
    return pieces
