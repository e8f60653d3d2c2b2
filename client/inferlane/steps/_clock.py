"""The time between a stream's requests. It comes from the requests alone, so a retry gets the same answer."""

import math
from collections.abc import Mapping
from typing import Protocol

import numpy as np

from inferlane_schemas.arrays.tensors import Array

# The defaults of every step, which must agree on when a track is lost.
DEFAULT_LOST_S = 2.0
DEFAULT_FPS = 10.0
# How far one gap moves the estimate of the stream's frame period.
_PERIOD_WEIGHT = 0.25


class Request(Protocol):
    @property
    def seq(self) -> int: ...

    @property
    def timestamp(self) -> float | None: ...

    @property
    def frame_size(self) -> tuple[int, int] | None: ...


def advance(
    state: Mapping[str, Array] | None, request: Request, fps: float, lost_s: float
) -> tuple[float, dict[str, Array]]:
    """The seconds since the previous step, and the clock's entries for the next state.

    Where a timestamp is missing, or is no later than the previous one, each `seq` counts as one frame period.
    That period is measured from earlier timestamps, or is 1 / `fps` if there were none.
    """
    timestamp = math.nan if request.timestamp is None else request.timestamp
    elapsed_s = period_s = 0.0
    if state:
        frames = max(request.seq - int(state["seq"]), 1)
        elapsed_s, period_s = timestamp - float(state["timestamp"]), float(state["period_s"])
        if not elapsed_s > 0:
            elapsed_s = frames * (period_s or 1 / fps)
        elif elapsed_s <= lost_s:
            period_s += (elapsed_s / frames - period_s) * (_PERIOD_WEIGHT if period_s else 1)
    entries = {"seq": request.seq, "timestamp": float(timestamp), "period_s": period_s}
    return elapsed_s, {name: np.array(value) for name, value in entries.items()}
