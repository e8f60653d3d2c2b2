"""Follows one named stream, and gives its results as messages.

A subscription names each seq that it has missed before a later one. It cannot name an epoch's last results
once no broker remembers them. So when a new epoch begins, the follower asks the brokers for the end of the
one before, and gives an open gap if they do not have it.
"""

import threading
from collections.abc import Iterator

from inferlane import Client, InferenceError, Subscription
from inferlane_gateway import log
from inferlane_gateway.sinks.labels import Labels
from inferlane_gateway.sinks.messages import MISSED, NO_END, Message, Position, gap, message_of
from inferlane_schemas.errors import quoted

# A broker replays all that it has for an epoch that it does not know. This one sorts before all real ones.
BEGINNING = Position("!", 0)
_QUIET_S = 0.2
_RETRY_S = 1.0
# A broker that has an epoch's end sends it at once. This allows for one that is very busy.
_END_S = 2.0


class Follower:
    def __init__(self, client: Client, stream: str, start: Position, max_bytes: int) -> None:
        self.position = start
        self._client, self._stream, self._max_bytes = client, stream, max_bytes
        self._labels = Labels(client)

    def messages(self, stopping: threading.Event) -> Iterator[Message]:
        """Covers each seq from `position` on, through all epochs. Ends once stopping, if nothing comes."""
        has_warned = False
        while not stopping.is_set():
            try:
                with self._subscription(_QUIET_S, follow=True) as subscription:
                    has_warned = False
                    for message in self._read(subscription, stopping):
                        epoch, seq, _ = self.position
                        if message.epoch != epoch and self._may_have_more(_END_S):
                            yield gap(self._stream, epoch, seq, seq, NO_END)
                        self.position = Position(message.epoch, message.end)
                        yield message
                    self.position = self.position._replace(ended=not self._may_have_more(_QUIET_S))
            except InferenceError as error:
                if not (has_warned or stopping.is_set()):
                    log.warning("cannot read stream %s: %s; retrying", quoted(self._stream), error)
                has_warned = True
            stopping.wait(_RETRY_S)

    def _subscription(self, timeout_s: float, follow: bool) -> Subscription:
        epoch, seq, _ = self.position
        return self._client.subscribe(
            self._stream, epoch=epoch, from_seq=seq, follow=follow, timeout_s=timeout_s
        )

    def _may_have_more(self, timeout_s: float) -> bool:
        """False only if the epoch is known to end at `position`."""
        if self.position.ended or self.position.epoch == BEGINNING.epoch:
            return False
        try:
            with self._subscription(timeout_s, follow=False) as subscription:
                return next(subscription, None) is not None
        except (TimeoutError, InferenceError):
            return True

    def _read(self, subscription: Subscription, stopping: threading.Event) -> Iterator[Message]:
        # The missed results that have come in a row.
        epoch, first, end = "", 0, 0
        while True:
            try:
                result = next(subscription)
            except TimeoutError:
                result = None
            except StopIteration:
                return
            if result and result.missed and (result.epoch, result.seq) == (epoch, end):
                end += 1
                continue
            if first < end:
                yield gap(self._stream, epoch, first, end, MISSED)
                first = end
            if not result:
                if stopping.is_set():
                    return
            elif result.missed:
                epoch, first, end = result.epoch, result.seq, result.seq + 1
            else:
                yield message_of(self._stream, result, self._labels.of(result), self._max_bytes)
