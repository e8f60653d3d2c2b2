"""The tensors that make up a stream's state: their shapes at the first step, and what fits them later."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from inferlane_schemas.errors import quoted
from inferlane_schemas.wire.model_info import Port

Shape = tuple[int, ...]
# The shape of each of a request's tensors, by name.
Shapes = Mapping[str, Shape]

# Starts the name of a context's slot. No input of a graph has such a name.
_CONTEXT = "\0"


class Like(NamedTuple):
    """The size that the request's input of this name has on this axis."""

    input: str
    axis: int


@dataclass(frozen=True)
class Carried:
    """An input that one of the model's outputs feeds."""

    port: Port
    output: str
    row_axis: int | None
    # The shape of the zeros that the first step gets. None marks a size that only a trial can find.
    start: tuple[int | Like | None, ...]

    @property
    def name(self) -> str:
        return self.port.name

    def first_shape(self, request: Shapes) -> Shape:
        return tuple(
            request[size.input][size.axis] if isinstance(size, Like) else 1 if size is None else size
            for size in self.start
        )

    def fits(self, shape: Sequence[int]) -> bool:
        return _fits(self.port.shape, shape, self.row_axis)

    def continues(self, shape: Shape, request: Shapes) -> bool:
        """Whether this request can follow one that left a tensor of this shape, which `fits`."""
        return self.row_axis is None or shape[self.row_axis] == self.first_shape(request)[self.row_axis]


@dataclass(frozen=True)
class Context:
    """The last `length` values on an input's last axis."""

    port: Port
    length: int
    row_axis: int | None

    @property
    def name(self) -> str:
        return _CONTEXT + self.port.name

    @property
    def output(self) -> str:
        return self.name

    def first_shape(self, request: Shapes) -> Shape:
        return (*request[self.port.name][:-1], self.length)

    def fits(self, shape: Sequence[int]) -> bool:
        declared = self.port.shape or ("?",) * len(shape)
        # The last axis is time, even where it is the only one and so was taken for the rows.
        return _fits((*declared[:-1], "?"), shape, self.row_axis) and shape[-1] == self.length

    def continues(self, shape: Shape, request: Shapes) -> bool:
        return shape == self.first_shape(request)


Slot = Carried | Context


def label(name: str) -> str:
    """A slot's name as errors show it."""
    return f"context of {quoted(name[1:])}" if name.startswith(_CONTEXT) else f"state {quoted(name)}"


def _fits(declared: Sequence[int | str] | None, shape: Sequence[int], row_axis: int | None) -> bool:
    """A fixed row axis takes any size, since a worker may add filler or free that axis."""
    return declared is None or (
        len(declared) == len(shape)
        and all(
            isinstance(size, str) or size == shape[axis] or axis == row_axis
            for axis, size in enumerate(declared)
        )
    )
