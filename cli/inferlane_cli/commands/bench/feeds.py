"""The inputs that `bench` sends: the user's files, or one input made up from the model's ports."""

import time
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Any

import msgspec

from inferlane import InferenceError
from inferlane.files import read_inputs
from inferlane_cli.commands.bench.target import Target
from inferlane_schemas.arrays.tensors import Array, dtype_name
from inferlane_schemas.errors import INVALID_INPUT, MODEL_FAILED, TOO_LARGE, SetupError, printable, quoted
from inferlane_schemas.wire.common import ANY
from inferlane_schemas.wire.model_info import ModelInfo, Port
from inferlane_schemas.wire.sizes import describe
from inferlane_schemas.wire.text import as_text_model

_MOST_SAMPLES = 256
_MOST_CHECKING_S = 10.0
_REFUSALS = (INVALID_INPUT, MODEL_FAILED, TOO_LARGE)


def feeds_for(target: Target, samples: Sequence[str]) -> tuple[list[Any], str]:
    """Inputs that the model is known to accept, and a description of them."""
    described = target.status()["info"]
    info = msgspec.convert(described, ModelInfo)
    if not samples:
        return _made_up(target, info)
    # Files are cut along their first axes.
    by_rows = info.batched and not any(port.name in dict(info.other_row_axes) for port in info.inputs)
    for_rows = as_text_model(info) if info.text and not info.text.refusal else info
    row_inputs = msgspec.to_builtins(for_rows.inputs)
    items = read_inputs(samples, described["inputs"], rows=1 if by_rows else None, row_inputs=row_inputs)
    feeds, started = [], time.monotonic()
    for item in islice(items, _MOST_SAMPLES):
        if isinstance(fault := item.error or _infer(target, item.feed), str):
            raise SetupError(printable(f"{item.source}: {fault}"))
        feeds.append(item.feed)
        if time.monotonic() - started > _MOST_CHECKING_S:
            break
    if not feeds:
        raise SetupError("--samples holds no input; name files that have at least one row or frame")
    return feeds, f"{len(feeds)} sample{'s' * (len(feeds) > 1)} in turn"


def _infer(target: Target, feed: Any) -> list[Array] | str:
    """The model's outputs, or why it refuses this input."""
    try:
        return list(target.client.infer(target.model, feed).values())
    except InferenceError as error:
        if error.code not in _REFUSALS:
            raise
        return error.message


def _made_up(target: Target, info: ModelInfo) -> tuple[list[Any], str]:
    from inferlane_worker.loading.samples import find_samples
    from inferlane_worker.models.model import ExecutionError

    refusals = []

    def run(feed: Mapping[str, Array]) -> list[Array]:
        if isinstance(answer := _infer(target, feed), str):
            refusals.append(answer)
            raise ExecutionError
        return answer

    axes = {port.name: 0 for port in info.inputs} | dict(info.other_row_axes)
    ports = _with_one_row(info, axes)
    typed = all(port.dtype != ANY for port in ports)
    if not (typed and (sample := next(find_samples(run, ports, axes), None))):
        cause = f" ({refusals[0]})" if refusals else ""
        raise SetupError(f"no input could be made up for {quoted(info.name)}{cause}; give --samples")
    tensors = ", ".join(f"{name} {describe(dtype_name(a), a.shape)}" for name, a in sample.feed.items())
    return [sample.feed], f"made-up {tensors}"


def _with_one_row(info: ModelInfo, axes: Mapping[str, int]) -> list[Port]:
    """A model that was exported for a fixed batch is sent single rows too."""
    from inferlane_worker.models.rows import with_size

    sizes = {port.name: port.shape[axes[port.name]] for port in info.inputs if port.shape}
    rows = sizes.get(info.row_input or "")
    return [
        msgspec.structs.replace(port, shape=with_size(port.shape, axes[port.name], 1))
        if port.shape and sizes[port.name] == rows
        else port
        for port in info.inputs
    ]
