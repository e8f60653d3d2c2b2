"""How a model's requests are padded: which axes grow, to what, and which shrink again."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from inferlane_schemas.arrays.tensors import Array

# The default buckets: the first one's length, and the factor from each to the next. A larger factor lets
# more requests share a batch, and wastes more work on padding.
_SHORTEST_BUCKET = 8
_BUCKET_GROWTH = 1.25


@dataclass(frozen=True)
class Padding:
    axis: int
    values: Mapping[str, float]
    # The axis of each output that is cut back to the request's own length.
    trim: Mapping[str, int]
    buckets: tuple[int, ...]
    growth: float = _BUCKET_GROWTH
    least_step: int = 1

    def bucket(self, length: int) -> int:
        """The longest length that shares a batch with this one."""
        if self.buckets:
            return next((bucket for bucket in self.buckets if bucket >= length), length)
        bucket = _SHORTEST_BUCKET
        while bucket < length:
            bucket = max(bucket + self.least_step, math.ceil(bucket * self.growth))
        return bucket

    def trimmed(self, name: str, output: Array, length: int) -> Array:
        axis = self.trim.get(name)
        return output if axis is None else output[(slice(None),) * axis + (slice(length),)]
