"""Decides from the graph alone whether requests may share a batch."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from inferlane_schemas.errors import quoted
from inferlane_schemas.wire.model_info import Port
from inferlane_worker.loading.batch_safety.rules.sizes import N
from inferlane_worker.loading.batch_safety.rules.trace import trace
from inferlane_worker.loading.batch_safety.rules.values import Value
from inferlane_worker.models.files.protos import ModelProto
from inferlane_worker.models.model import Verdict

TRUSTED = 'batching = "on", although'


def judge(proto: ModelProto, inputs: Sequence[Port], trusted: bool = False) -> Verdict:
    """Try each guess at the inputs with rows. If none holds, a `trusted` graph takes the likeliest."""
    fallback = None
    for guess in _guesses(inputs):
        outputs = trace(proto, inputs, guess.row_inputs, guess.fixed_rows).outputs
        verdict = replace(guess, row_outputs=tuple(name for name, v in outputs.items() if not v.shared))
        if not (fault := _fault_in(outputs)):
            return verdict
        if fallback is None and trusted and verdict.row_outputs:
            fallback = replace(verdict, reason=f"{TRUSTED} {fault}")
        fallback = fallback or Verdict(False, fault)
    return fallback or Verdict(False, "no input has a first axis that could hold rows")


def _guesses(inputs: Sequence[Port]) -> Iterator[Verdict]:
    """The ways in which the inputs might carry rows, likeliest first, as verdicts that lack their outputs."""
    shapes = {port.name: port.shape for port in inputs if port.shape and not port.optional}
    free = [name for name, shape in shapes.items() if isinstance(shape[0], str)]
    groups = [free]
    # The first input with rows is taken to be the main one; a vector beside matrices is often a setting.
    for main in (*free[:1], *list(shapes)[:1]):
        alike = [name for name, shape in shapes.items() if shape[0] == shapes[main][0]]
        groups += [alike, [name for name in alike if len(shapes[name]) > 1], [main]]
    for group in dict.fromkeys(tuple(group) for group in groups if group):
        first = shapes[group[0]][0]
        if isinstance(first, str):
            yield Verdict(True, "rows are independent", group)
        elif first:
            yield Verdict(True, f"rows are independent; exported for {first} at a time", group, (), first)


def _fault_in(outputs: dict[str, Value]) -> str | None:
    """Why these outputs cannot be split by rows."""
    for name, value in outputs.items():
        if value.doubt:
            return value.doubt
        if value.counted:
            return f"output {quoted(name)} depends on the number of rows"
        if value.axis:
            return f"output {quoted(name)} has its rows on axis {value.axis}, not the first"
        if value.axis == 0 and value.dims[0] != N:
            return f"output {quoted(name)} does not have one row for each input row"
    if all(value.shared for value in outputs.values()):
        return "no output depends on the rows"
    return None
