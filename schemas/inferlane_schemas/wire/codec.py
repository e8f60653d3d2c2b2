"""Messages to parts and back: a version tag, a msgpack header, then one part for each tensor.

Each part costs both ends a microsecond or two, so there are two shorter forms for peers that read them.
A small message is *packed* into one part, and one with very many tensors is *folded* into four.
"""

import struct
import sys
from collections.abc import Sequence
from itertools import accumulate, pairwise
from types import GenericAlias
from typing import Generic, TypeVar

import msgspec

from inferlane_schemas.errors import ProtocolError, printable
from inferlane_schemas.wire.client import FromClient, ToClient
from inferlane_schemas.wire.common import Heartbeat, Limits, Message
from inferlane_schemas.wire.worker import FromWorker, ToWorker

TAG = b"IL1"
# After this tag and the header come two parts: each tensor's length, and then all of their bytes.
FOLDED_TAG = b"IL1F"
# A packed message is a msgpack array of the header and the tensors' bytes, so it begins with one of these.
_ARRAY_STARTS = frozenset([*range(0x90, 0xA0), 0xDC, 0xDD])
# Packing copies the tensors once more at each end, which above this size costs more than their parts.
_PACK_BYTES = 16 << 10
# Fold messages of more parts than this.
_FOLD_PARTS = 4096
# Above this mean size, copying the parts into one would cost more than it saves.
_FOLD_MEAN_BYTES = 16 << 10
# Below this mean size, a copy of each tensor is smaller than a view of it.
_VIEW_MEAN_BYTES = 256
# A heartbeat announces any message that is larger than this.
NOTICE_BYTES = 2 << 20
Buffer = bytes | memoryview
Parts = list[Buffer]
M = TypeVar("M", bound=Message)

_to_msgpack = msgspec.msgpack.Encoder().encode


def encode(
    message: Message, payload: Sequence[Buffer] = (), packs: bool = False, folds: bool = False
) -> Parts:
    """`packs` and `folds` say which shorter forms the receiver reads."""
    if packs and sum(map(len, payload)) <= _PACK_BYTES:
        return [_to_msgpack((message, payload))]
    if folds and len(payload) > _FOLD_PARTS:
        lengths = list(map(len, payload))
        if sum(lengths) <= _FOLD_MEAN_BYTES * len(lengths):
            table = struct.pack(f"<{len(lengths)}I", *lengths)
            return [FOLDED_TAG, _to_msgpack(message), table, b"".join(payload)]
    return [TAG, _to_msgpack(message), *payload]


def compact(message: Message, payload: Sequence[Buffer] = ()) -> Parts:
    """The message in its cheapest form. Brokers and workers read every form from each other."""
    return encode(message, payload, True, True)


def _unfolded(header: Buffer, table: Buffer, data: Buffer) -> Parts:
    lengths = struct.unpack_from(f"<{len(table) // 4}I", table)
    if sum(lengths) != len(data):
        raise ProtocolError(f"a folded message lists {sum(lengths)} bytes but holds {len(data)}")
    data = bytes(data) if len(data) < _VIEW_MEAN_BYTES * len(lengths) else memoryview(data)
    return [TAG, header, *[data[start:end] for start, end in pairwise(accumulate(lengths, initial=0))]]


def notice_for(parts: Parts) -> Parts | None:
    """The heartbeat to send first, if this message is so large that it could be mistaken for silence."""
    size = len(parts[0]) if len(parts) == 1 else sum(map(len, parts))
    return encode(Heartbeat(next_bytes=size)) if size > NOTICE_BYTES else None


class Decoder(Generic[M]):
    """Reads the messages of one direction. With `limits`, oversized ones are refused unparsed."""

    def __init__(self, kinds: object, limits: Limits | None = None) -> None:
        self._decode = msgspec.msgpack.Decoder(kinds).decode
        self._unpack = msgspec.msgpack.Decoder(GenericAlias(tuple, (kinds, list[bytes]))).decode
        self._limits = limits
        self._header_bytes = limits.header_bytes if limits else sys.maxsize
        self._most_parts = limits.frames if limits else sys.maxsize

    def decode(self, parts: Parts) -> tuple[M, Parts]:
        message: M
        try:
            if (
                len(parts) == 1
                and 0 < len(whole := parts[0]) <= self._header_bytes
                and whole[0] in _ARRAY_STARTS
            ):
                message, payload = self._unpack(whole)
            else:
                message, payload = self._decode_parts(parts)
        except RecursionError:
            raise ProtocolError("the header is nested too deeply") from None
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise ProtocolError(f"the header is malformed: {printable(str(error)[:300])}") from None
        if (count := len(payload)) > self._most_parts:
            raise ProtocolError(f"the message has {count} parts; the limit is {self._most_parts}")
        described = 0
        for entry in message.entries():
            described += len(entry.tensors)
        if described != count:
            raise ProtocolError(
                f"the header describes {described} tensor(s) but {count} payload part(s) follow; "
                "send one part for each tensor of each run"
            )
        return message, payload

    def _decode_parts(self, parts: Parts) -> tuple[M, Parts]:
        if len(parts) == 4 and parts[0] == FOLDED_TAG and not self._limits:
            parts = _unfolded(*parts[1:])
        is_packed = len(parts) == 1 and parts[0] and parts[0][0] in _ARRAY_STARTS
        if not is_packed and (len(parts) < 2 or parts[0] != TAG):
            raise ProtocolError(
                f"expected the version tag {TAG!r} and a header, got {len(parts)} part(s) starting with "
                f"{bytes(parts[0][:16]) if parts else b''!r}; send messages as docs/protocol.md describes"
            )
        if (size := len(parts[0 if is_packed else 1])) > self._header_bytes:
            raise ProtocolError(f"the header has {size} bytes; the limit is {self._header_bytes}")
        return self._decode(parts[1]), parts[2:]


def from_client(limits: Limits) -> Decoder[FromClient]:
    return Decoder(FromClient, limits)


def to_client() -> Decoder[ToClient]:
    return Decoder(ToClient)


def from_worker() -> Decoder[FromWorker]:
    return Decoder(FromWorker)


def to_worker() -> Decoder[ToWorker]:
    return Decoder(ToWorker)
