"""Checks a model's `state`, `context`, `constants` and `row_axis` tables against its graph."""

from collections import Counter
from collections.abc import Collection, Sequence
from itertools import combinations

from inferlane_schemas.config.tables import ModelConfig
from inferlane_schemas.errors import SetupError, choices, quoted
from inferlane_schemas.wire.model_info import Port
from inferlane_schemas.wire.sizes import STRING, describe


def check_names(config: ModelConfig, inputs: Sequence[Port], outputs: Collection[str]) -> None:
    """Raises SetupError unless the tables name what the graph has, and each input at most once."""
    names = [port.name for port in inputs]
    tables = {"state": [*config.state], "context": [*config.context], "constants": [*config.constants]}
    for name, output in config.state.items():
        if name not in names and name in outputs and output in names:
            raise SetupError(f"state has its input on the left; write {quoted(output)} = {quoted(name)}")
    for table, entries in tables.items():
        for name in entries:
            _require(table, name, "input", names)
    for (first, these), (second, those) in combinations(tables.items(), 2):
        for name in sorted({*these} & {*those}):
            raise SetupError(f"input {quoted(name)} is in both {first} and {second}; remove it from one")
    for name, uses in Counter(config.state.values()).items():
        _require("state", name, "output", outputs)
        if uses > 1:
            raise SetupError(f"state feeds output {quoted(name)} to {uses} inputs; give each input its own")
    if config.state and set(outputs) <= set(config.state.values()):
        raise SetupError(
            "state takes every output, so results would be empty; export the model with a second output "
            "for the value that callers need"
        )
    for name in config.row_axis:
        _require("row_axis", name, "input or output", [*names, *outputs])
        if name in config.constants:
            raise SetupError(f"row_axis names {quoted(name)}, but a constant has no rows; remove it")
    check_row_axes(config, inputs)
    if config.padding and (config.state or config.context):
        raise SetupError(
            "padding cannot be combined with state or context, as the padded values would reach the "
            "stream's next request; remove the padding table"
        )


def check_row_axes(config: ModelConfig, ports: Sequence[Port]) -> None:
    for port in ports:
        axis = config.row_axis.get(port.name)
        if axis is not None and port.shape is not None and axis >= len(port.shape):
            raise SetupError(
                f"row_axis is {axis} for {quoted(port.name)}, which is {describe(port.dtype, port.shape)}; "
                "count its axes from 0"
            )


def check_pair(port: Port, output: Port) -> None:
    """Raises SetupError unless the output can feed the input."""
    where = f"state input {quoted(port.name)}"
    if port.dtype == STRING:
        raise SetupError(f"{where} holds strings, and state must be numbers; remove it from state")
    if port.shape is None:
        raise SetupError(f"{where} declares no shape for its first zeros; export the model with one")
    if not can_feed(output, port):
        raise SetupError(
            f"{where} is {describe(port.dtype, port.shape)}, but output {quoted(output.name)} is "
            f"{describe(output.dtype, output.shape)}; name the output that has the input's next value"
        )


def can_feed(output: Port, port: Port) -> bool:
    if output.shape is None or port.shape is None:
        return output.dtype == port.dtype
    return (output.dtype, len(output.shape)) == (port.dtype, len(port.shape)) and all(
        given == taken or isinstance(given, str) or isinstance(taken, str)
        for given, taken in zip(output.shape, port.shape, strict=True)
    )


def check_context(port: Port, length: int) -> None:
    where = f"context input {quoted(port.name)} is {describe(port.dtype, port.shape)}"
    if port.dtype == STRING:
        raise SetupError(f"{where}, and context must be numbers; remove it from context")
    if not port.shape:
        raise SetupError(f"{where}, so it declares no last axis to extend; remove it from context")
    if isinstance(width := port.shape[-1], int) and length >= width:
        raise SetupError(
            f"{where}, so a context of {length} leaves no room for a request; make it less than {width}"
        )


def _require(table: str, name: str, kind: str, known: Collection[str]) -> None:
    if name not in known:
        advice = choices(name, known) if known else "it has none"
        raise SetupError(f"{table} names {quoted(name)}, which is no {kind} of the model; {advice}")
