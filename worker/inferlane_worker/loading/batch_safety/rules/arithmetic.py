"""Evaluates the shape arithmetic that exporters write, element by element."""

import operator
from collections.abc import Callable

import numpy as np

from inferlane_schemas.arrays.tensors import Array
from inferlane_worker.loading.batch_safety.rules import sizes
from inferlane_worker.loading.batch_safety.rules.sizes import Item, Product, Unknown
from inferlane_worker.loading.batch_safety.rules.values import MAX_ITEMS, Doubt, Step, Value
from inferlane_worker.models.files.protos import NodeProto, TensorProto, attribute_value

_ON_INTEGERS: dict[str, Callable[..., int]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": lambda a, b: abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1),
    "Mod": operator.mod,
    "Neg": operator.neg,
    "Abs": abs,
    "Min": lambda *items: min(items),
    "Max": lambda *items: max(items),
    "Equal": operator.eq,
    "Less": operator.lt,
    "Greater": operator.gt,
    "Not": operator.not_,
    "And": operator.and_,
    "Or": operator.or_,
}
_ELEMENTWISE = {*_ON_INTEGERS, "Where", "Cast", "Floor", "Ceil", "Round", "Sqrt", "Pow", "Reciprocal"}


def constant(node: NodeProto) -> Value:
    [attribute] = node.attribute
    value = attribute_value(attribute)
    if attribute.name == "value":
        return Value.of_constant(value)
    if attribute.name == "sparse_value":
        return Value(tuple(value.dims))
    followed = "string" not in attribute.name and np.size(value) <= MAX_ITEMS
    return Value.of_items(value) if followed else Value(np.shape(value))


def evaluate(step: Step) -> list[Value] | None:
    """The outputs of a node whose inputs are all small and without rows, if they can be worked out."""
    values = [step[position] for position in step.given()]
    if all(value.items is None for value in values):
        return None
    arrays = [array for value in values if (array := value.elements()) is not None]
    if len(arrays) < len(values):
        return None
    try:
        results = [np.asarray(result, dtype=object) for result in _evaluate(step, arrays)]
    except (Doubt, ArithmeticError, LookupError, TypeError, ValueError):
        return None
    small = results and all(result.size <= MAX_ITEMS for result in results)
    return [Value.of_items(result) for result in results] if small else None


def _evaluate(step: Step, arrays: list[Array]) -> list[object]:
    name, first = step.node.op_type, arrays[0]
    if name in _ELEMENTWISE:
        return [np.frompyfunc(lambda *items: _element(step, items), len(arrays), 1)(*arrays)]
    axis = step.attribute("axis", 0)
    match name:
        case "Identity":
            return [first]
        case "Concat":
            return [np.concatenate(arrays, axis)]
        case "Gather":
            return [first.take(np.array(step.integers(1), int).reshape(arrays[1].shape), axis)]
        case "Unsqueeze":
            return [np.expand_dims(first, tuple(step.integers(1, "axes") or ()))]
        case "Squeeze":
            return [first.squeeze(tuple(step.integers(1, "axes") or ()) or None)]
        case "Transpose":
            return [first.transpose(step.attribute("perm"))]
        case "Reshape":
            return [first.reshape(step.integers(1) or ())]
        case "Slice":
            return [first[_slices(step, first.shape)]]
        case "Split":
            lengths = step.integers(1, "split")
            return list(np.split(first, np.cumsum(lengths)[:-1] if lengths else len(step.node.output), axis))
        case "ReduceProd" if first.ndim == 1 and not step.attribute("noop_with_empty_axes"):
            total = sizes.product(first) if all(map(sizes.is_size, first)) else _unknown(tuple(first))
            return [[total] if step.attribute("keepdims", 1) else total]
        case "ConstantOfShape" if (fill := step.attribute("value")) is not None:
            shape, items = step.integers(0) or [], Value.of_constant(fill).items
            # A constant with a row axis must stay recognisable as one, so only vectors are followed.
            if items is not None and len(shape) == 1 and shape[0] <= MAX_ITEMS:
                return [np.full(shape, items.item(), dtype=object)]
    return []


def _slices(step: Step, shape: tuple[int, ...]) -> tuple[slice, ...]:
    starts, ends = step.integers(1, "starts") or [], step.integers(2, "ends") or []
    axes, strides = step.integers(3, "axes") or range(len(starts)), step.integers(4) or [1] * len(starts)
    slices = [slice(None)] * len(shape)
    for axis, start, end, stride in zip(axes, starts, ends, strides, strict=True):
        if stride < 0 and (start < -shape[axis] or end >= shape[axis]):
            raise ValueError("the runtime clamps these ends in another way than Python")
        slices[axis] = slice(start, end, stride)
    return tuple(slices)


def _unknown(items: tuple[Item, ...]) -> Unknown:
    return Unknown.COUNTED if any(map(sizes.counts_rows, items)) else Unknown.SHARED


def _element(step: Step, items: tuple[Item, ...]) -> Item:
    name = step.node.op_type
    if name == "Cast":
        return _cast(items[0], step.attribute("to"))
    if name == "Where" and isinstance(items[0], int):
        return items[1] if items[0] else items[2]
    if step.attribute("fmod"):
        return _unknown(items)
    if name in _ON_INTEGERS and all(isinstance(item, int) for item in items):
        result = int(_ON_INTEGERS[name](*items))
        # Beyond this the answer depends on the integer type, which is not followed.
        return result if abs(result) < 2**31 else Unknown.SHARED
    if len(items) == 2 and all(isinstance(item, int | Product) for item in items):
        return _symbolic(name, *items)
    return _unknown(items)


def _symbolic(name: str, a: Item, b: Item) -> Item:
    if sizes.is_size(a) and sizes.is_size(b):
        if name == "Mul":
            return sizes.product([a, b])
        if name == "Div" and (exact := sizes.quotient(a, b)) is not None:
            return exact
        if name in ("Add", "Sub") and b == 0:
            return a
        if name == "Add" and a == 0:
            return b
        if name == "Equal" and a == b:
            return 1
        if name in ("Add", "Div", "Min", "Max") and _unknown((a, b)) is Unknown.SHARED:
            return sizes.derived(name, a, b)
    elif name == "Equal":
        # A size against a negative number, as in PyTorch's `expand(n, -1)`.
        return 0
    return _unknown((a, b))


def _cast(item: Item, to: int) -> Item:
    if to in (TensorProto.INT64, TensorProto.INT32):
        wraps = to == TensorProto.INT32 and isinstance(item, int) and abs(item) >= 2**31
        if not wraps and not isinstance(item, float):
            return item
    elif to == TensorProto.BOOL and isinstance(item, int):
        return int(item != 0)
    elif to == TensorProto.FLOAT and isinstance(item, int | float):
        return float(item)
    return _unknown((item,))
