"""Checks of the detections that a step is given. They raise `invalid_input`."""

from typing import NoReturn

import numpy as np

from inferlane_schemas.arrays.tensors import Array, dtype_name
from inferlane_schemas.errors import INVALID_INPUT, InferenceError
from inferlane_schemas.wire.sizes import describe

# The most boxes that a step follows in one frame, and the most tracks that it remembers for one stream.
MAX_BOXES = 500
MAX_TRACKS = 1000
# Coordinates and sides within these bounds neither overflow nor vanish when they are squared and divided.
MAX_COORDINATE = 1e9
_MIN_SIDE = 1e-6


def read_boxes(value: object) -> tuple[Array, Array]:
    """The boxes as float64 [K,4], and for each whether it is finite and has an area."""
    if isinstance(value, np.ndarray) and value.shape == (0,):
        value = np.empty((0, 4))
    if not (isinstance(value, np.ndarray) and value.dtype.kind in "fiu" and value.shape[1:] == (4,)):
        _refuse("boxes", "numbers [K,4], as x1, y1, x2, y2 in one frame", value)
    with np.errstate(all="ignore"):
        boxes = value.astype(np.float64)
        has_area = (boxes[:, 2:] - boxes[:, :2] >= _MIN_SIDE).all(axis=1)
        return boxes, np.asarray(has_area & (np.abs(boxes) <= MAX_COORDINATE).all(axis=1))


def read_numbers(name: str, value: object, count: int) -> Array:
    if not (isinstance(value, np.ndarray) and value.dtype.kind in "fiu" and value.shape == (count,)):
        _refuse(name, f"numbers [{count}], one for each box", value)
    return value


def read_whole_numbers(name: str, value: object, count: int) -> Array:
    """As int64. Floats are accepted, since many detectors give their classes that way."""
    numbers = read_numbers(name, value, count)
    with np.errstate(all="ignore"):
        whole = numbers.astype(np.int64)
    if len(others := numbers[whole != numbers]):
        raise InferenceError(INVALID_INPUT, f'input "{name}": expected whole numbers, got {others[0]}')
    return whole


def _refuse(name: str, expected: str, value: object) -> NoReturn:
    got = describe(dtype_name(value), value.shape) if isinstance(value, np.ndarray) else type(value).__name__
    raise InferenceError(INVALID_INPUT, f'input "{name}": expected {expected}; got {got}')
