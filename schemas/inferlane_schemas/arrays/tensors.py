"""Arrays to payload bytes and back: little-endian, C order, strings as length and UTF-8."""

import math
import struct
from typing import Any

import numpy as np
from numpy.typing import NDArray

from inferlane_schemas.errors import INVALID_INPUT, InferenceError, quoted
from inferlane_schemas.wire.codec import Buffer
from inferlane_schemas.wire.common import TensorSpec
from inferlane_schemas.wire.sizes import ITEM_BYTES, STRING

Array = NDArray[Any]
# The inputs of one execution, by name.
Feed = dict[str, Array]

DTYPES: dict[str, np.dtype[Any]] = {name: np.dtype(name).newbyteorder("<") for name in ITEM_BYTES}
_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_LENGTH = struct.Struct("<I")


def dtype_name(array: Array) -> str:
    """The wire name of an array's dtype, for arrays that `pack` or `unpack` can produce."""
    return _NAMES.get(array.dtype, STRING)


def pack(name: str, value: object) -> tuple[TensorSpec, bytes]:
    """Describe one tensor and copy out its bytes."""
    array = value if type(value) is np.ndarray else _as_array(name, value)
    if dtype := _NAMES.get(array.dtype):
        return TensorSpec(name, dtype, array.shape), array.tobytes()
    if array.dtype.kind in "OUST":
        return TensorSpec(name, STRING, array.shape), _pack_strings(name, array)
    if array.dtype.name in DTYPES:
        return pack(name, array.astype(DTYPES[array.dtype.name]))
    raise InferenceError(
        INVALID_INPUT, f"tensor {quoted(name)}: ONNX has no dtype {array.dtype}; convert with astype"
    )


def _as_array(name: str, value: object) -> Array:
    try:
        array = np.asarray(value)
        # numpy's own string dtypes drop trailing NULs, and turn numbers beside strings into text.
        return np.asarray(value, dtype=object) if array.dtype.kind in "US" else array
    except (TypeError, ValueError, RuntimeError) as error:
        raise InferenceError(INVALID_INPUT, f"tensor {quoted(name)} is not an array: {error}") from None


def _pack_strings(name: str, array: Array) -> bytes:
    pieces: list[bytes] = []
    for item in array.ravel().tolist():
        if not isinstance(item, str | bytes):
            raise InferenceError(
                INVALID_INPUT,
                f"tensor {quoted(name)}: expected numbers or strings, got {type(item).__name__}; "
                "pass a numpy array of a numeric dtype, or of str",
            )
        try:
            data = item.encode() if isinstance(item, str) else item
        except UnicodeEncodeError as error:
            raise InferenceError(
                INVALID_INPUT, f"tensor {quoted(name)} holds invalid text: {error}"
            ) from None
        pieces += (_LENGTH.pack(len(data)), data)
    return b"".join(pieces)


def unpack(spec: TensorSpec, count: int, part: Buffer | bytearray) -> Array:
    """View a part, whose size has been checked, as `count` tensors stacked on a new first axis."""
    if spec.dtype == STRING:
        return _unpack_strings(spec, part).reshape((count, *spec.shape))
    array = np.frombuffer(part, DTYPES[spec.dtype]).reshape((count, *spec.shape))
    return array if array.flags.aligned else array.copy()


def _unpack_strings(spec: TensorSpec, part: Buffer | bytearray) -> Array:
    expected = math.prod(spec.shape)
    items: list[str] = []
    offset = 0
    try:
        while offset < len(part) and len(items) < expected:
            start = offset + _LENGTH.size
            offset = start + _LENGTH.unpack_from(part, offset)[0]
            items.append(str(part[start:offset], "utf-8"))
    except (struct.error, UnicodeDecodeError):
        offset = -1
    if offset != len(part) or len(items) != expected:
        raise InferenceError(
            INVALID_INPUT,
            f"tensor {quoted(spec.name)}: expected {expected} string(s) of UTF-8, each after its length in "
            f"4 bytes; the {len(part)} bytes sent are not that",
        )
    return np.array(items, dtype=object)
