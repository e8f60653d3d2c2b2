"""Follows a `Range` over the rows to the gather that gives each row its own elements back.

PyTorch writes `mask[arange(rows), positions]` in two ways, and transformers builds attention masks so:

- `GatherND(mask, Concat(row, position))`;
- `Gather(Flatten(mask), row * width + position)`.

A row's number depends on its place in the batch, so every tensor made from it is in doubt, and the ordinary
rules refuse it. Such a tensor also has a `Numbering`, which only this module reads. Two things end the doubt:
taking the tensor's shape, and a gather that is shown to stay within each row's own part.
"""

from collections.abc import Callable
from dataclasses import replace

from inferlane_worker.loading.batch_safety.rules import sizes
from inferlane_worker.loading.batch_safety.rules.sizes import N, Size
from inferlane_worker.loading.batch_safety.rules.values import ACROSS, Doubt, Numbering, Step, Value
from inferlane_worker.models.files.protos import TensorProto, tensor_content

MISUSED = "counts up to the number of rows, and a row's number may do more than pick that same row"

# These move or repeat the elements of their first input, and change none.
_MOVES = {"Expand", "Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze"}
# The shapes that these give do not depend on any element of their inputs.
_COMBINES = {"Add", "Concat", "Max", "Mul"}


def begin(operator: str, step: Step) -> Numbering | None:
    """The numbering that this node gives, if it is `Range(0, rows, 1)`."""
    return Numbering(Value((N,)), stride=1) if _range_limit(operator, step) == N else None


def follow(operator: str, step: Step, apply: Callable[[Step], list[Value]]) -> Value | Numbering:
    """The output of a node that reads row numbers. `apply` is the operator's ordinary rule."""
    numbered = {p: numbering for p in step.given() if (numbering := step[p].numbering)}
    if operator in ("Gather", "GatherND") and set(numbered) == {1}:
        return (_gather if operator == "Gather" else _gather_nd)(step, numbered[1])
    moves = _only_moves(operator, step) and set(numbered) == {0}
    if not (moves or operator in _COMBINES or operator == "Shape"):
        raise Doubt(ACROSS)
    inputs = [numbered[p].layout if p in numbered else value for p, value in enumerate(step.inputs)]
    layout = apply(replace(step, inputs=inputs))[0]
    if operator == "Shape":
        return layout
    (position, source), *others = numbered.items()
    if others or source.stride is None or source.first_only:
        return Numbering(layout, stride=None)
    if moves:
        return replace(source, layout=layout)
    return _combined(operator, step, position, source, layout)


def with_bound(operator: str, step: Step, result: Value) -> Value:
    """An ordinary node's first output, with its `below` if it holds positions such as a `Range` gives."""
    below = _range_limit(operator, step)
    if _only_moves(operator, step):
        below = _bound(step[0])
    elif operator == "Add":
        below = next((_bound(step[p]) for p in (0, 1) if _scalar(step[1 - p]) == 0), None)
    return result if below is None else replace(result, below=below)


def _combined(operator: str, step: Step, position: int, source: Numbering, layout: Value) -> Numbering:
    """Row numbers, at input `position`, joined with or changed by tensors that hold none."""
    if operator == "Concat":
        on_last_axis = layout.from_front(step.attribute("axis")) == len(layout.dims) - 1
        if on_last_axis and position == 0 and source.layout.dims[-1] == 1:
            return replace(source, layout=layout, first_only=True)
    elif operator == "Mul" and source.span == 1:
        factor = _scalar(step[1 - position])
        if factor is not None and source.stride is not None:
            return Numbering(layout, sizes.product([source.stride, factor]))
    elif operator == "Add" and source.span == 1 and (span := _bound(step[1 - position])) is not None:
        return Numbering(layout, source.stride, span)
    return Numbering(layout, stride=None)


def _gather(step: Step, indices: Numbering) -> Value:
    data, layout = step[0], indices.layout
    axis = data.from_front(step.attribute("axis", 0))
    if indices.first_only:
        raise Doubt(ACROSS)
    _require_own_rows(data, axis, indices)
    return layout.reshaped([*data.dims[:axis], *layout.dims, *data.dims[axis + 1 :]])


def _gather_nd(step: Step, indices: Numbering) -> Value:
    data, (*places, depth) = step[0], indices.layout.dims
    if step.attribute("batch_dims") or not isinstance(depth, int) or not (indices.first_only or depth == 1):
        raise Doubt(ACROSS)
    _require_own_rows(data, 0, indices)
    return indices.layout.reshaped([*places, *data.dims[depth:]])


def _require_own_rows(data: Value, axis: int, indices: Numbering) -> None:
    """Each row must own `stride` consecutive places on this axis, and no offset may reach beyond them."""
    stride, span = indices.stride, indices.span
    if stride is None or data.axis != axis or data.outer != 1:
        raise Doubt(ACROSS)
    fits = span in (1, stride) or (isinstance(span, int) and isinstance(stride, int) and span <= stride)
    if not fits or data.dims[axis] != sizes.product([N, stride]):
        raise Doubt(ACROSS)


def _only_moves(operator: str, step: Step) -> bool:
    return operator in _MOVES or (operator == "Cast" and step.attribute("to") == TensorProto.INT64)


def _range_limit(operator: str, step: Step) -> Size | None:
    if operator != "Range" or _scalar(step.get(0)) != 0 or _scalar(step.get(2)) != 1:
        return None
    return _scalar(step.get(1))


def _scalar(value: Value | None) -> Size | None:
    """A tensor's only element, if that is known to be a size."""
    if value is None or value.items is None or value.items.size != 1:
        return None
    item = value.items.item()
    return item if sizes.is_size(item) else None


def _bound(value: Value) -> Size | None:
    """As `Value.below`, which for a constant comes from its elements."""
    if value.below is not None:
        return value.below
    array = value.items
    if array is None and value.constant is not None and value.constant.data_type == TensorProto.INT64:
        array = tensor_content(value.constant)
    if array is None or not array.size:
        return None
    if array.dtype == object and not all(isinstance(item, int) for item in array.flat):
        return None
    return int(array.max()) + 1 if array.min() >= 0 else None
