"""Notices when a stream's state does not follow from the outcomes that its consumers were given.

A producer that reconnects sends its unanswered requests again, with the state from before them. Consumers may
have had their first outcomes already, and a step that ran then may now expire or be dropped, or the reverse.
A broker sees this when the producer comes back to it, and a consumer when the producer goes to another.
"""

from msgspec.structs import replace

from inferlane_schemas.errors import STATE_LOST
from inferlane_schemas.wire.client import Outcome
from inferlane_schemas.wire.common import Failure

_DIVERGED = (
    "the producer reconnected, and some requests that it sent again ended differently from the outcomes "
    "published before; the stream goes on from the producer's state"
)


class LineageCheck:
    """Is shown one epoch's outcomes in order, without those that are repeated."""

    __slots__ = ("_known", "_next_seq")

    def __init__(self) -> None:
        self._known, self._next_seq = 0, -1

    def follow(self, outcome: Outcome) -> Outcome:
        """The outcome to pass on: the same, or with `state_lost` beside any outputs."""
        if not (outcome.count and (lineage := outcome.lineage)):
            # A broker that does not know of the state yet has taken no step.
            self._next_seq += outcome.count * (outcome.seq == self._next_seq)
            return outcome
        # After a gap that held a step, there is nothing to compare with.
        has_diverged = lineage.since <= self._next_seq and lineage.before != self._known
        self._known, self._next_seq = lineage.after, outcome.seq + outcome.count
        if not has_diverged or ((error := outcome.error) and error.code == STATE_LOST):
            return outcome
        own = f"; this request ended as {error.code}: {error.message}" if error else ""
        return replace(outcome, error=Failure(STATE_LOST, _DIVERGED + own))
