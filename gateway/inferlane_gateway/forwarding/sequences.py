"""Decides when the caller of a model with state must be told `state_lost`.

A `Sequence` lasts as long as one ordered stream, and so as long as that stream's state. Two rules hold:

1. A request that continues a sequence never runs from zeros, unless its caller has been told `state_lost`.
2. The state holds exactly the steps that were answered with a result. A stream cannot take a step back. So if
   a step has run and its result does not reach the caller, the sequence is lost, with all steps behind it.
   A pipeline is the exception: a node's step stands even if a later node fails the request.
"""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass

from inferlane import InferenceError
from inferlane_schemas.errors import STATE_LOST, quoted
from inferlane_schemas.wire.common import Limits

# How many ended sequences are remembered, so that an error can say how its sequence ended.
_REMEMBERED = 4096
_MAX_NAME_LENGTH = Limits().name_bytes
_NEVER_STARTED = (
    "this gateway has had no sequence_start for it, so it began before a restart, on another gateway, "
    "or without sequence_start"
)

# A model and a stream's name. The number 7 and the text "7" are different sequences, as in Triton.
Key = tuple[str, int | str]


@dataclass(slots=True, frozen=True)
class StreamPosition:
    """A request's ordered stream, and whether the request starts that stream anew or ends it."""

    stream: int | str
    first: bool = False
    last: bool = False
    # Identifies the sender, in a protocol that has no flag for a start. Two senders never share a state.
    sender: Hashable = None


class Sequence:
    """What is known about one stream's state. `on_end` is called once, when the stream must end."""

    __slots__ = ("_on_end", "_told", "key", "sender", "why_ended", "why_lost")

    def __init__(self, key: Key, sender: Hashable, on_end: Callable[[], None] | None = None) -> None:
        self.key = key
        self.sender = sender
        self.why_ended = ""
        # Set if the stream's further results come from a state that the caller does not expect.
        self.why_lost = ""
        self._on_end = on_end
        # The last sender to be told `state_lost`, if any. That sender now expects zeros.
        self._told: tuple[Hashable, ...] = ()

    def end(self, why: str) -> None:
        """Take no more requests. Those already taken still run."""
        if not self.why_ended:
            self.why_ended = why
            on_end, self._on_end = self._on_end, None
            if on_end:
                on_end()

    def lose(self, why: str) -> None:
        """End, and answer the steps that are still under way with `state_lost`."""
        self.why_lost = self.why_lost or why
        self.end(why)

    def has_told(self, sender: Hashable) -> bool:
        return sender in self._told

    def tell(self, sender: Hashable) -> InferenceError:
        """The error for `sender`, whose next request then runs from zeros."""
        self._told = (sender,)
        return InferenceError(STATE_LOST, f"{self.error().message}; the next request starts from zeros")

    def error(self) -> InferenceError:
        """The same error without `tell`'s effect, so that the next request gets it too."""
        model, name = self.key
        shown = quoted(name) if isinstance(name, str) else name
        why = self.why_lost or self.why_ended
        return InferenceError(STATE_LOST, f"model {quoted(model)} has no state for sequence {shown}: {why}")


class EndedSequences:
    """The latest sequence of each key that has no open stream."""

    def __init__(self) -> None:
        self._ended: OrderedDict[Key, Sequence] = OrderedDict()

    def add(self, sequence: Sequence) -> None:
        # No stream can have a longer name, and keeping such names would take unbounded memory.
        if len(str(sequence.key[1])) <= _MAX_NAME_LENGTH:
            self._ended[sequence.key] = sequence
            if len(self._ended) > _REMEMBERED:
                self._ended.popitem(last=False)

    def forget(self, key: Key) -> None:
        self._ended.pop(key, None)

    def missed_by(self, model: str, position: StreamPosition) -> Sequence | None:
        """The sequence whose state a request expects, or None if the request may open a stream from zeros."""
        key = model, position.stream
        if position.first or not position.stream:
            return None
        if ended := self._ended.get(key):
            return None if ended.has_told(position.sender) else ended
        if position.sender is not None:
            return None
        unknown = Sequence(key, None)
        unknown.end(_NEVER_STARTED)
        self.add(unknown)
        return unknown
