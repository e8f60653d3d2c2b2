"""What a function gets beside its inputs: its stream's `state`, and the producer's `request`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import msgspec

from inferlane_schemas.arrays.tensors import Array, pack, unpack
from inferlane_schemas.errors import INVALID_INPUT, MODEL_FAILED, STATE_LOST, InferenceError
from inferlane_schemas.wire.codec import Buffer
from inferlane_schemas.wire.common import Limits, TensorSpec
from inferlane_schemas.wire.sizes import check_run
from inferlane_schemas.wire.worker import Origin

_decode_state = msgspec.msgpack.Decoder(list[tuple[TensorSpec, bytearray]]).decode
# The broker limits the size of a state.
_ANY_SIZE = Limits(request_bytes=1 << 62, name_bytes=1 << 62, rank=64)


@dataclass(frozen=True, slots=True)
class Request:
    """`stream` is None for a request whose stream has no name."""

    stream: str | None
    seq: int
    meta: Any
    timestamp: float | None
    frame_size: tuple[int, int] | None


def request_from(origin: Origin) -> Request:
    try:
        meta = msgspec.msgpack.decode(origin.meta) if origin.meta else None
    except (msgspec.DecodeError, RecursionError, UnicodeDecodeError) as error:
        raise InferenceError(INVALID_INPUT, f"the producer's metadata is not msgpack: {error}") from None
    return Request(origin.stream, origin.seq, meta, origin.timestamp, origin.frame_size)


def pack_state(state: object) -> bytes:
    """Empty for None, so that the next request starts afresh. Raises InferenceError."""
    if state is None:
        return b""
    if not (isinstance(state, Mapping) and all(isinstance(name, str) for name in state)):
        got = "other keys" if isinstance(state, Mapping) else type(state).__name__
        raise InferenceError(MODEL_FAILED, f'"state" must be a dict of arrays by name, or None; got {got}')
    try:
        return msgspec.msgpack.encode([pack(name, value) for name, value in state.items()])
    except InferenceError as error:
        raise InferenceError(MODEL_FAILED, f'in "state", {error.message}') from None


def unpack_state(packed: Buffer) -> dict[str, Array]:
    """The bytes may have come back from a producer, and so may be anything. Raises InferenceError."""
    state = {}
    try:
        for spec, data in _decode_state(packed):
            check_run((spec,), 1, [memoryview(data)], _ANY_SIZE)
            state[spec.name] = unpack(spec, 1, data)[0, ...]
    except (InferenceError, msgspec.DecodeError, ValueError, RecursionError):
        raise InferenceError(
            STATE_LOST, "the stream's state is not one that a function returned; the next request gets None"
        ) from None
    return state
