"""Polygons and lines, and where the points of tracks lie in relation to them.

A detector's jitter is in proportion to the box. So a margin is measured in the box's own units: in widths
across, and in heights down.
"""

import numpy as np

from inferlane.steps._inputs import MAX_COORDINATE
from inferlane.steps._options import number, refuse
from inferlane_schemas.arrays.tensors import Array

_MAX_CORNERS = 256
# Horizontal cuts through a polygon, on which its deepest point is sought.
_CUTS = 16


class Polygon:
    def __init__(self, option: str, corners: object) -> None:
        self._starts = _read_points(option, corners, 3, _MAX_CORNERS)
        self._edges = np.roll(self._starts, -1, axis=0) - self._starts
        self._depth = self._greatest_depth()
        if self._depth < 1e-6:
            refuse(option, "a polygon with an area", corners)

    def sides(self, points: Array, sizes: Array, margin: float) -> Array:
        """For each point: 1 if it is clearly inside, -1 if it is clearly outside, and otherwise 0."""
        is_inside = (self._cuts(points[:, 1]) > points[:, :1]).sum(axis=1) % 2 == 1
        is_clear = self._distances(points, sizes) >= margin
        # Otherwise a polygon that is narrower than two margins could never be entered.
        is_clear |= is_inside & (self._distances(points, np.ones_like(points)) >= self._depth / 2)
        return np.where(is_inside, 1, -1) * is_clear

    def _cuts(self, heights: Array) -> Array:
        """The x at which each edge meets each height, or NaN: [heights,edges]."""
        (x, y), (across, down) = self._starts.T, self._edges.T
        meets = (y > heights[:, None]) != (np.roll(y, -1) > heights[:, None])
        return np.where(meets, x + (heights[:, None] - y) * across / np.where(down == 0, 1, down), np.nan)

    def _distances(self, points: Array, units: Array) -> Array:
        """From each point to the nearest edge, in that point's units of x and y."""
        offsets, edges = (points[:, None] - self._starts) / units[:, None], self._edges / units[:, None]
        along = (offsets * edges).sum(axis=2) / np.maximum((edges**2).sum(axis=2), 1e-100)
        apart = offsets - along.clip(0, 1)[..., None] * edges
        return np.asarray(np.sqrt((apart**2).sum(axis=2).min(axis=1)))

    def _greatest_depth(self) -> float:
        """About how far from every edge a point inside can be, in pixels."""
        heights = np.linspace(self._starts[:, 1].min(), self._starts[:, 1].max(), _CUTS + 1)[1:-1]
        cuts = np.sort(self._cuts(heights), axis=1)
        middles = (cuts[:, :-1:2] + cuts[:, 1::2]) / 2
        rows, columns = np.nonzero(np.isfinite(middles))
        points = np.column_stack([middles[rows, columns], heights[rows]])
        return float(self._distances(points, np.ones_like(points)).max(initial=0))


class Line:
    """Left and right are those of someone who walks over the picture from the first end to the second."""

    def __init__(self, option: str, ends: object) -> None:
        self.ends = _read_points(option, ends, 2, 2)
        self._along = self.ends[1] - self.ends[0]
        if np.abs(self._along).max() < 1e-6:
            refuse(option, "two different points", ends)
        self._rightward = np.array([-self._along[1], self._along[0]])

    def sides(self, points: Array, sizes: Array, margin: float) -> Array:
        """For each point: 1 if it is clearly to the right, -1 if clearly to the left, and otherwise 0."""
        offsets = self._offsets(points)
        is_clear = np.abs(offsets) >= margin * np.linalg.norm(self._rightward * sizes, axis=1)
        return np.asarray(np.where(offsets > 0, 1, -1) * is_clear)

    def passages(self, before: Array, after: Array) -> tuple[Array, Array]:
        """For each move: whether it changes sides, and if so, whether it does that between the ends."""
        first, second = self._offsets(before), self._offsets(after)
        changes = (first > 0) != (second > 0)
        met = before + (after - before) * (first / np.where(changes, first - second, 1))[:, None]
        along = ((met - self.ends[0]) * self._along).sum(axis=1) / (self._along**2).sum()
        return changes, (along >= 0) & (along <= 1)

    def _offsets(self, points: Array) -> Array:
        return np.asarray(((points - self.ends[0]) * self._rightward).sum(axis=1))


def _read_points(option: str, points: object, least: int, most: int) -> Array:
    if not (
        isinstance(points, list | tuple)
        and least <= len(points) <= most
        and all(isinstance(point, list | tuple) and len(point) == 2 for point in points)
    ):
        count = least if least == most else f"{least} to {most}"
        refuse(option, f"a list of {count} points, each [x, y] in pixels", points)
    name = f"{option}'s coordinate"
    return np.array([[number(name, each, -MAX_COORDINATE, MAX_COORDINATE) for each in p] for p in points])
