"""Runs one assembled batch, and gives each piece its own outputs."""

import numpy as np

from inferlane_schemas.arrays.tensors import Array, dtype_name
from inferlane_schemas.errors import MODEL_FAILED, InferenceError, SetupError, printable, quoted
from inferlane_schemas.wire.messages import Failure
from inferlane_schemas.wire.sizes import describe
from inferlane_worker.batching.batch import Ran
from inferlane_worker.batching.policy import Served
from inferlane_worker.functions.function import Function
from inferlane_worker.models.model import RunError
from inferlane_worker.running.assembly import Clock, Staged

_CANARY_MAX_BYTES = 16 << 20


class DeviceBroken(SetupError):
    """A model now fails on an input that it once took. No request is to blame; the process must go."""


def run(staged: Staged, clock: Clock) -> Ran:
    batch, served = staged.batch, staged.batch.served
    ran = Ran(failure=staged.failure, run_rows=staged.run_rows, prepare_s=staged.prepare_s)
    if ran.failure:
        return ran
    started = clock()
    if isinstance(served, Function) and (raw := batch.pieces[0].raw):
        try:
            ran.packed = served.apply(*raw, batch.pieces[0].deadline)
        except InferenceError as error:
            ran.failure = Failure(error.code, error.message)
        ran.run_s = ran.total_s = clock() - started
        return ran
    try:
        outputs = served.model.run(staged.feed)
    except RunError as error:
        if batch.is_one_request:
            _check_device(served)
        ran.failure = Failure(
            MODEL_FAILED, f"model {quoted(served.model.name)}: {printable(str(error)[:2000])}"
        )
        return ran
    ran.run_s = clock() - started
    if served.canary is None and sum(array.nbytes for array in staged.feed.values()) <= _CANARY_MAX_BYTES:
        served.canary = {name: array.copy() for name, array in staged.feed.items()}
    if batch.pieces[0].plan.empty:
        rows = served.model.verdict.row_outputs
        pairs = zip(served.model.outputs, outputs, strict=True)
        ran.outputs = [[(output[:0] if port.name in rows else output)[np.newaxis] for port, output in pairs]]
    elif not batch.pieces[0].plan.kind.batched:
        ran.outputs = [[output[np.newaxis] for output in outputs]]
    elif misshapen := _misshapen(staged, outputs):
        ran.misshapen = misshapen
        return ran
    else:
        ran.outputs = _split(staged, outputs)
    for index, transforms in staged.transforms.items():
        ran.outputs[index] += transforms
    ran.total_s = staged.prepare_s + clock() - started
    return ran


def _check_device(served: Served) -> None:
    if served.canary is not None:
        try:
            served.model.run(served.canary)
        except RunError as error:
            raise DeviceBroken(
                f"model {quoted(served.model.name)} now fails on an input that it took before: {error}"
            ) from None


def _misshapen(staged: Staged, outputs: list[Array]) -> str | None:
    served = staged.batch.served
    for port, output in zip(served.model.outputs, outputs, strict=True):
        if port.name in served.model.verdict.row_outputs and output.shape[:1] != (staged.run_rows,):
            got = describe(dtype_name(output), output.shape)
            return f"output {quoted(port.name)} came as {got} for a batch of {staged.run_rows} row(s)"
    return None


def _split(staged: Staged, outputs: list[Array]) -> list[list[Array]]:
    served = staged.batch.served
    row_outputs, padding = served.model.verdict.row_outputs, served.padding
    shares = []
    row = 0
    for piece in staged.batch.pieces:
        end = row + piece.count * piece.plan.rows
        share = []
        for port, output in zip(served.model.outputs, outputs, strict=True):
            if port.name not in row_outputs:
                share.append(np.broadcast_to(output, (piece.count, *output.shape)))
                continue
            own = output[row:end]
            if padding:
                own = padding.trimmed(port.name, own, piece.plan.length)
            share.append(own.reshape(piece.count, piece.plan.rows, *own.shape[1:]))
        shares.append(share)
        row = end
    return shares
