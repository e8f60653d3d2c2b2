"""The messages that one turn of the broker has decided to send."""

from typing import NamedTuple

from inferlane_schemas.codec import Frames, encode
from inferlane_schemas.messages import Message, Outcome, Outcomes

_OUTCOMES_PER_MESSAGE = 256


class Send(NamedTuple):
    to_worker: bool
    peer: bytes
    frames: Frames


class Outbox:
    """Outcomes for one client share a message, which follows the turn's other messages to it."""

    def __init__(self) -> None:
        self._sends: list[Send] = []
        self._outcomes: dict[bytes, list[tuple[list[Outcome], Frames]]] = {}

    def to_client(self, peer: bytes, message: Message) -> None:
        self._sends.append(Send(False, peer, encode(message)))

    def to_worker(self, peer: bytes, message: Message, payload: Frames | None = None) -> None:
        self._sends.append(Send(True, peer, encode(message, payload or ())))

    def outcome(self, peer: bytes, outcome: Outcome, frames: Frames) -> None:
        messages = self._outcomes.setdefault(peer, [])
        if not messages or len(messages[-1][0]) >= _OUTCOMES_PER_MESSAGE:
            messages.append(([outcome], list(frames)))
        else:
            messages[-1][0].append(outcome)
            messages[-1][1].extend(frames)

    def take(self) -> list[Send]:
        sends, self._sends = self._sends, []
        for peer, messages in self._outcomes.items():
            for outcomes, frames in messages:
                sends.append(Send(False, peer, encode(Outcomes(outcomes), frames)))
        self._outcomes.clear()
        return sends
