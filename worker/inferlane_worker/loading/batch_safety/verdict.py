"""Decides from the graph alone whether requests may share a batch."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain

from inferlane_schemas.errors import quoted
from inferlane_schemas.wire.model_info import Port
from inferlane_worker.loading.batch_safety.guesses import Guess, on_any_axes, on_first_axes
from inferlane_worker.loading.batch_safety.rules.sizes import N
from inferlane_worker.loading.batch_safety.rules.trace import trace
from inferlane_worker.loading.batch_safety.rules.values import Value
from inferlane_worker.models.files.protos import ModelProto
from inferlane_worker.models.files.reading import all_nodes
from inferlane_worker.models.verdict import Verdict

TRUSTED = 'batching = "on", although'
_RECURRENT = {"GRU", "LSTM", "RNN"}


@dataclass(frozen=True)
class Hints:
    """What a model's configuration says about its rows. The tables are those of `ModelConfig`."""

    trusted: bool = False
    row_axis: Mapping[str, int] = field(default_factory=dict)
    state: Mapping[str, str] = field(default_factory=dict)
    context: Mapping[str, int] = field(default_factory=dict)


def judge(proto: ModelProto, inputs: Sequence[Port], hints: Hints | None = None) -> Verdict:
    """Try each guess at the inputs with rows. If none holds, a trusted graph takes the likeliest.

    A guess that puts all rows on first axes wins over any other. Among the others, one that gives rows to
    further inputs wins: in an export for one row, a recurrent layer's state also passes as a shared input.
    """
    hints = hints or Hints()
    proven: Verdict | None = None
    doubted: list[tuple[Verdict, str]] = []
    for guess, is_plain in _guesses(proto, inputs, hints):
        if proven and not is_plain and not _has_more_rows(guess, proven):
            continue
        outputs = trace(proto, inputs, guess.axes(guess.row_inputs), guess.fixed_rows).outputs
        verdict = _with_outputs(guess, outputs, hints)
        if fault := _fault_in(outputs, hints) or _state_fault(verdict, hints):
            doubted.append((verdict, fault))
        elif not verdict.other_axes:
            return verdict
        elif not proven or _has_more_rows(verdict, proven):
            proven = verdict
    return proven or _likeliest(doubted, hints)


def _has_more_rows(verdict: Verdict, other: Verdict) -> bool:
    return {*verdict.row_inputs} > {*other.row_inputs}


def _likeliest(doubted: Sequence[tuple[Verdict, str]], hints: Hints) -> Verdict:
    if not doubted:
        return Verdict(False, "no input has an axis that could hold rows")
    usable = [(v, fault) for v, fault in doubted if v.row_outputs and not _state_fault(v, hints)]
    if hints.trusted and usable:
        return replace(usable[0][0], reason=f"{TRUSTED} {usable[0][1]}")
    # A guess that leaves out the rows of a recurrent layer's state fails there, and hides the real fault.
    first = doubted[0][0]
    fuller = [pair for pair in doubted if pair[0].other_axes and _has_more_rows(pair[0], first)]
    return Verdict(False, (fuller or doubted)[0][1])


def _guesses(proto: ModelProto, inputs: Sequence[Port], hints: Hints) -> Iterator[tuple[Verdict, bool]]:
    """Verdicts that lack their outputs, likeliest first, each with whether it is of the usual kind."""
    ports = sorted(inputs, key=lambda port: port.name in hints.state)
    shapes = {port.name: port.shape for port in ports if port.shape and not port.optional}
    stated = {name: axis for name, axis in hints.row_axis.items() if name in shapes}
    recurrent = any(node.op_type in _RECURRENT for node in all_nodes(proto))
    plain = list(on_first_axes(shapes))
    seen: list[Guess] = []
    for guess in chain(plain, on_any_axes(shapes, stated, recurrent, hints.trusted)):
        main, axis = next(iter(guess.items()))
        rows = shapes[main][axis]
        # A context runs along the last axis, and a stream's first state takes its rows from the request.
        in_time = any(guess.get(name) == len(shapes.get(name, ())) - 1 for name in hints.context)
        if guess in seen or not rows or in_time or main in hints.state or not stated.items() <= guess.items():
            continue
        seen.append(guess)
        fixed = rows if isinstance(rows, int) else None
        reason = "rows are independent" + (f"; exported for {fixed} at a time" if fixed else "")
        other_axes = {name: axis for name, axis in guess.items() if axis}
        yield Verdict(True, reason, tuple(guess), (), fixed, other_axes), guess in plain


def _with_outputs(guess: Verdict, outputs: Mapping[str, Value], hints: Hints) -> Verdict:
    """An output in doubt is taken to have its rows where the configuration says, or else first."""
    assumed = {output: guess.axis(name) for name, output in hints.state.items()} | dict(hints.row_axis)
    axes = {
        name: assumed.get(name, 0) if value.axis is None else value.axis
        for name, value in outputs.items()
        if not value.shared
    }
    other_axes = {**guess.other_axes, **{name: axis for name, axis in axes.items() if axis}}
    return replace(guess, row_outputs=tuple(axes), other_axes=other_axes)


def _fault_in(outputs: Mapping[str, Value], hints: Hints) -> str | None:
    """Why these outputs cannot be split by rows."""
    for name, value in outputs.items():
        if value.doubt:
            return value.doubt
        if value.counted:
            return f"output {quoted(name)} depends on the number of rows"
        if value.axis is not None and value.dims[value.axis] != N:
            return f"output {quoted(name)} does not have one row for each input row"
        if (stated := hints.row_axis.get(name, value.axis)) != value.axis:
            return f"output {quoted(name)} does not have its rows on axis {stated}, as row_axis says"
    if all(value.shared for value in outputs.values()):
        return "no output depends on the rows"
    return None


def _state_fault(verdict: Verdict, hints: Hints) -> str | None:
    for name, output in hints.state.items():
        taken = verdict.axis(name) if name in verdict.row_inputs else None
        given = verdict.axis(output) if output in verdict.row_outputs else None
        if taken != given:
            return f"state input {quoted(name)} and output {quoted(output)} do not have their rows alike"
    return None
