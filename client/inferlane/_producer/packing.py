"""A caller's feed and metadata as bytes, checked against the broker's limits before anything is sent."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import msgspec
import numpy as np

from inferlane_schemas.arrays.inputs import copy_into, pack_value, whole_planes
from inferlane_schemas.errors import INVALID_INPUT, TOO_LARGE, InferenceError
from inferlane_schemas.wire.codec import Parts
from inferlane_schemas.wire.common import Limits, Signature
from inferlane_schemas.wire.model_info import Port
from inferlane_schemas.wire.sizes import check_request_bytes, is_joinable, package_sizes
from inferlane_transport.arena import MIN_SLOT_BYTES, Slot

# A dict of named tensors or frames, or one alone for a model with one input.
FeedLike = Any
TakeSlot = Callable[[int], Slot | None]


class PortsNeeded(Exception):
    """Only the model's declared rank says whether a list's items are to be joined or stacked."""


def _is_list_of_tensors(value: object) -> bool:
    return isinstance(value, list | tuple) and (not value or isinstance(value[0], np.ndarray))


class Packer:
    """Remembers the last signature, since a stream's next package nearly always has the same."""

    def __init__(self) -> None:
        self.tensors: Signature = ()
        self.size = 0
        # Whether the package may share a run with others of its signature.
        self.joinable = True
        # Where its large tensors lie in shared memory.
        self.slots: list[Slot] = []
        # The name, dtype and shape of each array of the last feed, if `pack_alike` can pack such a feed.
        self._like: list[tuple[str, np.dtype[Any], tuple[int, ...]]] | None = None

    def pack_alike(self, feed: FeedLike) -> Parts | None:
        """The feed's bytes, if it is plain arrays of the same signature as the last."""
        if type(feed) is not dict:
            feed = {"": feed}
        if not (like := self._like) or len(like) != len(feed):
            return None
        parts: Parts = []
        for name, dtype, shape in like:
            value = feed.get(name)
            if type(value) is not np.ndarray or value.dtype is not dtype or value.shape != shape:
                return None
            parts.append(value.tobytes())
        return parts

    def _pack_next_frame(self, feed: FeedLike, take_slot: TakeSlot) -> Parts | None:
        """The feed's bytes in a slot, if it is one frame like the last, which was in a slot too."""
        if not (self.slots and len(self.tensors) == 1):
            return None
        spec = self.tensors[0]
        frame = feed.get(spec.name) if type(feed) is dict and len(feed) == 1 else not spec.name and feed
        if (planes := whole_planes(frame, spec)) and (slot := take_slot(self.size)):
            copy_into(slot.view, planes, planes[0].dtype)
            self.slots = [slot]
            return [slot.view]
        return None

    def pack(
        self, feed: FeedLike, limits: Limits, ports: Sequence[Port] | None, take_slot: TakeSlot
    ) -> Parts:
        """Copy out the feed's bytes. `tensors`, `size`, `joinable` and `slots` then describe them."""
        if parts := self.pack_alike(feed) or self._pack_next_frame(feed, take_slot):
            return parts
        feed = feed if isinstance(feed, Mapping) else {"": feed}
        if ports is None and any(map(_is_list_of_tensors, feed.values())):
            raise PortsNeeded
        for name in feed:
            check_text("an input's name", name)
        check_request_bytes(sum(v.nbytes for v in feed.values() if isinstance(v, np.ndarray)), limits)
        by_name = {port.name: port for port in ports or ()}
        if len(required := [port for port in ports or () if not port.optional]) == 1:
            by_name[""] = required[0]
        slots: list[Slot] = []

        def allocate(size: int) -> memoryview | None:
            if size >= MIN_SLOT_BYTES and (slot := take_slot(size)):
                slots.append(slot)
                return slot.view
            return None

        try:
            packed = [pack_value(name, value, by_name.get(name), allocate) for name, value in feed.items()]
            tensors = tuple(spec for spec, _ in packed)
            package_sizes(tensors, limits)
            size = sum(len(data) for _, data in packed)
            check_request_bytes(size, limits)
        except BaseException:
            for slot in slots:
                slot.arena.give_back(slot)
            raise
        self.tensors, self.size, self.slots, self._like = tensors, size, slots, None
        self.joinable = is_joinable(tensors) and not slots
        plain = all(type(v) is np.ndarray and v.dtype.isnative for v in feed.values())
        if plain and self.joinable and size < MIN_SLOT_BYTES and np.little_endian:
            self._like = [(name, v.dtype, v.shape) for name, v in feed.items()]
        return [data for _, data in packed]


def _plain(value: object) -> object:
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    raise TypeError(f"it cannot hold a value of type {type(value).__name__}")


_encode_meta = msgspec.msgpack.Encoder(enc_hook=_plain).encode


def pack_meta(meta: object, limit: int) -> bytes:
    try:
        packed = _encode_meta(meta)
    except (TypeError, ValueError, OverflowError, RecursionError) as error:
        raise InferenceError(
            INVALID_INPUT, f"meta: {error}; use dicts, lists, text, bytes, 64-bit numbers, booleans and None"
        ) from None
    if len(packed) > limit:
        raise InferenceError(TOO_LARGE, f"meta takes {len(packed)} bytes; the limit is {limit}")
    return packed


def check_text(what: str, text: object) -> None:
    if not isinstance(text, str):
        raise InferenceError(INVALID_INPUT, f"{what} must be text, got {type(text).__name__}")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InferenceError(INVALID_INPUT, f"{what} is not valid Unicode: {text!a}") from None
