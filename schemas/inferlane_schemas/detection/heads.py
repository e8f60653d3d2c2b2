"""What the decoders of a head (a detector's last layers) take and give, and the checks that they share."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from inferlane_schemas.arrays.tensors import Array
from inferlane_schemas.errors import quoted
from inferlane_schemas.wire.metadata import read_literal

# Quantised models overshoot the range of a score a little.
_SCORE_SLACK = 0.05
# Coordinates that run from 0 to 1 stay below this, even for a box that reaches beyond the image.
MAX_SHARE = 4.0
_OTHER_TASKS = ("segment", "pose", "obb", "classify")
_literal = lru_cache(maxsize=64)(read_literal)


class WrongHead(Exception):
    """The outputs are not of the kind asked for. The message says why, unless their shapes show it."""


@dataclass(frozen=True)
class Declared:
    """What the model's metadata says of its head. None where it is silent."""

    classes: int | None
    end_to_end: bool | None
    # It has the keys that the exporters of YOLOv5 and Ultralytics write, and that of YOLOv7 does not.
    by_ultralytics: bool


def read_metadata(metadata: Mapping[str, str]) -> Declared:
    """Read the ONNX metadata of Ultralytics and YOLOv5, whose values are Python literals."""
    task = metadata.get("task", "detect")
    if task in _OTHER_TASKS or (task != "detect" and metadata.get("author") == "Ultralytics"):
        raise WrongHead(f"its metadata gives the task {quoted(task)}; use a model that was made to detect")
    if metadata.get("head") == "RTDETRDecoder":
        raise WrongHead("its metadata names Ultralytics' RT-DETR head, which is not supported")
    names, arguments, end_to_end = (_literal(metadata.get(key, "")) for key in ("names", "args", "end2end"))
    # An export with nms=True gives finished boxes too.
    if isinstance(arguments, dict) and arguments.get("nms") is True:
        end_to_end = True
    return Declared(
        classes=len(names) if names and isinstance(names, dict | list) else None,
        end_to_end=end_to_end if isinstance(end_to_end, bool) else None,
        by_ultralytics=metadata.keys() >= {"stride", "names"},
    )


class Head(NamedTuple):
    outputs: list[Array]
    # Empty if the caller gave the outputs without their names.
    names: list[str]
    width: int
    height: int
    min_score: float
    declared: Declared
    # How many classes its decoder has found it to score. A head of finished boxes does not show that.
    class_counts: set[int]

    def named(self, *names: str) -> list[Array] | None:
        """The outputs of these names, if it has them all."""
        if all(name in self.names for name in names):
            return [self.outputs[self.names.index(name)] for name in names]
        return None


class Candidates(NamedTuple):
    """One image's boxes, as corners in pixels."""

    boxes: Array
    scores: Array
    classes: Array
    # True if the head gives many boxes for one object, and leaves it to the caller to suppress them.
    has_duplicates: bool


def require(condition: object) -> None:
    if not condition:
        raise WrongHead


def corners(centres: Array, sizes: Array) -> Array:
    half = sizes / 2
    return np.concatenate([centres - half, centres + half], axis=1)


def highest(values: Array) -> float:
    """At least 0. NaN is passed over, here and in the other checks, since its box is left out later."""
    # `max` is several times quicker than `fmax`, but gives NaN if it meets one.
    most = float(values.max(initial=0))
    return float(np.fmax.reduce(values, axis=None, initial=0)) if math.isnan(most) else most


def check_scores(scores: Array, explanation: str, best: Array | None = None) -> None:
    """`best`, the maxima along an axis, saves reading all scores for their highest."""
    least = float(scores.min(initial=0))
    high = highest(scores if best is None or math.isnan(least) else best)
    low = float(np.fmin.reduce(scores, axis=None, initial=0)) if math.isnan(least) else least
    if low < -_SCORE_SLACK or high > 1 + _SCORE_SLACK:
        worst = low if low < -_SCORE_SLACK else high
        raise WrongHead(f"scores run from 0 to 1, but it has {worst:.3g}; {explanation}")


def are_whole(values: Array) -> bool:
    return not (values % 1 > 0).any()
