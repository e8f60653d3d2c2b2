"""Non-maximum suppression."""

import numpy as np
from numpy.typing import ArrayLike, NDArray


def nms(
    boxes: ArrayLike,
    scores: ArrayLike,
    *,
    max_iou: float = 0.4,
    classes: ArrayLike | None = None,
    limit: int | None = None,
) -> NDArray[np.intp]:
    """The indices, best first, of the boxes (x1, y1, x2, y2) that no better kept box overlaps too much.

    Too much is an intersection over union above `max_iou`. `scores` and `classes` have a value for each box.
    With `classes`, a box suppresses only boxes of its own class. At most `limit` boxes are kept.
    """
    left = np.argsort(-np.asarray(scores, np.float64), kind="stable")
    x1, y1, x2, y2 = np.asarray(boxes, np.float64).reshape(len(left), 4).T
    areas = (x2 - x1) * (y2 - y1)
    groups = None if classes is None else np.asarray(classes)
    kept: list[int] = []
    while len(left) and (limit is None or len(kept) < limit):
        best, left = left[0], left[1:]
        kept.append(best)
        across = np.minimum(x2[left], x2[best]) - np.maximum(x1[left], x1[best])
        down = np.minimum(y2[left], y2[best]) - np.maximum(y1[left], y1[best])
        shared = np.maximum(across, 0) * np.maximum(down, 0)
        apart = shared <= max_iou * (areas[left] + areas[best] - shared)
        left = left[apart if groups is None else apart | (groups[left] != groups[best])]
    return np.array(kept, np.intp)
