"""Converts the protocol's tensors to and from arrays. Sizes are checked before anything is allocated."""

import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
import numpy as np

from inferlane import InferenceError
from inferlane_schemas.arrays.tensors import DTYPES, Array, dtype_name, pack, unpack
from inferlane_schemas.errors import INVALID_INPUT, TOO_LARGE, choices, quoted
from inferlane_schemas.wire.common import TensorSpec
from inferlane_schemas.wire.sizes import ITEM_BYTES, STRING

OUR_TYPES = {
    "BOOL": "bool",
    **{f"{kind}{bits}".upper(): f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
    **{f"FP{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BYTES": STRING,
}
THEIR_TYPES = {ours: theirs for theirs, ours in OUR_TYPES.items()}

MAX_TENSORS = 256
_MAX_RANK = 31
# Each string becomes a Python object, many times the size of a short one on the wire.
_MAX_STRINGS = 1 << 20
_JSON_CHUNK_BYTES = 1 << 18
JSON_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"')
_JSON_DECODERS: dict[str, msgspec.json.Decoder[Any]] = {
    "b": msgspec.json.Decoder(list[bool | int]),
    "i": msgspec.json.Decoder(list[int]),
    "u": msgspec.json.Decoder(list[int]),
    "f": msgspec.json.Decoder(list[float]),
}


def invalid(message: str) -> InferenceError:
    return InferenceError(INVALID_INPUT, message)


class Input:
    """A tensor's declaration, which its contents must match."""

    __slots__ = ("count", "datatype", "dtype", "name", "shape")

    def __init__(self, name: str, datatype: str, shape: Sequence[int], max_bytes: int) -> None:
        self.name, self.datatype = name, datatype
        if not (dtype := OUR_TYPES.get(datatype)):
            raise self._invalid(f"unknown datatype {quoted(datatype)}; {choices(datatype[:32], OUR_TYPES)}")
        if len(shape) > _MAX_RANK:
            raise self._invalid(f"it has {len(shape)} axes; the limit is {_MAX_RANK}")
        self.dtype, self.shape = dtype, tuple(shape)
        if self.shape and not 0 <= min(self.shape) <= max(self.shape) < 2**63:
            raise self._invalid(f"shape {list(shape)} has an impossible axis; give the real sizes")
        self.count = math.prod(self.shape)
        limit = _MAX_STRINGS if dtype == STRING else max_bytes // ITEM_BYTES[dtype]
        if (self.count or math.prod(filter(None, self.shape))) > limit:
            raise InferenceError(
                TOO_LARGE, f"input {quoted(name)} is {self._described}; the limit is {limit} elements"
            )

    @property
    def _described(self) -> str:
        return f"{self.datatype} {list(self.shape)}"

    def _invalid(self, text: str) -> InferenceError:
        return invalid(f"input {quoted(self.name)}: {text}")

    def _check_count(self, count: int) -> None:
        if count != self.count:
            raise self._invalid(f"expected {self.count} elements for {self._described}, got {count}")

    def from_bytes(self, data: bytes | memoryview) -> Array:
        if self.dtype == STRING:
            return unpack(TensorSpec(self.name, STRING, self.shape), 1, data)[0, ...]
        if len(data) != (size := self.count * ITEM_BYTES[self.dtype]):
            raise self._invalid(f"expected {size} bytes for {self._described}, got {len(data)}")
        return np.frombuffer(data, DTYPES[self.dtype]).reshape(self.shape)

    def from_values(self, values: Sequence[Any]) -> Array:
        self._check_count(len(values))
        if self.dtype == STRING:
            return np.array(list(values), object).reshape(self.shape)
        return self._numbers(values).reshape(self.shape)

    def _numbers(self, values: Sequence[Any]) -> Array:
        dtype = DTYPES[self.dtype]
        if dtype.kind != "f" and len(values):
            least, most = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
            if min(values) < least or max(values) > most:
                raise self._invalid(f"{self.datatype} holds values from {least} to {most}")
        with np.errstate(over="ignore"):
            return np.fromiter(values, dtype, len(values))

    def from_json(self, text: bytes) -> Array:
        """From a JSON array, flat or nested, that is known to be well formed."""
        if not text.startswith(b"["):
            raise self._invalid("give its elements as a list in data, or its binary_data_size in parameters")
        if self.dtype == STRING:
            return self._strings_from_json(text)
        flat = text.translate(None, b"[] \t\r\n")
        self._check_count(flat.count(b",") + 1 if flat.strip(b",") else 0)
        array = np.empty(self.count, DTYPES[self.dtype])
        decoder, start, filled = _JSON_DECODERS[array.dtype.kind], 0, 0
        # In pieces, as numbers take many times more memory in a list than in the text or the array.
        while filled < self.count:
            stop = flat.find(b",", start + _JSON_CHUNK_BYTES)
            try:
                values = decoder.decode(b"[%b]" % flat[start : stop if stop > 0 else None])
            except (msgspec.DecodeError, UnicodeDecodeError):
                values = []
            if not values or (stop < 0 and filled + len(values) < self.count):
                raise self._invalid(f"data holds something that is not a value of {self.datatype}")
            array[filled : filled + len(values)] = self._numbers(values)
            start, filled = stop + 1, filled + len(values)
        return array.reshape(self.shape)

    def _strings_from_json(self, text: bytes) -> Array:
        outline, count = JSON_STRING.subn(b"", text, self.count + 1)
        self._check_count(count)
        if outline.translate(None, b"[], \t\r\n"):
            raise self._invalid("data holds something that is not a string")
        try:
            return self.from_values([msgspec.json.decode(found[0]) for found in JSON_STRING.finditer(text)])
        except (msgspec.DecodeError, UnicodeDecodeError):
            raise self._invalid("data holds text that is not valid Unicode") from None


def feed_of(names: Sequence[str], arrays: Iterator[Array]) -> dict[str, Array]:
    """`arrays` is read only once the names are known to be valid."""
    if not 0 < len(names) <= MAX_TENSORS:
        raise invalid(f"a request has from 1 to {MAX_TENSORS} inputs, got {len(names)}")
    if len(set(names)) < len(names):
        raise invalid(f"input {quoted(max(names, key=names.count))} appears twice")
    return dict(zip(names, arrays, strict=True))


def datatype_of(name: str, array: Array) -> str:
    if not (datatype := THEIR_TYPES.get(dtype_name(array))):
        raise invalid(f"output {quoted(name)} is {array.dtype}, which this protocol cannot carry")
    return datatype


def bytes_of(name: str, array: Array) -> memoryview:
    """The tensor's bytes on the wire. Contiguous numbers are not copied."""
    if array.dtype.hasobject or not array.size:
        return memoryview(pack(name, array)[1])
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
