"""Joins the items of a window into one tensor by moving bytes, without reading them."""

import math
from collections.abc import Sequence

from inferlane_schemas.errors import INVALID_INPUT, TOO_LARGE, InferenceError, quoted
from inferlane_schemas.wire.common import TensorSpec
from inferlane_schemas.wire.sizes import describe

# Joining on an inner axis copies a stretch for each item and each index of the axes before it.
MAX_STRETCHES = 65_536


def check_item(spec: TensorSpec, like: TensorSpec | None, axis: int | None) -> None:
    """Check that an item can go in a window beside `like`. Raises InferenceError."""
    where, got = f"windowed input {quoted(spec.name)}", describe(spec.dtype, spec.shape)
    if spec.image or spec.dtype == "string":
        raise InferenceError(INVALID_INPUT, f"{where} takes arrays of numbers, not frames or strings")
    if axis is not None and axis >= len(spec.shape):
        raise InferenceError(INVALID_INPUT, f"{where} is joined on axis {axis}, which {got} lacks")
    if like and (like.dtype, _without(like.shape, axis)) != (spec.dtype, _without(spec.shape, axis)):
        expected = describe(like.dtype, like.shape)
        raise InferenceError(
            INVALID_INPUT, f"{where}: expected {expected} like the items before it, got {got}"
        )


def _without(shape: tuple[int, ...], axis: int | None) -> tuple[int, ...]:
    return shape if axis is None else (*shape[:axis], 0, *shape[axis + 1 :])


def stack(
    items: Sequence[tuple[TensorSpec, bytes]], axis: int | None, max_bytes: int
) -> tuple[TensorSpec, bytes]:
    """Stack the items on a new first axis, or concatenate them on `axis`."""
    first = items[0][0]
    outer = math.prod(first.shape[: axis or 0])
    if sum(len(data) for _, data in items) > max_bytes or (outer > 1 and outer * len(items) > MAX_STRETCHES):
        advice = "make the window smaller, or join on an earlier axis"
        raise InferenceError(
            TOO_LARGE, f"a window of {len(items)} items of {quoted(first.name)} is too large; {advice}"
        )
    if axis is None:
        shape = (len(items), *first.shape)
    else:
        shape = (*first.shape[:axis], sum(spec.shape[axis] for spec, _ in items), *first.shape[axis + 1 :])
    views = [(memoryview(data), len(data) // (outer or 1)) for _, data in items]
    data = b"".join(view[size * index : size * (index + 1)] for index in range(outer) for view, size in views)
    return TensorSpec(first.name, first.dtype, shape), data
