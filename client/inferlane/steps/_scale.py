"""A camera may change its frames' size. A step works in the pixels of one size, so nothing moves then."""

from collections.abc import Mapping

import numpy as np

from inferlane.steps._clock import Request
from inferlane_schemas.arrays.tensors import Array


def at_one_size(
    boxes: Array, state: Mapping[str, Array] | None, request: Request, size: Array | None = None
) -> tuple[Array, dict[str, Array]]:
    """The boxes in the pixels of `size`, or else of the stream's first frame; and the entry for the state."""
    if size is None and state:
        size = state.get("frame_size")
    if size is None:
        return boxes, {"frame_size": np.array(request.frame_size)} if request.frame_size else {}
    if request.frame_size and tuple(size) != request.frame_size:
        boxes = boxes * np.tile(size / request.frame_size, 2)
    return boxes, {"frame_size": size}
