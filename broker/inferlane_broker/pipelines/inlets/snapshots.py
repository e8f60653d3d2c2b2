"""What the broker gives a producer to keep, so that any broker can rebuild the stream's state.

A `Snapshot` says where the stream's windows and joins stood after an outcome. It holds no tensors: the
producer keeps the requests that those are made of, each with a `Note`. To the producer both are opaque bytes.
"""

from typing import Annotated, TypeVar

import msgspec
from msgspec import Meta, Struct

from inferlane_schemas.errors import INVALID_INPUT, InferenceError
from inferlane_schemas.wire.common import Number, Token

# A request, by its stream's identity and its seq.
RequestId = tuple[Token, Number]
Key = str | int
# Window numbers come from timestamps, and can pass 64 bits.
_LARGEST = 1 << 100


class _Record(Struct, frozen=True, array_like=True, gc=False):
    pass


class Span(_Record, frozen=True):
    """A window's items: the seq of the first, how many there are, and the seq where the window began."""

    first_seq: Number
    items: Number
    began_at: Number = 0


class WindowState(_Record, frozen=True):
    inputs: tuple[str, ...]
    # A checksum of the window's settings. State that was made under others is of no use.
    settings: Number
    number: int | None
    origin: tuple[int, int]
    intact_from: Number
    span: Span

    def __post_init__(self) -> None:
        if max(map(abs, (self.number or 0, *self.origin))) > _LARGEST:
            raise ValueError("a window's number is too large")


class Snapshot(_Record, frozen=True):
    windows: Annotated[tuple[WindowState, ...], Meta(max_length=256)] = ()
    # Segments that ended with a request that never reached a window.
    segments: Number = 0
    partners: dict[str, Token] = msgspec.field(default_factory=dict)
    misaligned: bool = False


class Note(_Record, frozen=True):
    # The request is an item of a window.
    item: bool = False
    # The request was joined under this key with requests whose senders may not have had the result yet.
    key: Key | None = None
    partners: Annotated[tuple[RequestId, ...], Meta(max_length=256)] = ()
    # The window that the request closed, if that window is what was joined.
    span: Span | None = None
    by_seq: bool = False


R = TypeVar("R", Snapshot, Note)
encode = msgspec.json.Encoder().encode


def decode(data: bytes, kind: type[R]) -> R:
    try:
        return msgspec.json.decode(data, type=kind)
    except (msgspec.DecodeError, RecursionError, UnicodeDecodeError):
        what = kind.__name__.lower()
        raise InferenceError(INVALID_INPUT, f"a {what} is not one that a broker gave") from None
