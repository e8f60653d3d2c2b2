"""When the broker's loop rests from its clients, and leaves their messages in the socket for a moment.

A turn that takes one message runs on cold caches, and costs several times what one more message would. So
while runs come quickly, the loop reads its clients only every few milliseconds. The rest must be brief beside
what every model's recent requests can bear. A stream that pauses between requests, as a camera's does, can
bear a share of that pause. Any request can bear a share of the time for which its model's workers are busy.
"""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from inferlane_broker.scheduling.catalog import ModelState
from inferlane_schemas.wire.client import Run

# The loop cannot time a briefer rest.
_LEAST_S, _MOST_S = 0.002, 0.016
_OF_PAUSE, _OF_BACKLOG, _OF_DEADLINE = 0.1, 0.5, 0.05
# A rest must gather this many runs, on average, to save a turn.
_RUNS = 2
# After finding that no rest is in order, the loop may try again this soon.
_RETRY_S = 0.005
# Runs are remembered for one or two such spans. Somebody waits for a call, so that is remembered for longer.
_SPAN_S, _CALL_S = 0.1, 600.0


@dataclass(slots=True)
class _Least:
    """Among one model's runs in one span."""

    pause_s: float = math.inf
    ttl_ms: float = math.inf


def _bearable_s(model: ModelState, least: _Least, now: float) -> float:
    if any(replica.credit.max_wait_s == 0 for replica in model.replicas):
        return 0.0
    backlogs = (replica.backlog(now) for replica in model.replicas)
    backlog_s = min((total_s - spent_s for total_s, spent_s in backlogs), default=0.0)
    return min(_OF_DEADLINE * least.ttl_ms / 1000, max(_OF_PAUSE * least.pause_s, _OF_BACKLOG * backlog_s))


class Resting:
    def __init__(self, models: Mapping[str, ModelState]) -> None:
        # The end of the latest rest, and the time before which `begin` need not be called.
        self.until = self.begin_at = -math.inf
        # The length of that rest, while what came during it is being read.
        self.unread_s = 0.0
        self._models = models
        # By model: this span's runs, what must be remembered of earlier ones, and the time of the last call.
        self._recent = defaultdict[str, _Least](_Least)
        self._earlier = defaultdict[str, _Least](_Least)
        self._called_at: dict[str, float] = {}
        self._runs, self._span_began, self._rate = 0, -math.inf, 0.0
        self._asked_at = -math.inf

    def on_run(self, model: str, run: Run, pause_s: float | None, now: float) -> None:
        """`pause_s` is how long an ordered stream has had nothing pending. A call has none."""
        least = self._recent[model]
        self._runs += 1
        if pause_s is None or run.priority > 0:
            self._called_at[model], least.pause_s = now, 0.0
        elif pause_s < least.pause_s:
            least.pause_s = pause_s
        if run.ttl_ms is not None and run.ttl_ms < least.ttl_ms:
            least.ttl_ms = run.ttl_ms

    def on_question(self, now: float) -> None:
        """A client waits for a reply, and may then ask something else."""
        self._asked_at = now

    def begin(self, now: float) -> None:
        """Begin a rest if one is in order. The loop calls this once it has read all that clients sent."""
        if now >= self._span_began + _SPAN_S:
            self._end_span(now)
        rest_s, self.unread_s = _MOST_S, 0.0
        if self._rate * rest_s < _RUNS or now < self._asked_at + _SPAN_S:
            self.begin_at = self._span_began + _SPAN_S
            return
        for name, least in (*self._earlier.items(), *self._recent.items()):
            if model := self._models.get(name):
                rest_s = min(rest_s, _bearable_s(model, least, now))
        if rest_s >= _LEAST_S and self._rate * rest_s >= _RUNS:
            self.until = self.begin_at = now + rest_s
            self.unread_s = rest_s
        else:
            self.begin_at = now + _RETRY_S

    def _end_span(self, now: float) -> None:
        self._rate, self._runs, self._span_began = self._runs / (now - self._span_began), 0, now
        self._earlier, self._recent = self._recent, defaultdict(_Least)
        self._called_at = {name: at for name, at in self._called_at.items() if now - at < _CALL_S}
        for name in self._called_at:
            self._earlier[name].pause_s = 0.0
