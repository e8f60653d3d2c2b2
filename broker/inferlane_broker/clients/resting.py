"""When the broker's loop rests from its clients, and leaves their messages in the socket for a moment.

A turn that takes one message runs on cold caches, and costs several times what one more message would. So
while runs come quickly, the loop reads its clients only every few milliseconds. The rest must be brief beside
what every model's recent requests can bear. A named stream that pauses between requests, as a camera's does,
can bear a share of that pause. Any request can bear a share of the time for which its workers are busy,
and all of the time for which it would linger anyway.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from inferlane_broker.scheduling import lingering
from inferlane_broker.scheduling.catalog import ModelState
from inferlane_schemas.wire.client import Run

# How many messages of one connection the socket holds. More wait outside it, and follow a moment later.
QUEUED_MESSAGES = 8
# The loop cannot time a briefer rest.
_LEAST_S, _MOST_S = 0.002, 0.016
_OF_PAUSE, _OF_BACKLOG, _OF_DEADLINE = 0.1, 0.5, 0.05
# A rest must gather this many runs, on average, to save a turn.
_RUNS = 2
# After finding that no rest is in order, the loop may try again this soon.
_RETRY_S = 0.005
# Any camera hurries now and then, so that is soon forgotten. A call or a deadline may be rare, and is not.
_BRIEF_S, _LONG_S = 0.1, 300.0


@dataclass(slots=True)
class _Least:
    """Among some runs for one model."""

    pause_s: float = math.inf
    ttl_ms: float = math.inf


class _Memory:
    """Remembers runs, by model, until the span after their own has ended."""

    def __init__(self) -> None:
        self.began = -math.inf
        self.recent, self._earlier = defaultdict[str, _Least](_Least), dict[str, _Least]()

    def next_span(self, now: float) -> None:
        self.began, self.recent, self._earlier = now, defaultdict(_Least), self.recent

    def items(self) -> tuple[tuple[str, _Least], ...]:
        return (*self.recent.items(), *self._earlier.items())


def _bearable_s(model: ModelState, least: _Least, now: float) -> float:
    bearable_s = _OF_PAUSE * least.pause_s
    if bearable_s < _MOST_S and model.replicas:
        backlogs = (replica.backlog(now) for replica in model.replicas)
        bearable_s = max(bearable_s, _OF_BACKLOG * min(total_s - spent_s for total_s, spent_s in backlogs))
    bearable_s = max(min(bearable_s, _MOST_S), model.lingering.likely_end - now)
    if least.ttl_ms == math.inf:
        return bearable_s
    # A request may be read one rest late and ended another late, all within its producer's grace.
    return min(bearable_s, _MOST_S / 2, _OF_DEADLINE * least.ttl_ms / 1000)


class Resting:
    def __init__(self, models: Mapping[str, ModelState]) -> None:
        # The end of the latest rest, and the time before which `begin` need not be called.
        self.until = self.begin_at = -math.inf
        # The length of that rest, until all that came during it has been read.
        self.rest_s = 0.0
        self._models = models
        self._brief, self._long = _Memory(), _Memory()
        self._runs, self._rate = 0, 0.0
        self._messages = Counter[bytes]()
        self._awake_until = -math.inf

    def on_run(self, model: str, run: Run, pause_s: float | None) -> float:
        """Returns how long the run may have lain unread, as far as its deadline can make up for that.

        `pause_s` is how long a named stream has had nothing pending. Any other run is a call.
        """
        self._runs += 1
        if pause_s is None or run.priority > 0:
            self._long.recent[model].pause_s = 0.0
        elif pause_s < (least := self._brief.recent[model]).pause_s:
            least.pause_s = pause_s
        if run.ttl_ms is None:
            return 0.0
        if run.ttl_ms < (least := self._long.recent[model]).ttl_ms:
            least.ttl_ms = run.ttl_ms
        return min(self.rest_s, _OF_DEADLINE * run.ttl_ms / 1000)

    def after_rest(self, peer: bytes, now: float) -> None:
        """Count a message that came during a rest."""
        self._messages[peer] += 1
        if self._messages[peer] >= QUEUED_MESSAGES:
            self.stay_awake(now)

    def stay_awake(self, now: float) -> None:
        """More messages are likely to follow at once."""
        self._awake_until = now + _BRIEF_S

    def begin(self, now: float) -> None:
        """Begin a rest if one is in order. The loop calls this once it has read all that clients sent."""
        if now >= self._brief.began + _BRIEF_S:
            self._next_span(now)
        self.rest_s = 0.0
        self._messages.clear()
        if self._rate * lingering.MOST_S < _RUNS or now < self._awake_until:
            self.begin_at = self._brief.began + _BRIEF_S
        elif rest_s := self._longest_s(now):
            self.rest_s, self.until, self.begin_at = rest_s, now + rest_s, now + rest_s
        else:
            self.begin_at = now + _RETRY_S

    def _longest_s(self, now: float) -> float:
        rest_s = lingering.MOST_S
        for name, least in (*self._long.items(), *self._brief.items()):
            if model := self._models.get(name):
                rest_s = min(rest_s, _bearable_s(model, least, now))
                if rest_s < _LEAST_S or self._rate * rest_s < _RUNS:
                    return 0.0
        return rest_s

    def _next_span(self, now: float) -> None:
        self._rate, self._runs = self._runs / (now - self._brief.began), 0
        self._brief.next_span(now)
        if now >= self._long.began + _LONG_S:
            self._long.next_span(now)
        replicas = (replica for model in self._models.values() for replica in model.replicas)
        if any(replica.credit.max_wait_s == 0 for replica in replicas):
            self.stay_awake(now)
