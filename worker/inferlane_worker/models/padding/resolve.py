"""Turns a model's `padding` table into a `Padding`, or says what to write instead."""

import logging
import math
import re
from collections.abc import Mapping

import numpy as np

from inferlane_schemas.errors import SetupError, choices, quoted
from inferlane_schemas.wire.sizes import STRING
from inferlane_worker.models.model import Model
from inferlane_worker.models.padding.scheme import Padding
from inferlane_worker.models.padding.trials import Fault, harmless_values, padding_fault

log = logging.getLogger("inferlane.worker")


def padding_for(model: Model) -> Padding | None:
    """Resolve the model's `padding` table, or raise `SetupError`."""
    config = model.config.padding
    if config is None:
        return None
    if not model.verdict.batched:
        raise _refusal(model, f"the model runs unbatched ({model.verdict.reason}); remove the table")
    for name, axis in model.verdict.other_axes.items():
        raise _refusal(model, f"{quoted(name)} has its rows on axis {axis}, not the first; remove the table")
    # The inputs that can be padded, each with the symbol of its padded axis if it declares a shape.
    free: dict[str, str | None] = {}
    for port in model.inputs:
        if port.name in model.verdict.row_inputs and port.dtype != STRING:
            if port.shape is None:
                free[port.name] = None
            elif len(port.shape) > config.axis and isinstance(symbol := port.shape[config.axis], str):
                free[port.name] = symbol
    if not free:
        raise _refusal(model, f"no input is free on axis {config.axis}; set axis to the one that varies")
    names = config.inputs or list(free)
    values = config.value if isinstance(config.value, dict) else dict.fromkeys(names, config.value)
    for name in [*names, *values]:
        if name not in (known := names if name not in names else free):
            raise _refusal(
                model, f"{quoted(name)} is not an input padded on axis {config.axis}; {choices(name, known)}"
            )
    if config.trim is None:
        symbols = {free[name] for name in names}
        trim = {
            port.name: axis
            for port in model.outputs
            for axis, size in enumerate(port.shape or ())
            if axis and size in symbols and port.name in model.verdict.row_outputs
        }
    else:
        trim = config.trim if isinstance(config.trim, dict) else dict.fromkeys(config.trim, config.axis)
    for name in trim:
        if name not in model.verdict.row_outputs:
            advice = choices(name, model.verdict.row_outputs)
            raise _refusal(model, f"trim names {quoted(name)}, which is no output with rows; {advice}")
    fills = {name: values.get(name, 0) for name in names}
    padding = Padding(config.axis, fills, trim, tuple(sorted(config.buckets or ())))
    for port in model.inputs:
        if port.name in fills and not _holds(port.dtype, fills[port.name]):
            raise _refusal(
                model,
                f"input {quoted(port.name)} is {port.dtype} and cannot hold {fills[port.name]}; give each "
                f"input a value of its own, as in value = {_table(fills | {port.name: 0})}",
            )
    if model.samples and (fault := padding_fault(model, padding)):
        _report(model, padding, fault)
    return padding


def _holds(dtype: str, value: float) -> bool:
    if dtype == "bool":
        return value in (0, 1)
    if "int" in dtype:
        limits = np.iinfo(dtype)
        return limits.min <= value <= limits.max and value == int(value)
    return not math.isfinite(value) or abs(value) <= float(np.finfo(dtype).max)


def _report(model: Model, padding: Padding, fault: Fault) -> None:
    """Refuse with the fix. `batching = "on"` accepts changed answers, unless other pad values avoid them."""
    if values := None if fault.untrimmed else harmless_values(model, padding):
        raise _refusal(model, f"{fault.text}; write value = {_table(values)}, which passes the trials")
    if model.config.batching == "on":
        log.warning('model %s is padded as batching = "on", although %s', quoted(model.name), fault.text)
        return
    if fault.untrimmed:
        trim = dict([*padding.trim.items(), fault.untrimmed])
        raise _refusal(model, f"{fault.text}; write trim = {_table(trim)}")
    keys = "axis, trim and buckets" if padding.buckets else "axis and trim"
    raise _refusal(
        model,
        f"{fault.text}, and no other value that was tried helps; check {keys}. If they are right, remove "
        'the padding table, so that only equal lengths share a batch, or write batching = "on" to accept it',
    )


def _table(entries: Mapping[str, float]) -> str:
    """As TOML."""
    keys = {name: name if re.fullmatch(r"[\w-]+", name, re.ASCII) else quoted(name) for name in entries}
    return "{ " + ", ".join(f"{keys[name]} = {value}" for name, value in entries.items()) + " }"


def _refusal(model: Model, text: str) -> SetupError:
    return SetupError(f"model {quoted(model.name)} padding: {text}")
