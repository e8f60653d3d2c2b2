"""Rules for branches and loops. Every request in a batch must take the same path through them."""

from collections.abc import Callable, Sequence

from inferlane_worker.loading.batch_safety.rules.sizes import Size, fresh
from inferlane_worker.loading.batch_safety.rules.values import COUNTS, UNFOLLOWED, Doubt, Step, Value
from inferlane_worker.models.files.protos import GraphProto

# Gives a subgraph's outputs for these inputs.
Follow = Callable[[GraphProto, Sequence[Value]], list[Value]]

_UNSTEADY = "does not keep the rows on one axis"


def _require_shared(*values: Value | None) -> None:
    if not all(value is None or value.shared for value in values):
        raise Doubt("takes a path that depends on the rows")


def _either(a: Value, b: Value) -> Value:
    """What is known about a tensor that may be `a` or `b`."""
    if a.doubt or b.doubt:
        return a if a.doubt else b
    if a.counted or b.counted:
        raise Doubt(COUNTS)
    if a.axis != b.axis or a.outer != b.outer:
        raise Doubt(_UNSTEADY)
    if a.shape is None or b.shape is None or len(a.shape) != len(b.shape):
        if a.axis is not None:
            raise Doubt(UNFOLLOWED)
        return Value()
    if a.axis is not None and a.shape[a.axis] != b.shape[a.axis]:
        raise Doubt(_UNSTEADY)
    return a.reshaped(x if x == y else fresh() for x, y in zip(a.shape, b.shape, strict=True))


def _branch(step: Step, follow: Follow) -> list[Value]:
    _require_shared(step[0])
    then, otherwise = step.attribute("then_branch"), step.attribute("else_branch")
    if step[0].items is not None and isinstance(condition := step[0].items.item(), int):
        return follow(then if condition else otherwise, [])
    return [_either(a, b) for a, b in zip(follow(then, []), follow(otherwise, []), strict=True)]


def _settle(
    initial: Sequence[Value], iterate: Callable[[list[Value]], list[Value]]
) -> tuple[list[Value], list[Value]]:
    """Weaken what is known of a loop's state until it is a fixed point. Return it, and the scan outputs."""
    state = [_either(value, value) for value in initial]
    loose: set[tuple[int, int]] = set()
    while True:
        outputs = iterate(state)
        after = [_either(old, new) for old, new in zip(state, outputs, strict=False)]
        changed = {
            (index, axis)
            for index, (old, new) in enumerate(zip(state, after, strict=True))
            for axis in _differences(old, new)
        }
        if changed <= loose:
            return after, outputs[len(state) :]
        loose |= changed
        state = after


def _differences(old: Value, new: Value) -> list[int]:
    """The axes that differ, or -1 for the loss of the shape and -2 for a new doubt."""
    if new.doubt:
        return [-2]
    if old.shape is None or new.shape is None:
        return [-1]
    return [axis for axis, size in enumerate(old.shape) if size != new.shape[axis]]


def _stacked(value: Value, axis: int, length: Size) -> Value:
    if value.counted:
        raise Doubt(COUNTS)
    if value.shape is None:
        return Value(doubt=value.doubt)
    shape = list(value.shape)
    shape.insert(range(len(shape) + 1)[axis], length)
    return value.reshaped(shape)


def _loop(step: Step, follow: Follow) -> list[Value]:
    _require_shared(step.get(0), step.get(1))

    def iterate(state: list[Value]) -> list[Value]:
        condition, *outputs = follow(step.attribute("body"), [Value(()), Value(), *state])
        _require_shared(condition)
        return outputs

    state, scans = _settle([step[position] for position in range(2, len(step.inputs))], iterate)
    turns = fresh()
    return [*state, *(_stacked(value, 0, turns) for value in scans)]


def _scan(step: Step, follow: Follow) -> list[Value]:
    if step.opset < 9:
        raise Doubt("uses a layout that is not followed")
    scanned = step.attribute("num_scan_inputs")
    values = [step[position] for position in range(len(step.inputs))]
    slices, lengths = [], []
    for value, stated in zip(
        values[-scanned:], step.attribute("scan_input_axes", [0] * scanned), strict=True
    ):
        if value.counted:
            raise Doubt(COUNTS)
        [axis] = value.non_row_axes([stated])
        slices.append(value.reshaped([*value.dims[:axis], *value.dims[axis + 1 :]]))
        lengths.append(value.dims[axis])
    state, scans = _settle(values[:-scanned], lambda now: follow(step.attribute("body"), [*now, *slices]))
    axes = step.attribute("scan_output_axes", [0] * len(scans))
    return [*state, *(_stacked(value, axis, lengths[0]) for value, axis in zip(scans, axes, strict=True))]


RULES: dict[str, Callable[[Step, Follow], list[Value]]] = {"If": _branch, "Loop": _loop, "Scan": _scan}
