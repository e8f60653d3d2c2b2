"""Translates the state and the control inputs in a config.pbtxt's `sequence_batching`.

Triton gives a sequence's first request a state of zeros if `initial_state` says so, and otherwise one of
uninitialised memory. Zeros are right in both cases. A control input is taken only if Triton gives it the same
value in every request. Each function raises ValueError for what it cannot translate exactly.
"""

from typing import Any

from inferlane_schemas.errors import quoted

_CONTROL_VALUES = ("int32_false_true", "fp32_false_true", "bool_false_true")
_START, _READY = "CONTROL_SEQUENCE_START", "CONTROL_SEQUENCE_READY"


def state_table(config: Any) -> dict[str, str]:
    """The key `state` of a `[models.NAME]` table."""
    table: dict[str, str] = {}
    for state in config.sequence_batching.state:
        if not (state.input_name and state.output_name):
            raise ValueError("a state in sequence_batching needs both input_name and output_name")
        where = f"state {quoted(state.input_name)}"
        if state.input_name in table or state.output_name in table.values():
            raise ValueError(f"{where} repeats the input_name or output_name of another; keep one")
        if any(tensor.name == state.input_name for tensor in config.input):
            raise ValueError(
                f"{where} is also listed under input, but callers cannot send it; remove it there"
            )
        _check_first_value(state, where)
        table[state.input_name] = state.output_name
    return table


def _check_first_value(state: Any, where: str) -> None:
    if len(state.initial_state) > 1:
        raise ValueError(f"{where} has {len(state.initial_state)} entries for initial_state; keep one")
    # Without an initial state, Triton starts each variable axis at length 1.
    shape = [1 if length == -1 else length for length in state.dims]
    for initial in state.initial_state:
        if initial.data_file:
            raise ValueError(
                f"cannot apply data_file {quoted(initial.data_file)} of {where}, since state starts as "
                "zeros; if the file holds zeros, write zero_data: true"
            )
        shape = list(initial.dims)
    # The worker sizes the zeros from the ONNX file, and starts a free axis empty if the model runs so.
    if shape != [0 if length == -1 else length for length in state.dims]:
        raise ValueError(
            f"cannot start {where} as {shape} for dims {list(state.dims)}, since a variable axis starts "
            "empty here; write its length in dims if that never changes, or start it at 0 in initial_state"
        )


def control_constants(config: Any) -> dict[str, list[Any]]:
    """The key `constants` of a `[models.NAME]` table."""
    constants: dict[str, list[Any]] = {}
    for tensor in config.sequence_batching.control_input:
        where = f"control_input {quoted(tensor.name)}"
        if not tensor.name or len(tensor.control) != 1 or tensor.name in constants:
            raise ValueError(f"{where} needs a name of its own and exactly one control")
        [control] = tensor.control
        kinds = control.DESCRIPTOR.fields_by_name["kind"].enum_type.values_by_number
        kind = kinds[control.kind].name if control.kind in kinds else str(control.kind)
        if kind != _READY:
            raise ValueError(
                f"cannot apply {kind} of {where}, whose value differs between requests; {_advice(kind)}"
            )
        pairs = [pair for key in _CONTROL_VALUES if (pair := getattr(control, key))]
        if len(pairs) != 1 or len(pairs[0]) != 2:
            raise ValueError(f"{where} needs two values in exactly one of {', '.join(_CONTROL_VALUES)}")
        # READY is false only in a batch's empty slots, whose results nobody gets.
        ready = [pairs[0][1]]
        constants[tensor.name] = [ready] if config.max_batch_size else ready
    return constants


def _advice(kind: str) -> str:
    # A model may use START to begin from anything, so only its author knows whether zeros can replace it.
    harmless = (
        "uses it only to clear its state, which starts as zeros here" if kind == _START else "ignores it"
    )
    return (
        f"if the model {harmless}, remove the control_input and give that input a fixed value "
        f"{'of false ' * (kind == _START)}under `constants` in a configuration file"
    )
