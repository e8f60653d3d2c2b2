"""The `zones` step: events when tracks enter and leave polygons, and when they cross lines.

For each track and zone, the state holds the side on which the track was last clearly seen. That side changes
only when the track is a margin past the edge, so jitter makes no events. A missed detection changes nothing.

A track can also get to a line's other side around one of its ends. So the state holds whether the track's
latest passage was between the ends, and only then is a change of sides a crossing.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from inferlane.steps import _clock
from inferlane.steps._inputs import MAX_BOXES, MAX_TRACKS, read_boxes, read_whole_numbers
from inferlane.steps._options import number, refuse, whole_number
from inferlane.steps._scale import at_one_size
from inferlane.steps._shapes import Line, Polygon
from inferlane_schemas.arrays.tensors import Array
from inferlane_schemas.errors import INVALID_INPUT, InferenceError, quoted

_MAX_ZONES = 64
# Where each point lies in a box, as shares of its width and height.
_POINTS = {"bottom": (0.5, 1.0), "center": (0.5, 0.5), "top": (0.5, 0.0)}

# Arrays with a row for each track. `side` and `between_ends` have a column for each polygon, then each line.
Tracks = dict[str, Array]


class _Event(NamedTuple):
    kind: str
    zone: str
    id: int
    direction: str


class Zones:
    """Gives a frame's events, and each polygon's count. Its node needs `state = true` and `request = true`.

    `event`, `event_zone`, `event_id` and `event_direction` have an entry for each event. `zone` and `count`
    have one for each polygon.

    Args:
        polygons: For each name, the corners as [x, y] in pixels.
        lines: For each name, the two ends.
        frame_size: The width and height for which those are given. By default, the stream's first frame's.
        point: The point of a box that counts: `bottom`, `center` or `top`.
        margin: How far past an edge that point must be, as a share of the box's size.
        lost_s: A track that is not seen for longer leaves its polygons.
        fps: The frame rate to assume for a stream without timestamps.
    """

    def __init__(
        self,
        *,
        polygons: Mapping[str, Sequence[Sequence[float]]] | None = None,
        lines: Mapping[str, Sequence[Sequence[float]]] | None = None,
        frame_size: Sequence[int] | None = None,
        point: str = "bottom",
        margin: float = 0.15,
        lost_s: float = _clock.DEFAULT_LOST_S,
        fps: float = _clock.DEFAULT_FPS,
    ) -> None:
        polygons, lines = _read_table("polygons", polygons), _read_table("lines", lines)
        if not 1 <= (count := len(polygons) + len(lines)) <= _MAX_ZONES:
            raise ValueError(f"options polygons and lines must name 1 to {_MAX_ZONES} zones, got {count}")
        if shared := sorted(polygons.keys() & lines.keys()):
            raise ValueError(f"{quoted(shared[0])} names both a polygon and a line; rename one")
        if not isinstance(point, str) or point not in _POINTS:
            refuse("point", '"bottom", "center" or "top"', point)
        self._polygons = {name: Polygon(f"polygons.{name}", each) for name, each in polygons.items()}
        self._lines = {name: Line(f"lines.{name}", each) for name, each in lines.items()}
        self._frame_size = None if frame_size is None else _read_size(frame_size)
        self._point = np.array(_POINTS[point])
        self._margin = number("margin", margin, 0, 10)
        self._lost_s = number("lost_s", lost_s, 0.001, 3600)
        self._fps = number("fps", fps, 0.001, 10_000)
        # A state can outlive the options. These keys name its columns, so a moved line starts afresh.
        self._keys = [
            *polygons,
            *(
                f"{name} {point} {line.ends.tolist()} {self._frame_size}"
                for name, line in self._lines.items()
            ),
        ]

    # `state` and `request` have no defaults, so that a node that lacks either key is refused at start-up.
    def __call__(
        self, boxes: Array, id: Array, *, state: Mapping[str, Array] | None, request: _clock.Request
    ) -> dict[str, Any]:
        boxes, ids = _read_tracked(boxes, id)
        boxes, size = at_one_size(boxes, state, request, self._frame_size)
        sizes = boxes[:, 2:] - boxes[:, :2]
        points = boxes[:, :2] + sizes * self._point
        elapsed_s, clock = _clock.advance(state, request, self._fps, self._lost_s)

        tracks = self._restore(state)
        tracks["unseen_s"] += elapsed_s
        tracks, events = self._forget(tracks, tracks["unseen_s"] > self._lost_s)
        tracks, rows = self._admit(tracks, ids, points)
        events += self._visit_polygons(tracks, rows, points, sizes)
        events += self._cross_lines(tracks, rows, points, sizes)
        tracks["point"][rows], tracks["unseen_s"][rows] = points, 0
        recency = np.argsort(np.argsort(tracks["unseen_s"], kind="stable"))
        tracks, evicted = self._forget(tracks, recency >= MAX_TRACKS)
        events += evicted

        return {
            "event": np.array([event.kind for event in events], object),
            "event_zone": np.array([event.zone for event in events], object),
            "event_id": np.array([event.id for event in events], np.int64),
            "event_direction": np.array([event.direction for event in events], object),
            "zone": np.array(list(self._polygons), object),
            "count": (tracks["side"][:, : len(self._polygons)] > 0).sum(axis=0, dtype=np.int64),
            "state": {**tracks, **clock, **size, "keys": np.array(self._keys, object)},
        }

    def _new_tracks(self, ids: Array, points: Array) -> Tracks:
        return {
            "id": ids.copy(),
            "point": points.copy(),
            "unseen_s": np.zeros(len(ids)),
            "side": np.zeros((len(ids), len(self._keys)), np.int8),
            "between_ends": np.zeros((len(ids), len(self._keys)), bool),
        }

    def _restore(self, state: Mapping[str, Array] | None) -> Tracks:
        """A copy of the state's tracks, with columns for the present zones."""
        if not state:
            return self._new_tracks(np.empty(0, np.int64), np.empty((0, 2)))
        tracks = self._new_tracks(state["id"], state["point"])
        tracks["unseen_s"][:] = state["unseen_s"]
        for old, key in enumerate(state["keys"].tolist()):
            if key in self._keys:
                for name in ("side", "between_ends"):
                    tracks[name][:, self._keys.index(key)] = state[name][:, old]
        return tracks

    def _admit(self, tracks: Tracks, ids: Array, points: Array) -> tuple[Tracks, Array]:
        """Add the ids that are new. Also gives the row of each id."""
        row_of = {each: row for row, each in enumerate(tracks["id"].tolist())}
        rows = np.array([row_of.setdefault(each, len(row_of)) for each in ids.tolist()], np.intp)
        is_new = rows >= len(tracks["id"])
        new = self._new_tracks(ids[is_new], points[is_new])
        return {name: np.concatenate([tracks[name], new[name]]) for name in tracks}, rows

    def _forget(self, tracks: Tracks, is_gone: Array) -> tuple[Tracks, list[_Event]]:
        events = [
            _Event("leave", name, int(tracks["id"][row]), "lost")
            for row in np.flatnonzero(is_gone)
            for column, name in enumerate(self._polygons)
            if tracks["side"][row, column] > 0
        ]
        return {name: values[~is_gone] for name, values in tracks.items()}, events

    def _visit_polygons(self, tracks: Tracks, rows: Array, points: Array, sizes: Array) -> list[_Event]:
        leaves, enters = [], []
        for column, (name, polygon) in enumerate(self._polygons.items()):
            before, now = tracks["side"][rows, column], polygon.sides(points, sizes, self._margin)
            tracks["side"][rows, column] = np.where(now == 0, before, now)
            ids = tracks["id"][rows]
            leaves += [_Event("leave", name, int(each), "out") for each in ids[(before > 0) & (now < 0)]]
            enters += [_Event("enter", name, int(each), "in") for each in ids[(before <= 0) & (now > 0)]]
        return leaves + enters

    def _cross_lines(self, tracks: Tracks, rows: Array, points: Array, sizes: Array) -> list[_Event]:
        events = []
        for column, (name, line) in enumerate(self._lines.items(), len(self._polygons)):
            changes, between_ends = line.passages(tracks["point"][rows], points)
            tracks["between_ends"][rows[changes], column] = between_ends[changes]
            before, now = tracks["side"][rows, column], line.sides(points, sizes, self._margin)
            tracks["side"][rows, column] = np.where(now == 0, before, now)
            crossed = (before * now < 0) & tracks["between_ends"][rows, column]
            for each, side in zip(tracks["id"][rows[crossed]], now[crossed], strict=True):
                events.append(_Event("cross", name, int(each), "to_right" if side > 0 else "to_left"))
        return events


def _read_table(option: str, table: object) -> Mapping[str, Any]:
    if table is None:
        return {}
    if not (isinstance(table, Mapping) and all(isinstance(name, str) and name for name in table)):
        refuse(option, "a table from names to lists of points", table)
    return table


def _read_size(size: object) -> Array:
    if not (isinstance(size, list | tuple) and len(size) == 2):
        refuse("frame_size", "a width and a height, such as [1280, 720]", size)
    return np.array([whole_number("frame_size's width or height", each, 1, 1 << 26) for each in size])


def _read_tracked(given_boxes: object, given_ids: object) -> tuple[Array, Array]:
    """The usable boxes that have an id, and their ids."""
    boxes, is_usable = read_boxes(given_boxes)
    ids = read_whole_numbers("id", given_ids, len(boxes))
    is_tracked = is_usable & (ids >= 0)
    boxes, ids = boxes[is_tracked], ids[is_tracked]
    if len(ids) > MAX_BOXES:
        raise InferenceError(INVALID_INPUT, f"zones takes up to {MAX_BOXES} boxes with ids, got {len(ids)}")
    values, counts = np.unique(ids, return_counts=True)
    if len(repeated := values[counts > 1]):
        raise InferenceError(
            INVALID_INPUT,
            f'input "id": {repeated[0]} is on several boxes; give the ids of one frame\'s tracks',
        )
    return boxes, ids
