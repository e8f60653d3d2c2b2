"""Runs one assembled batch, and gives each piece its own outputs."""

import numpy as np

from inferlane_schemas.arrays.tensors import Array, dtype_name
from inferlane_schemas.errors import MODEL_FAILED, InferenceError, SetupError, printable, quoted
from inferlane_schemas.wire.common import Failure
from inferlane_schemas.wire.sizes import describe
from inferlane_worker.batching.batch import BatchResult
from inferlane_worker.batching.policy import BatchPolicy
from inferlane_worker.functions.function import Function
from inferlane_worker.models.model import RunError
from inferlane_worker.running.assembly import AssembledBatch, Clock

_CANARY_MAX_BYTES = 16 << 20


class DeviceBroken(SetupError):
    """A model now fails on an input that it once took. No request is to blame; the process must go."""


def run(assembled: AssembledBatch, clock: Clock) -> BatchResult:
    batch, policy = assembled.batch, assembled.batch.policy
    result = BatchResult(
        failure=assembled.failure, run_rows=assembled.run_rows, prepare_s=assembled.prepare_s
    )
    if result.failure:
        return result
    started = clock()
    if isinstance(policy, Function) and (raw := batch.pieces[0].raw):
        try:
            result.packed = policy.apply(*raw, batch.pieces[0].deadline)
        except InferenceError as error:
            result.failure = Failure(error.code, error.message)
        result.run_s = result.total_s = clock() - started
        return result
    try:
        outputs = policy.model.run(assembled.feed)
    except RunError as error:
        if batch.is_one_request:
            _check_device(policy)
        result.failure = Failure(
            MODEL_FAILED, f"model {quoted(policy.model.name)}: {printable(str(error)[:2000])}"
        )
        return result
    result.run_s = clock() - started
    if policy.canary is None and sum(array.nbytes for array in assembled.feed.values()) <= _CANARY_MAX_BYTES:
        policy.canary = {name: array.copy() for name, array in assembled.feed.items()}
    if batch.pieces[0].layout.empty:
        rows = policy.model.verdict.row_outputs
        pairs = zip(policy.model.outputs, outputs, strict=True)
        result.outputs = [
            [(output[:0] if port.name in rows else output)[np.newaxis] for port, output in pairs]
        ]
    elif not batch.pieces[0].layout.batch_class.batched:
        result.outputs = [[output[np.newaxis] for output in outputs]]
    elif misshapen := _misshapen(assembled, outputs):
        result.misshapen = misshapen
        return result
    else:
        result.outputs = _split(assembled, outputs)
    for index, transforms in assembled.transforms.items():
        result.outputs[index] += transforms
    result.total_s = assembled.prepare_s + clock() - started
    return result


def _check_device(policy: BatchPolicy) -> None:
    if policy.canary is not None:
        try:
            policy.model.run(policy.canary)
        except RunError as error:
            raise DeviceBroken(
                f"model {quoted(policy.model.name)} now fails on an input that it took before: {error}"
            ) from None


def _misshapen(assembled: AssembledBatch, outputs: list[Array]) -> str | None:
    policy = assembled.batch.policy
    for port, output in zip(policy.model.outputs, outputs, strict=True):
        if port.name in policy.model.verdict.row_outputs and output.shape[:1] != (assembled.run_rows,):
            got = describe(dtype_name(output), output.shape)
            return f"output {quoted(port.name)} came as {got} for a batch of {assembled.run_rows} row(s)"
    return None


def _split(assembled: AssembledBatch, outputs: list[Array]) -> list[list[Array]]:
    policy = assembled.batch.policy
    row_outputs, padding = policy.model.verdict.row_outputs, policy.padding
    shares = []
    row = 0
    for piece in assembled.batch.pieces:
        end = row + piece.count * piece.layout.rows
        share = []
        for port, output in zip(policy.model.outputs, outputs, strict=True):
            if port.name not in row_outputs:
                share.append(np.broadcast_to(output, (piece.count, *output.shape)))
                continue
            own = output[row:end]
            if padding:
                own = padding.trimmed(port.name, own, piece.layout.length)
            share.append(own.reshape(piece.count, piece.layout.rows, *own.shape[1:]))
        shares.append(share)
        row = end
    return shares
