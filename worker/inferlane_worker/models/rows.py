"""Cuts and joins tensors along their row axis, which need not be the first.

A *stack* holds one tensor for each package, on a new first axis. `axis` is always that of a single tensor.
"""

from collections.abc import Sequence
from typing import TypeVar

from inferlane_schemas.arrays.tensors import Array, Feed
from inferlane_worker.models.verdict import Verdict

_Size = TypeVar("_Size")


def with_size(shape: Sequence[_Size], axis: int, size: _Size) -> tuple[_Size, ...]:
    return (*shape[:axis], size, *shape[axis + 1 :])


def rows_of(tensor: Array, axis: int, start: int, stop: int | None) -> Array:
    return tensor[(slice(None),) * axis + (slice(start, stop),)] if axis else tensor[start:stop]


def first_row(verdict: Verdict, feed: Feed) -> Feed:
    axes = verdict.axes(verdict.row_inputs)
    return {name: rows_of(array, axes[name], 0, 1) if name in axes else array for name, array in feed.items()}


def merged(stack: Array, axis: int) -> Array:
    """One tensor with the rows of all the stack's packages, in order."""
    shape = stack.shape
    if not axis:
        return stack.reshape(shape[0] * shape[1], *shape[2:])
    moved = stack.transpose(*range(1, axis + 1), 0, *range(axis + 1, len(shape)))
    return moved.reshape(*shape[1 : axis + 1], shape[0] * shape[axis + 1], *shape[axis + 2 :])


def stacked(tensor: Array, axis: int, count: int) -> Array:
    """The reverse of `merged`: a stack of `count` packages, each with an equal share of the rows."""
    shape = tensor.shape
    divided = tensor.reshape(*shape[:axis], count, shape[axis] // count, *shape[axis + 1 :])
    return divided.transpose(axis, *range(axis), *range(axis + 1, len(shape) + 1)) if axis else divided
