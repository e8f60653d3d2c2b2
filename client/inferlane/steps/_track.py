"""The `track` step: an id for each detection, which lasts as long as its object is in view.

The plan is ByteTrack's (Zhang et al., 2022). A Kalman filter predicts each track. Boxes with high scores are
matched first, and those with low scores may then continue a track, but never start one. A new track gets its
id once it is confirmed, and a track that is not seen is kept for a time.

Each track has two predictions: `steady` if the object keeps its course, and `changed` if it stopped, started
or turned since it was last seen. The one that fits the next box better goes on.

No tracking library fits a step, whose state must be plain arrays. trackers 2.6 takes timestamps, but keeps
its tracks as Python objects, and needs supervision and the desktop build of OpenCV. norfair 2.3 counts
frames instead of seconds, and needs numpy 1. motpy has had no release since 2021.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from inferlane.steps import _clock, _motion
from inferlane.steps._inputs import MAX_BOXES, MAX_TRACKS, read_boxes, read_numbers, read_whole_numbers
from inferlane.steps._matching import Matcher
from inferlane.steps._options import number, refuse, whole_number
from inferlane.steps._scale import at_one_size
from inferlane_schemas.arrays.tensors import Array
from inferlane_schemas.errors import INVALID_INPUT, InferenceError

NO_ID = -1
# An unconfirmed track ends when it is missed in more frames in a row than this.
_UNCONFIRMED_MISSES = 1

# Arrays with a row for each track.
Tracks = dict[str, Array]


class Track:
    """Gives `id`, int64 [K]: each box's track, or -1. Its node needs `state = true` and `request = true`.

    Args:
        high_score: A box with at least this score can start a track.
        low_score: A box with a lower score is ignored.
        confirm: A track gets its id when it has been seen in this many frames.
        lost_s: A track ends when it has not been seen for longer.
        fps: The frame rate to assume for a stream without timestamps.
        alike: Lists of classes that count as one, for objects that the detector confuses.
    """

    def __init__(
        self,
        *,
        high_score: float = 0.5,
        low_score: float = 0.1,
        confirm: int = 2,
        lost_s: float = _clock.DEFAULT_LOST_S,
        fps: float = _clock.DEFAULT_FPS,
        alike: Sequence[Sequence[int]] = (),
    ) -> None:
        self._high_score = number("high_score", high_score, 0, 1)
        self._low_score = number("low_score", low_score, 0, 1)
        if low_score > high_score:
            refuse("low_score", f"at most high_score, which is {high_score}", low_score)
        self._confirm = whole_number("confirm", confirm, 1, 1000)
        self._lost_s = number("lost_s", lost_s, 0.001, 3600)
        self._fps = number("fps", fps, 0.001, 10_000)
        self._group_of = _read_groups(alike)
        self._matcher = Matcher()

    # `state` and `request` have no defaults, so that a node that lacks either key is refused at start-up.
    def __call__(
        self,
        boxes: Array,
        score: Array,
        index: Array,
        row: Array,
        *,
        state: Mapping[str, Array] | None,
        request: _clock.Request,
    ) -> dict[str, Any]:
        boxes, is_usable = read_boxes(boxes)
        score = read_numbers("score", score, len(boxes))
        index = read_whole_numbers("index", index, len(boxes))
        _check_one_frame(read_whole_numbers("row", row, len(boxes)))
        usable = np.flatnonzero(is_usable & np.isfinite(score) & (score >= self._low_score))
        best = usable[np.argsort(-score[usable].astype(np.float64), kind="stable")[:MAX_BOXES]]

        boxes, size = at_one_size(boxes[best], state, request)
        elapsed_s, clock = _clock.advance(state, request, self._fps, self._lost_s)
        tracks = self._predict(state, elapsed_s)
        tracks, track_of = self._observe(tracks, boxes, score[best] >= self._high_score, index[best])

        # A step starts fewer than MAX_TRACKS tracks. So no id is used again, even if the state is reset.
        next_id = int(state["next_id"]) if state else request.seq * MAX_TRACKS + 1
        confirmed = np.flatnonzero((tracks["id"] == NO_ID) & (tracks["hits"] >= self._confirm))
        tracks["id"][confirmed] = next_id + np.arange(len(confirmed))

        ids = np.full(len(score), NO_ID, np.int64)
        ids[best[track_of >= 0]] = tracks["id"][track_of[track_of >= 0]]
        return {
            "id": ids,
            "state": {**_prune(tracks), **clock, **size, "next_id": np.array(next_id + len(confirmed))},
        }

    def _predict(self, state: Mapping[str, Array] | None, elapsed_s: float) -> Tracks:
        """A copy of the tracks that are still alive, moved to the present and counted as missed."""
        tracks = _new_tracks(np.empty((0, 4)), np.empty(0, np.int64))
        if state:
            is_alive = state["unseen_s"] + elapsed_s <= self._lost_s
            tracks = {name: state[name][is_alive] for name in tracks}
            for name in ("steady", "changed"):
                tracks[name] = _motion.predict(tracks[name], elapsed_s)
            tracks["unseen_s"] += elapsed_s
            tracks["misses"] += 1
        return tracks

    def _observe(self, tracks: Tracks, boxes: Array, is_strong: Array, index: Array) -> tuple[Tracks, Array]:
        """Continue and start tracks. Also gives, for each box, the row of its track or -1."""
        allowed = self._groups(tracks["index"])[:, None] == self._groups(index)
        steady, changed, is_confirmed = tracks["steady"], tracks["changed"], tracks["id"] != NO_ID
        track_of, has_changed = self._matcher.match(steady, changed, is_confirmed, boxes, is_strong, allowed)
        matched = np.flatnonzero(track_of >= 0)
        seen = track_of[matched]
        likelier = np.where(has_changed[seen, matched, None, None], changed[seen], steady[seen])
        steady[seen] = _motion.correct(likelier, boxes[matched])
        changed[seen] = _motion.change_course(steady[seen])
        tracks["hits"][seen] += 1
        tracks["misses"][seen] = tracks["unseen_s"][seen] = 0

        is_new = is_strong & (track_of < 0)
        if not is_new.any():
            return tracks, track_of
        track_of[is_new] = len(tracks["id"]) + np.arange(is_new.sum())
        new = _new_tracks(boxes[is_new], index[is_new])
        return {name: np.concatenate([tracks[name], new[name]]) for name in tracks}, track_of

    def _groups(self, index: Array) -> Array:
        return np.array([self._group_of.get(each, each) for each in index.tolist()], np.int64)


def _new_tracks(boxes: Array, index: Array) -> Tracks:
    motion = _motion.start(boxes)
    return {
        "id": np.full(len(boxes), NO_ID, np.int64),
        "index": index,
        "steady": motion,
        "changed": motion.copy(),
        "hits": np.ones(len(boxes), np.int64),
        "misses": np.zeros(len(boxes), np.int64),
        "unseen_s": np.zeros(len(boxes)),
    }


def _prune(tracks: Tracks) -> Tracks:
    """Drop unconfirmed tracks that were missed too often, and past the limit, those unseen for longest."""
    kept = np.flatnonzero((tracks["id"] != NO_ID) | (tracks["misses"] <= _UNCONFIRMED_MISSES))
    kept = np.sort(kept[np.argsort(tracks["unseen_s"][kept], kind="stable")[:MAX_TRACKS]])
    return {name: values[kept] for name, values in tracks.items()}


def _check_one_frame(row: Array) -> None:
    if len(others := row[row != 0]):
        raise InferenceError(
            INVALID_INPUT,
            f"track follows one frame in each request, but a box is from row {others[0]}; "
            "send frames one at a time, in a stream for each camera",
        )


def _read_groups(alike: object) -> dict[int, int]:
    """For each listed class, the first class of its list."""
    if not (isinstance(alike, list | tuple) and all(isinstance(group, list | tuple) for group in alike)):
        refuse("alike", "lists of class numbers, such as [[2, 5, 7]]", alike)
    classes = [whole_number("alike's class", each, 0, 2**31 - 1) for group in alike for each in group]
    if len(set(classes)) < len(classes):
        refuse("alike", "lists that name each class once", alike)
    return {each: group[0] for group in alike for each in group}
