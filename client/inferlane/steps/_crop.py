"""Cuts detections out of their frame, for a second model."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from inferlane.steps._inputs import read_boxes, read_whole_numbers
from inferlane.steps._options import number, refuse, whole_number
from inferlane_schemas.arrays.frame import Frame, rows_of
from inferlane_schemas.arrays.tensors import Array
from inferlane_schemas.errors import INVALID_INPUT, InferenceError
from inferlane_schemas.wire.images import MAX_ROWS


class Crop:
    """Gives `crops`, and `which`: for each crop, the position of its box.

    Args:
        classes: The only class numbers to cut out.
        min_size: The least width and height of a box within its frame, in pixels.
        margin: How much to add on each side, as a share of the box's width or height.
        limit: The most crops for one request. Earlier boxes go first.
    """

    # The worker refuses a node that lacks these keys.
    node_keys = ("frames",)

    def __init__(
        self, classes: Sequence[int] | None = None, min_size: float = 1, margin: float = 0, limit: int = 100
    ) -> None:
        if not (classes is None or (isinstance(classes, list | tuple) and classes)):
            refuse("classes", "a list of class numbers", classes)
        if any(isinstance(each, str) for each in classes or ()):
            refuse("classes", "class numbers (the model's detect.classes takes names)", classes)
        self._classes = classes and [whole_number("classes", each, 0, 1 << 24) for each in classes]
        self._min_size = number("min_size", min_size, 1, 1e6)
        self._margin = number("margin", margin, 0, 10)
        self._limit = whole_number("limit", limit, 1, MAX_ROWS)

    def __call__(self, frame: object, boxes: object, index: object, row: object) -> dict[str, Any]:
        frames = _frames(frame)
        corners, wanted = read_boxes(boxes)
        classes = read_whole_numbers("index", index, len(corners))
        rows = read_whole_numbers("row", row, len(corners))
        if len(strays := rows[(rows < 0) | (rows >= len(frames))]):
            raise InferenceError(
                INVALID_INPUT, f"a box is in row {strays[0]}, but there are {len(frames)} frames"
            )
        if self._classes:
            wanted &= np.isin(classes, self._classes)
        which = np.flatnonzero(wanted)
        places = np.array([(*each.origin, each.width, each.height) for each in frames]).reshape(-1, 4)
        origins, sizes = np.split(places[rows[which]], 2, axis=1)
        starts, ends = corners[which, :2] - origins, corners[which, 2:] - origins
        is_large = (ends.clip(0, sizes) - starts.clip(0, sizes) >= self._min_size).all(axis=1)
        margins = (ends - starts) * self._margin
        starts, ends = np.floor(starts - margins).clip(0, sizes), np.ceil(ends + margins).clip(0, sizes)
        cuts: Array = np.column_stack([starts, ends - starts]).astype(np.int64)[is_large][: self._limit]
        which = which[is_large][: self._limit]
        crops = [frames[rows[box]].crop(*cut) for box, cut in zip(which, cuts.tolist(), strict=True)]
        return {"crops": crops, "which": which.astype(np.int64)}


def _frames(value: object) -> list[Frame]:
    """One frame for each row."""
    if isinstance(value, np.ndarray) and not value.size:
        return []
    frames: list[Any] = value if isinstance(value, list) else [value]
    if not all(isinstance(each, Frame) for each in frames):
        raise InferenceError(
            INVALID_INPUT, 'input "frame" is an array; send a Frame, as in Frame.rgb(pixels)'
        )
    return [row for each in frames for row in rows_of(each)]
