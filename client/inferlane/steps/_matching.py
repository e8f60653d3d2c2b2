"""Decides which box continues which track.

ByteTrack pairs boxes by overlap, which fails when an object moves its own width between frames. Here a pair
is worth the log-likelihood of the box under the track's prediction, so the search widens as time passes.
"""

import numpy as np

from inferlane.steps import _motion
from inferlane_schemas.arrays.tensors import Array
from inferlane_schemas.extras import extra

# A detector's errors have heavy tails, so the likelihood is Student's t with these degrees of freedom.
_FREEDOM = 8
# The cost at which a box is as likely to be a new object. Chosen on generated scenes, as are the next three.
_NEW_OBJECT_COST = 12.0
# Weak boxes and unconfirmed tracks are often false, so they need a closer fit.
_WEAK_BOX_COST = 3.0
_UNCONFIRMED_COST = 1.5
# Objects mostly keep their course.
_CHANGE_COST = 3.0
# A box changes shape at once when something hides part of its object. With this overlap it still matches,
# but any likely pair comes first.
_ENOUGH_OVERLAP = 0.3
_OVERLAP_WORTH = 0.1


class Matcher:
    def __init__(self) -> None:
        with extra("track", "inferlane.steps:track"):
            from scipy.optimize import linear_sum_assignment
        self._assign = linear_sum_assignment

    def match(
        self,
        steady: Array,
        changed: Array,
        is_confirmed: Array,
        boxes: Array,
        is_strong: Array,
        allowed: Array,
    ) -> tuple[Array, Array]:
        """For each box, the row of its track or -1. Also [tracks,boxes]: whether `changed` fits better.

        `steady` and `changed` are each track's motion if it kept its course, and if it did not.
        Strong boxes go first, and weak boxes then continue the tracks that are left.
        """
        steady_cost, changed_cost = _costs(steady, boxes), _costs(changed, boxes) + _CHANGE_COST
        cost = np.minimum(steady_cost, changed_cost) + _UNCONFIRMED_COST * ~is_confirmed[:, None]
        likelihood = _NEW_OBJECT_COST - cost - _WEAK_BOX_COST * ~is_strong
        overlap = _overlaps(_motion.boxes_of(steady), boxes)
        worth = np.maximum(likelihood, _OVERLAP_WORTH * overlap * (overlap >= _ENOUGH_OVERLAP)) * allowed

        track_of = np.full(len(boxes), -1)
        for turn in (np.flatnonzero(is_strong), np.flatnonzero(~is_strong)):
            tracks, columns = self._assign(worth[:, turn], maximize=True)
            is_pair = worth[tracks, turn[columns]] > 0
            track_of[turn[columns[is_pair]]] = tracks[is_pair]
            worth[tracks[is_pair]] = 0
        return track_of, changed_cost < steady_cost


def _costs(motion: Array, boxes: Array) -> Array:
    """Negative log-likelihoods, [tracks,boxes]."""
    squares, vagueness = _motion.distances(motion, boxes)
    return np.asarray((_FREEDOM + 4) / 2 * np.log1p(squares / _FREEDOM) + vagueness[:, None])


def _overlaps(first: Array, second: Array) -> Array:
    """Intersection over union, [first,second]."""
    sides = np.minimum(first[:, None, 2:], second[:, 2:]) - np.maximum(first[:, None, :2], second[:, :2])
    shared = np.maximum(sides, 0).prod(axis=2)
    areas = [(boxes[:, 2:] - boxes[:, :2]).prod(axis=1) for boxes in (first, second)]
    return np.asarray(shared / (areas[0][:, None] + areas[1] - shared))
