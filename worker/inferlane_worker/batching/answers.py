"""Ends pieces, by adding answers to their broker's next message. A split package is answered once, whole."""

import numpy as np

from inferlane_schemas.arrays.tensors import Array, Feed, dtype_name, pack
from inferlane_schemas.arrays.topk import top_tensors
from inferlane_schemas.detection.layouts import image_size
from inferlane_schemas.errors import DEADLINE_EXCEEDED, MODEL_FAILED, InferenceError, quoted
from inferlane_schemas.wire.codec import Parts
from inferlane_schemas.wire.common import TRANSFORM, Failure, TensorSpec
from inferlane_schemas.wire.sizes import STRING
from inferlane_schemas.wire.worker import Answer
from inferlane_worker.batching.batch import Batch, Piece, SplitPackage
from inferlane_worker.images.unprepared import Unprepared
from inferlane_worker.models.detections import Decoding
from inferlane_worker.models.model import Model
from inferlane_worker.models.rows import merged
from inferlane_worker.models.state.blob import write_blobs

TOO_LATE = Failure(DEADLINE_EXCEEDED, "it could not have been answered in time, so it did not run")
# Outputs this large go to the socket without a copy. That is safe, as no later execution writes to them.
_ZERO_COPY_BYTES = 256 << 10


def fail(piece: Piece, failure: Failure, version: str = "") -> None:
    """`version` is the model's, if it failed on this piece."""
    _end_early(piece, failure, 0, version)


def give_back(piece: Piece, result_bytes: int = 0) -> None:
    """Return the piece's requests to the broker's queue."""
    _end_early(piece, None, result_bytes)


def _end_early(piece: Piece, error: Failure | None, result_bytes: int, version: str = "") -> None:
    split = piece.split
    first, count = (split.first, 1) if split else (piece.first, piece.count)
    answer = Answer(
        piece.job, first, count, (), error, version, returned=not error, result_bytes=result_bytes
    )
    if not split:
        piece.broker.add_answer(answer)
    elif not split.failed:
        split.failed, split.ending = True, answer
        count_running([piece], 0)


def count_running(pieces: list[Piece], change: int) -> None:
    """Note that pieces enter (1) or leave (-1) a batch, and release the answers that waited for them."""
    for piece in pieces:
        if split := piece.split:
            split.running += change
            if split.ending and not split.running:
                piece.broker.add_answer(split.ending)
                split.ending = None


def excess_bytes(piece: Piece, size: int) -> int:
    """By how much one result of this size exceeds the room that the broker has reserved for it."""
    return max(0, size - piece.result_bytes) if piece.result_bytes and not piece.reduction else 0


def answer_batch(model: Model, batch: Batch, shares: list[list[Array]], allowed_excess: int) -> int:
    """Answer each piece with its share of the outputs. Returns the excess bytes of the results sent.

    Results far larger than the broker expects would overrun its memory limit. So beyond `allowed_excess`,
    requests are given back with their results' real size, and come again when the broker has room.
    """
    spare = allowed_excess
    for piece, outputs in zip(batch.pieces, shares, strict=True):
        size = sum(map(_bytes_of, outputs)) // piece.count
        if excess := excess_bytes(piece, size):
            fitting = piece.count if piece.split else min(piece.count, max(0, spare // excess + 1))
            spare -= fitting * excess
            if fitting < piece.count:
                if fitting:
                    head = piece.take(fitting)
                    _answer(model, head, head.first, fitting, [output[:fitting] for output in outputs])
                give_back(piece, size)
                continue
        if piece.split:
            _join(model, piece, piece.split, outputs)
        else:
            _answer(model, piece, piece.first, piece.count, outputs)
    return allowed_excess - spare


def _bytes_of(output: Array) -> int:
    return sum(map(len, output.flat)) if output.dtype == object else output.nbytes


def _join(model: Model, piece: Piece, split: SplitPackage, outputs: list[Array]) -> None:
    """Keep one piece's outputs, and answer the split package if they were the last."""
    split.outputs[piece.first] = outputs
    split.rows_left -= piece.count
    if split.rows_left or split.failed:
        return
    shares = [split.outputs[row] for row in sorted(split.outputs)]
    axes = [axis for _, axis in model.output_axes]
    if isinstance(piece.reduction, Decoding):
        axes[: len(model.outputs)] = [0]
    # The transforms of images have their rows first.
    axes += [0] * (len(outputs) - len(axes))
    try:
        joined = [
            shares[0][i][:1]
            if axis is None
            else merged(np.concatenate([share[i] for share in shares]), axis)[np.newaxis]
            for i, axis in enumerate(axes)
        ]
    except ValueError:
        message = "its outputs for the parts of this request differ in shape"
        fail(piece, Failure(MODEL_FAILED, f'model {quoted(model.name)}: {message}; set batching = "off"'))
    else:
        _answer(model, piece, split.first, 1, joined)


def _answer(model: Model, piece: Piece, first: int, count: int, outputs: list[Array]) -> None:
    """`outputs` are the model's or a table of boxes, then its slots' next values, then any transforms."""
    if count > 1 and (piece.reduction or any(output.dtype == object for output in outputs)):
        # Strings, boxes, and top classes with ties, vary in size. So each package needs parts of its own.
        for index in range(count):
            _answer(model, piece, first + index, 1, [output[index : index + 1] for output in outputs])
        return
    own = 1 if isinstance(piece.reduction, Decoding) else len(model.outputs)
    slots, transforms = outputs[own : own + len(model.slots)], outputs[own + len(model.slots) :]
    named = {port.name: output for port, output in zip(model.outputs, outputs[:own], strict=False)}
    if piece.unwanted:
        del named[piece.unwanted]
    try:
        named = _reduced(piece.reduction, named, transforms) if piece.reduction else named
    except InferenceError as error:
        piece.broker.add_answer(Answer(piece.job, first, count, error=Failure(error.code, error.message)))
        return
    parts: Parts = []
    specs = [_pack_into(parts, name, output, "") for name, output in named.items()]
    if transforms:
        inputs = zip(piece.layout.tensors, piece.arrays, strict=True)
        names = [spec.name for spec, source in inputs if isinstance(source, Unprepared)]
        specs += (_pack_into(parts, name, a, TRANSFORM) for name, a in zip(names, transforms, strict=True))
    elif piece.layout.empty:
        # No rows may stand for no frames, whose transforms a pipeline expects all the same.
        names = [spec.name for spec in piece.layout.tensors if image_size(spec.shape)]
        specs += (_pack_into(parts, name, np.empty((count, 0, 8), np.int32), TRANSFORM) for name in names)
    # A request without rows has no state, and must not fix its stream at none.
    if slots and not piece.layout.empty:
        spec, blobs = write_blobs(model.slot_names, slots)
        specs.append(spec)
        parts.append(memoryview(blobs))
    piece.broker.add_answer(Answer(piece.job, first, count, tuple(specs), None, model.version), parts)


def _reduced(reduction: Decoding | int, outputs: Feed, transforms: list[Array]) -> Feed:
    """The top or the boxes of one package, which is the first axis of each array. Raises InferenceError."""
    own = {name: output[0, ...] for name, output in outputs.items()}
    if isinstance(reduction, Decoding):
        [table] = own.values()
        reduced = reduction.detections(table, transforms[0][0] if transforms else None)
    else:
        reduced = top_tensors(own, reduction)
    return {name: array[np.newaxis] for name, array in reduced.items()}


def _pack_into(parts: Parts, name: str, packages: Array, role: str) -> TensorSpec:
    if packages.nbytes >= _ZERO_COPY_BYTES and packages.flags.c_contiguous and dtype_name(packages) != STRING:
        parts.append(packages.reshape(-1).view(np.uint8).data)
        return TensorSpec(name, dtype_name(packages), packages.shape[1:], None, role)
    spec, data = pack(name, packages)
    parts.append(data)
    return TensorSpec(name, spec.dtype, spec.shape[1:], None, role)
