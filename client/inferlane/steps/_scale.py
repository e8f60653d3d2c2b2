"""A camera may change its frames' size. A step works in the pixels of one size, so nothing moves then."""

from collections.abc import Mapping

import numpy as np

from inferlane.steps._clock import Request
from inferlane_schemas.arrays.tensors import Array


def at_one_size(
    boxes: Array, state: Mapping[str, Array] | None, request: Request, size: Array | None = None
) -> tuple[Array, dict[str, Array]]:
    """The boxes in the pixels of `size`, or else of the stream's first frame; and the entry for the state."""
    first = state.get("frame_size") if state else None
    if first is None and request.frame_size:
        first = np.array(request.frame_size)
    size = first if size is None else size
    if size is not None and request.frame_size and tuple(size) != request.frame_size:
        boxes = boxes * np.tile(size / request.frame_size, 2)
    return boxes, {} if first is None else {"frame_size": first}
