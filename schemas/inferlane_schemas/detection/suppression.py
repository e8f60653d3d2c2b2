"""Non-maximum suppression: of boxes that overlap, the best one stays.

The best few boxes are settled among themselves in plain Python, since a call to numpy costs as much as a
hundred pairs do there. Most pictures have no more. Otherwise numpy removes those of the rest that the kept
ones overlap, and the next few follow.
"""

from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import ArrayLike, NDArray

from inferlane_schemas.arrays.tensors import Array

# One step settles at most so many boxes, and compares about so many pairs.
_FEW, _PAIRS = 64, 1 << 15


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
    left = (-np.asarray(scores, np.float64)).argsort(kind="stable")
    corners = np.asarray(boxes).reshape(len(left), 4)
    groups = np.zeros(len(left)) if classes is None else np.asarray(classes)
    most, kept = len(left) if limit is None else limit, list[int]()
    while len(left) and len(kept) < most:
        count = min(_FEW, _PAIRS // len(left) + 1)
        few, left = left[:count], left[count:]
        described = zip(few.tolist(), corners.take(few, 0).tolist(), groups.take(few).tolist(), strict=True)
        kept += (settled := list(_not_overlapped(described, max_iou)))
        if len(left):
            overlaps = _overlaps(corners[settled], corners[left], max_iou)
            left = left[~(overlaps & (groups[settled, None] == groups[left])).any(axis=0)]
    return np.array(kept[:most], np.intp)


def _not_overlapped(best_first: Iterable[tuple[int, list[float], object]], max_iou: float) -> Iterator[int]:
    """Takes each box's index, corners and class."""
    kept: dict[object, list[tuple[float, float, float, float, float]]] = {}
    for index, (x1, y1, x2, y2), group in best_first:
        area, rivals = (x2 - x1) * (y2 - y1), kept.setdefault(group, [])
        for left, top, right, bottom, other_area in rivals:
            if left < x2 and x1 < right and top < y2 and y1 < bottom:
                # `min` and `max` would take three times as long.
                across = (x2 if x2 < right else right) - (x1 if x1 > left else left)
                shared = across * ((y2 if y2 < bottom else bottom) - (y1 if y1 > top else top))
                if across > 0 and shared > 0 and shared > max_iou * (area + other_area - shared):
                    break
        else:
            rivals.append((x1, y1, x2, y2, area))
            yield index


def _overlaps(some: Array, others: Array, max_iou: float) -> Array:
    """The same test for all pairs, as [some,others]."""
    a, b = some.T.astype(np.float64, order="C")[:, :, None], others.T.astype(np.float64, order="C")[:, None]
    across, down = np.maximum(np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2]), 0)
    shared, areas = across * down, (a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1])
    return np.asarray((shared > 0) & (shared > max_iou * (areas - shared)))
