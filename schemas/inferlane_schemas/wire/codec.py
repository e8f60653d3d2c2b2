"""Messages to parts and back: a version tag, a msgpack header, then one part for each tensor."""

import struct
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Generic, TypeVar

import msgspec

from inferlane_schemas.errors import ProtocolError, printable
from inferlane_schemas.wire.client import FromClient, Outcomes, Requests, Restore, ToClient
from inferlane_schemas.wire.common import Heartbeat, Limits, Message
from inferlane_schemas.wire.worker import Answers, Call, FromWorker, Jobs, Reply, ToWorker

TAG = b"IL1"
# After this tag and the header come two parts: each tensor's length, and then all of their bytes.
FOLDED_TAG = b"IL1F"
# Fold messages of more parts than this. Each part costs a microsecond or two of the broker's loop.
_FOLD_PARTS = 4096
# Above this mean size, copying the parts into one would cost more than it saves.
_FOLD_MEAN_BYTES = 16 << 10
# Below this mean size, a copy of each tensor is smaller than a view of it.
_VIEW_MEAN_BYTES = 256
# A heartbeat announces any message that is larger than this.
_NOTICE_BYTES = 2 << 20
Buffer = bytes | memoryview
Parts = list[Buffer]
M = TypeVar("M", bound=Message)

_encode_header = msgspec.msgpack.Encoder().encode


def encode(message: Message, payload: Sequence[Buffer] = ()) -> Parts:
    return [TAG, _encode_header(message), *payload]


def folded(parts: Parts) -> Parts:
    """The same message in four parts, if it has very many small ones."""
    if len(parts) <= _FOLD_PARTS:
        return parts
    payload = parts[2:]
    lengths = list(map(len, payload))
    if sum(lengths) > _FOLD_MEAN_BYTES * len(lengths):
        return parts
    return [FOLDED_TAG, parts[1], struct.pack(f"<{len(lengths)}I", *lengths), b"".join(payload)]


def _unfolded(header: Buffer, table: Buffer, data: Buffer) -> Parts:
    lengths = struct.unpack_from(f"<{len(table) // 4}I", table)
    if sum(lengths) != len(data):
        raise ProtocolError(f"a folded message lists {sum(lengths)} bytes but holds {len(data)}")
    data = bytes(data) if len(data) < _VIEW_MEAN_BYTES * len(lengths) else memoryview(data)
    return [TAG, header, *[data[start:end] for start, end in pairwise(accumulate(lengths, initial=0))]]


def notice_for(parts: Parts) -> Parts | None:
    """The heartbeat to send first, if this message is so large that it could be mistaken for silence."""
    size = sum(map(len, parts))
    return encode(Heartbeat(next_bytes=size)) if size > _NOTICE_BYTES else None


def _parts_described(message: Message) -> int:
    match message:
        case (
            Requests(runs=entries)
            | Outcomes(outcomes=entries)
            | Jobs(jobs=entries)
            | Answers(answers=entries)
        ):
            total = 0
            for entry in entries:
                total += len(entry.tensors)
            return total
        case Call() | Reply() | Restore():
            return len(message.tensors)
    return 0


class Decoder(Generic[M]):
    """Reads the messages of one direction. With `limits`, oversized ones are refused unparsed."""

    def __init__(self, kinds: object, limits: Limits | None = None) -> None:
        self._decode = msgspec.msgpack.Decoder(kinds).decode
        self._limits = limits

    def decode(self, parts: Parts) -> tuple[M, Parts]:
        if len(parts) < 2 or parts[0] != TAG:
            if len(parts) == 4 and parts[0] == FOLDED_TAG and not self._limits:
                return self.decode(_unfolded(*parts[1:]))
            raise ProtocolError(
                f"expected the version tag {TAG!r} and a header, got {len(parts)} part(s) starting with "
                f"{bytes(parts[0][:16]) if parts else b''!r}; send messages as docs/protocol.md describes"
            )
        payload = parts[2:]
        if limits := self._limits:
            if len(parts[1]) > limits.header_bytes:
                raise ProtocolError(
                    f"the header has {len(parts[1])} bytes; the limit is {limits.header_bytes}"
                )
            if len(payload) > limits.frames:
                raise ProtocolError(f"the message has {len(payload)} parts; the limit is {limits.frames}")
        try:
            message: M = self._decode(parts[1])
        except RecursionError:
            raise ProtocolError("the header is nested too deeply") from None
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise ProtocolError(f"the header is malformed: {printable(str(error)[:300])}") from None
        if (described := _parts_described(message)) != len(payload):
            raise ProtocolError(
                f"the header describes {described} tensor(s) but {len(payload)} payload part(s) follow; "
                "send one part for each tensor of each run"
            )
        return message, payload


def from_client(limits: Limits) -> Decoder[FromClient]:
    return Decoder(FromClient, limits)


def to_client() -> Decoder[ToClient]:
    return Decoder(ToClient)


def from_worker() -> Decoder[FromWorker]:
    return Decoder(FromWorker)


def to_worker() -> Decoder[ToWorker]:
    return Decoder(ToWorker)
