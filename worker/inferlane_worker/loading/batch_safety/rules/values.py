"""What is known about a tensor, and what a rule gets to see of a node."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from math import prod
from typing import Any, Literal

import numpy as np

from inferlane_schemas.arrays.tensors import Array
from inferlane_worker.loading.batch_safety.rules import sizes
from inferlane_worker.loading.batch_safety.rules.sizes import Item, N, Product, Size, Unknown
from inferlane_worker.models.files.protos import NodeProto, TensorProto, attribute_value, tensor_content

Shape = tuple[Size, ...]

ACROSS = "works across rows"
COUNTS = "depends on the number of rows"
UNFOLLOWED = "has sizes or settings that are not known until it runs"

# Tensors up to these sizes may be shapes, axes or scales, so their elements are followed.
MAX_ITEMS = 128
_ITEM_LIMITS: dict[int, int] = {
    TensorProto.INT64: MAX_ITEMS,
    TensorProto.INT32: MAX_ITEMS,
    TensorProto.BOOL: 8,
    TensorProto.FLOAT: 8,
}


class Doubt(Exception):
    """A rule cannot show that rows stay apart. The text completes a sentence that starts with the node."""


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor. It has rows if one of its sizes is a multiple of `N`."""

    shape: Shape | None = None
    # The row axis is laid out as [outer, N, the rest]: `outer` is 1 unless an earlier axis was merged in.
    outer: Size = 1
    # An object array of `Item`, for a small tensor without rows.
    items: Array | None = None
    constant: TensorProto | None = None
    # Axes along which the elements are known to be all the same.
    repeated: frozenset[int] = frozenset()
    # Every element is known to be at least 0 and less than this.
    below: Size | None = None
    doubt: str | None = None
    # Only beside a doubt: how the tensor was made from the rows' own numbers.
    numbering: "Numbering | None" = None
    axis: int | None = field(init=False, default=None)

    def __post_init__(self) -> None:
        axes = [
            axis
            for axis, size in enumerate(self.shape or ())
            if isinstance(size, Product)
            for _ in range(size.symbols.count("N"))
        ]
        if len(axes) > 1:
            raise Doubt("pairs every row with every other")
        if axes:
            object.__setattr__(self, "axis", axes[0])

    @classmethod
    def of_items(cls, items: object) -> "Value":
        array = np.asarray(items, dtype=object)
        return cls(array.shape, items=array)

    @classmethod
    def of_constant(cls, tensor: TensorProto) -> "Value":
        shape = tuple(tensor.dims)
        array = tensor_content(tensor) if prod(shape) <= _ITEM_LIMITS.get(tensor.data_type, -1) else None
        return cls(shape, items=None if array is None else array.astype(object), constant=tensor)

    @property
    def dims(self) -> Shape:
        if self.shape is None:
            raise Doubt(UNFOLLOWED)
        return self.shape

    @cached_property
    def counted(self) -> bool:
        return self.items is not None and any(map(sizes.counts_rows, self.items.flat))

    @property
    def shared(self) -> bool:
        return self.axis is None and not self.counted and self.doubt is None

    def reshaped(self, shape: Iterable[Size]) -> "Value":
        """A result of this shape, whose row axis is laid out as this one's."""
        return Value(tuple(shape), self.outer)

    def with_size(self, axis: int, size: Size) -> "Value":
        return self.reshaped(size if i == axis else old for i, old in enumerate(self.dims))

    def from_front(self, axis: int) -> int:
        return range(len(self.dims))[axis]

    def non_row_axes(self, axes: Iterable[int]) -> list[int]:
        """The axes that an operator works along, from the front. Raises Doubt if one is the row axis."""
        result = [self.from_front(axis) for axis in axes]
        if self.axis in result:
            raise Doubt(ACROSS)
        return result

    def elements(self) -> Array | None:
        """The items, with a stand-in for each if this is a small shared tensor of unknown content."""
        if self.items is not None or self.shape is None:
            return self.items
        known = [size for size in self.shape if isinstance(size, int)]
        if len(known) < len(self.shape) or prod(known) > MAX_ITEMS:
            return None
        return np.full(known, Unknown.SHARED, dtype=object)

    def repeats_along(self, axis: int) -> bool:
        if axis in self.repeated:
            return True
        array = None if self.constant is None else tensor_content(self.constant)
        return array is not None and bool((array == array.take([0], axis)).all())


@dataclass(frozen=True)
class Numbering:
    """Integers made from row numbers. Row `r` holds `r * stride + offset`, where `0 <= offset < span`.

    The offsets are those that the row would have alone.
    """

    # The tensor's shape, and where its rows are.
    layout: Value
    # None if only the layout is known.
    stride: Size | None
    span: Size = 1
    # Only the first element along the last axis is numbered. The others are as the row would have them alone.
    first_only: bool = False


@dataclass(frozen=True)
class Edit:
    """A place where a fixed-batch graph has its row count written in: one input of one node.

    `size`: element `index` of a vector of `length` sizes. `copies`: a tensor of rank `length` that holds
    the same `part` elements for each row along axis `index`. `single`: the node keeps rows apart only
    because there is one row, so the graph cannot be rewritten for more.
    """

    node_output: str
    position: int
    kind: Literal["size", "copies", "single"]
    index: int
    length: int
    part: int = 1


@dataclass
class Step:
    """One node as its rule sees it. `step[i]` is what is known about input `i`."""

    node: NodeProto
    inputs: list[Value | None]
    opset: int
    fixed_rows: int | None
    edits: set[Edit]

    def __getitem__(self, position: int) -> Value:
        if (value := self.get(position)) is None:
            raise Doubt("lacks an input")
        return value

    def get(self, position: int) -> Value | None:
        return self.inputs[position] if position < len(self.inputs) else None

    def given(self) -> list[int]:
        return [position for position, value in enumerate(self.inputs) if value is not None]

    def attribute(self, name: str, default: Any = None) -> Any:
        return next((attribute_value(each) for each in self.node.attribute if each.name == name), default)

    def vector(self, position: int, attribute: str = "") -> list[Item] | None:
        """An input's elements, or those of the attribute that older opsets have in its place."""
        if (value := self.get(position)) is None:
            stated = self.attribute(attribute)
            return stated if stated is None or isinstance(stated, list) else [stated]
        if (elements := value.elements()) is None:
            raise Doubt(UNFOLLOWED)
        return list(elements.flat)

    def integers(self, position: int, attribute: str = "") -> list[int] | None:
        if (items := self.vector(position, attribute)) is None:
            return None
        known = [item for item in items if isinstance(item, int)]
        if len(known) < len(items):
            raise Doubt(UNFOLLOWED)
        return known

    def rows_only_in(self, *positions: int) -> None:
        if any(self[position].axis is not None for position in self.given() if position not in positions):
            raise Doubt(ACROSS)

    def note_size(self, position: int, index: int, length: int) -> None:
        self.edits.add(Edit(self.node.output[0], position, "size", index, length))

    def note_single_row(self) -> None:
        self.edits.add(Edit(self.node.output[0], 0, "single", 0, 0))

    def is_fixed_size(self, item: Item, row_size: Size) -> bool:
        """Whether a fixed-batch export has written the row axis's size out as this number."""
        return self.fixed_rows is not None and item == sizes.with_rows(row_size, self.fixed_rows)

    def aligned(self, position: int, axis: int, like: Value) -> Value:
        """An input that must have its rows on `axis`, matching those of `like` one for one."""
        value = self[position]
        if like.axis is None:
            self.rows_only_in()
            return value
        size = like.dims[like.axis]
        if value.axis == axis and value.outer == like.outer and value.dims[axis] == size:
            return value
        # Fixed-batch exports store such things as a zero state once for each row.
        part = sizes.quotient(size, N)
        if value.axis is not None or not isinstance(part, int):
            raise Doubt(ACROSS)
        if not self.is_fixed_size(value.dims[axis], size):
            raise Doubt(ACROSS)
        if not (self.fixed_rows == 1 == like.outer or value.repeats_along(axis)):
            raise Doubt("treats a row according to its place in the batch")
        self.edits.add(Edit(self.node.output[0], position, "copies", axis, len(value.dims), part))
        return like.reshaped(value.with_size(axis, size).dims)

    def first_with_rows(self, positions: Iterable[int]) -> Value:
        values = [value for position in positions if (value := self.get(position))]
        return next((value for value in values if value.axis is not None), values[0])


@dataclass(frozen=True)
class Rule:
    # Gives the first outputs; any further ones are in doubt.
    apply: Callable[[Step], Value | Sequence[Value]]
    # The positions of the inputs that may be counted, such as Reshape's target shape.
    sizes: tuple[int, ...] = ()
    # The positions of the only inputs that may have rows. None leaves that check to `apply`.
    rows: tuple[int, ...] | None = None

    def outputs(self, step: Step) -> list[Value]:
        if self.rows is not None:
            step.rows_only_in(*self.rows)
        result = self.apply(step)
        return [result] if isinstance(result, Value) else list(result)


def named(names: str, rule: Rule, domain: str = "") -> dict[str, Rule]:
    return {f"{domain}.{name}".lstrip("."): rule for name in names.split()}
