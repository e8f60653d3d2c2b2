"""Follows one named stream, and gives its results as messages."""

import threading
from collections.abc import Iterator

from inferlane import Client, InferenceError, Subscription
from inferlane_gateway import log
from inferlane_gateway.sinks.messages import MISSED, Message, Position, gap, message_of
from inferlane_schemas.errors import quoted

# A broker replays all that it has for an epoch that it does not know. This one sorts before all real ones.
BEGINNING = Position("!", 0)
_QUIET_S = 0.2
_RETRY_S = 1.0


def follow(
    client: Client, stream: str, start: Position, max_bytes: int, stopping: threading.Event
) -> Iterator[Message]:
    """Covers each seq from `start` on, through all epochs. Ends once `stopping` is set and nothing comes."""
    has_warned = False
    while not stopping.is_set():
        try:
            with client.subscribe(
                stream, epoch=start.epoch, from_seq=start.seq, follow=True, timeout_s=_QUIET_S
            ) as subscription:
                has_warned = False
                for message in _messages(subscription, stream, max_bytes, stopping):
                    start = Position(message.epoch, message.end)
                    yield message
        except InferenceError as error:
            if not (has_warned or stopping.is_set()):
                log.warning("cannot read stream %s: %s; retrying", quoted(stream), error)
            has_warned = True
        stopping.wait(_RETRY_S)


def _messages(
    subscription: Subscription, stream: str, max_bytes: int, stopping: threading.Event
) -> Iterator[Message]:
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
            yield gap(stream, epoch, first, end, MISSED)
            first = end
        if not result:
            if stopping.is_set():
                return
        elif result.missed:
            epoch, first, end = result.epoch, result.seq, result.seq + 1
        else:
            yield message_of(stream, result, max_bytes)
