"""Executes one assembled batch, and gives each piece its own outputs."""

import numpy as np

from inferlane_schemas.arrays.tensors import Array, dtype_name
from inferlane_schemas.errors import MODEL_FAILED, InferenceError, SetupError, printable, quoted
from inferlane_schemas.wire.common import Failure
from inferlane_schemas.wire.sizes import describe
from inferlane_worker.batching.batch import BatchResult, Piece
from inferlane_worker.batching.policy import ModelReplica
from inferlane_worker.functions.function import Function
from inferlane_worker.models.detections import Decoding
from inferlane_worker.models.model import ExecutionError, Model
from inferlane_worker.models.rows import rows_of, stacked
from inferlane_worker.running.assembly import AssembledBatch, Clock


class DeviceBroken(SetupError):
    """A model now fails on an input that it once took. No request is to blame, so the process exits."""


def run(assembled: AssembledBatch, clock: Clock) -> BatchResult:
    if assembled.failure:
        return BatchResult(failure=assembled.failure)
    batch, replica, first = assembled.batch, assembled.batch.replica, assembled.batch.pieces[0]
    result = BatchResult(executed_rows=assembled.executed_rows, prepare_s=assembled.prepare_s)
    started = clock()
    if isinstance(replica, Function):
        assert first.raw
        try:
            result.answer = replica.apply(*first.raw, first.deadline)
        except InferenceError as error:
            result.failure = Failure(error.code, error.message)
        result.execution_s = result.total_s = clock() - started
        return result
    try:
        outputs = replica.model.run(assembled.feed)
    except ExecutionError as error:
        if batch.is_one_request:
            _check_device(replica)
        reason = printable(str(error)[:2000])
        return BatchResult(failure=Failure(MODEL_FAILED, f"model {quoted(replica.model.name)}: {reason}"))
    result.execution_s = clock() - started
    # A chain's models are run one by one after it fails, and then they check the device.
    if replica.canary is None and not replica.members:
        replica.keep_canary(assembled.feed)
    if first.layout.empty:
        pairs = zip(replica.model.output_axes, outputs, strict=True)
        emptied = [output if axis is None else rows_of(output, axis, 0, 0) for (_, axis), output in pairs]
        result.outputs = [[output[np.newaxis] for output in emptied]]
    elif not first.layout.batch_class.batched:
        result.outputs = [[output[np.newaxis] for output in outputs]]
    elif misshapen := _misshapen(replica.model, assembled.executed_rows, outputs):
        return BatchResult(misshapen=misshapen)
    else:
        result.outputs = _split(replica, batch.pieces, outputs)
    try:
        for piece, share in zip(batch.pieces, result.outputs, strict=True):
            if isinstance(piece.reduction, Decoding):
                own = len(replica.model.outputs)
                share[:own] = [piece.reduction.tables(share[:own])]
    except InferenceError as error:
        return BatchResult(failure=Failure(error.code, error.message))
    for index, transforms in assembled.transforms.items():
        result.outputs[index] += transforms
    result.total_s = assembled.prepare_s + clock() - started
    return result


def _check_device(replica: ModelReplica) -> None:
    if replica.canary is not None:
        try:
            replica.model.run(replica.canary)
        except ExecutionError as error:
            raise DeviceBroken(
                f"model {quoted(replica.model.name)} now fails on an input that it took before: {error}"
            ) from None


def _misshapen(model: Model, rows: int, outputs: list[Array]) -> str | None:
    for (name, axis), output in zip(model.output_axes, outputs, strict=True):
        if axis is not None and output.shape[axis : axis + 1] != (rows,):
            got = describe(dtype_name(output), output.shape)
            return f"output {quoted(name)} came as {got} for a batch of {rows} row(s)"
    return None


def _split(replica: ModelReplica, pieces: list[Piece], outputs: list[Array]) -> list[list[Array]]:
    padding = replica.padding
    shares = []
    row = 0
    for piece in pieces:
        end = row + piece.count * piece.layout.rows
        share = []
        for (name, axis), output in zip(replica.model.output_axes, outputs, strict=True):
            if axis is None:
                share.append(np.broadcast_to(output, (piece.count, *output.shape)))
                continue
            own = rows_of(output, axis, row, end)
            if padding:
                own = padding.trimmed(name, own, piece.layout.length)
            share.append(stacked(own, axis, piece.count))
        shares.append(share)
        row = end
    return shares
