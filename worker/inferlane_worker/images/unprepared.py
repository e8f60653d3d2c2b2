"""Images that wait, as they came, until their batch is assembled and they can be written straight into it."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from msgspec.structs import astuple

from inferlane_schemas.arrays.tensors import Array
from inferlane_schemas.wire.codec import Buffer
from inferlane_worker.images.preparer import ImagePreparer


@dataclass(frozen=True, slots=True)
class Unprepared:
    """Stands in for an array of `shape` (units, rows, ...). Each unit is a payload and its first row."""

    preparer: ImagePreparer
    units: list[tuple[Buffer, int]]
    unit_shape: tuple[int, ...]

    def __getitem__(self, units: slice) -> Unprepared:
        return Unprepared(self.preparer, self.units[units], self.unit_shape)

    def rows_of(self, unit: int) -> Unprepared:
        """One package, with each of its rows as a unit."""
        payload, rows = self.units[unit][0], self.unit_shape[0]
        return Unprepared(self.preparer, [(payload, row) for row in range(rows)], (1, *self.unit_shape[1:]))

    def write(self, out: Array) -> Array:
        """Fill `out` with all rows, and return their transforms as int32 [units, rows, 8]."""
        rows = self.unit_shape[0]
        if rows < self.preparer.rows:
            # Rows of one package, in one call, so that an encoded frame is decoded once.
            transforms = list(self.preparer.write(self.units[0][0], out, self.units[0][1]))
        else:
            transforms = []
            for index, (payload, _) in enumerate(self.units):
                transforms += self.preparer.write(payload, out[index * rows : (index + 1) * rows])
        boxes = [(*astuple(transform.source), *astuple(transform.target)) for transform in transforms]
        return np.array(boxes, np.int32).reshape(len(self.units), rows, 8)
