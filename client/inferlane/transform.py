"""What preparation did to an image, and the way back."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray


@dataclass(frozen=True, slots=True)
class Transform:
    """For one row: the box `source` of the frame was scaled to fill the box `target` of the model's input.

    Attributes:
        source: (x, y, width, height) in pixels of the whole frame, also when a crop was sent.
        target: (x, y, width, height) in pixels of the model's input.
    """

    source: tuple[int, int, int, int]
    target: tuple[int, int, int, int]

    def to_source(self, boxes: ArrayLike, *, clip: bool = True) -> NDArray[np.float64]:
        """Map boxes (x1, y1, x2, y2), or any other x, y pairs on the last axis, to the frame.

        Coordinates are in pixels of the model's input. `clip` keeps them within what the model saw.
        Raises `ValueError` if the last axis has an odd length.
        """
        given = np.asarray(boxes, dtype=np.float64)
        if given.ndim == 0 or given.shape[-1] % 2:
            raise ValueError(
                f"expected x, y pairs on the last axis, got shape {list(given.shape)}; "
                "leave out scores and classes, as in boxes[:, :4]"
            )
        share = (given.reshape(-1, 2) - self.target[:2]) / self.target[2:]
        if clip:
            share = share.clip(0, 1)
        points: NDArray[np.float64] = share * self.source[2:] + self.source[:2]
        return points.reshape(given.shape)
