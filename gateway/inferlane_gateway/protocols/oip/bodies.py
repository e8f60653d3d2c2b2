"""Decodes and encodes the bodies of an HTTP inference: JSON, then any binary tensors."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec
import numpy as np
from msgspec import Raw, Struct

from inferlane_gateway.memory.budget import MemoryBudget
from inferlane_gateway.memory.spool import Bytes, StoredResponse
from inferlane_gateway.protocols.oip.service import Outputs, Parameters, Unsigned, refuse_extensions
from inferlane_gateway.protocols.oip.tensors import Input, bytes_of, datatype_of, feed_of, invalid
from inferlane_schemas.arrays.tensors import Array
from inferlane_schemas.errors import printable


class _TensorParameters(Struct, frozen=True):
    binary_data_size: Unsigned | None = None
    binary_data: bool | None = None
    classification: int = 0
    shared_memory_region: str = ""


_NONE = _TensorParameters()


class _Input(Struct):
    name: str
    datatype: str
    shape: list[int]
    parameters: _TensorParameters | None = None
    data: Raw = Raw(b"null")


class _Output(Struct):
    name: str
    parameters: _TensorParameters | None = None


class _Header(Struct):
    inputs: list[_Input]
    id: str | None = None
    parameters: Parameters | None = None
    outputs: list[_Output] | None = None


class _ParametersOnly(Struct):
    parameters: Parameters | None = None


_decode_header = msgspec.json.Decoder(_Header).decode
_encode = msgspec.json.encode
PIECE_BYTES = 64 << 10
# This many numbers make at most about PIECE_BYTES of text, in a fraction of a millisecond.
_PIECE_VALUES = 3072
# Text of no more values than this is made in one piece.
_SHORT_VALUES = 8192
_SHORT_JSON_BYTES = 4 << 10


class Layout(NamedTuple):
    """A binary tensor without its bytes."""

    name: str
    dtype: np.dtype[np.generic]
    shape: tuple[int, ...]


def _layouts_of(arrays: dict[str, Array]) -> list[Layout] | None:
    """None if any has strings, whose size the shape does not give."""
    if any(array.dtype.hasobject for array in arrays.values()):
        return None
    return [Layout(name, array.dtype, array.shape) for name, array in arrays.items()]


@dataclass(slots=True)
class RequestBody:
    """A decoded body, and what the response needs from it."""

    feed: dict[str, Array]
    parameters: Parameters
    id: str | None = None
    # For each output that was chosen, whether it goes as binary.
    outputs: dict[str, bool] = field(default_factory=dict)
    # If the JSON is short, has no id and leaves all values to the binary part: that JSON, and the tensors.
    text: bytes = b""
    layouts: list[Layout] | None = None

    def take_feed(self) -> dict[str, Array]:
        """Return the tensors and forget them, so that the body is freed as soon as they have been sent."""
        feed, self.feed = self.feed, {}
        return feed


def decode_request(body: memoryview, json_bytes: int, budget: MemoryBudget) -> RequestBody:
    try:
        header = _decode_header(body[:json_bytes])
    except (msgspec.DecodeError, RecursionError, UnicodeDecodeError) as error:
        raise invalid(f"the body is not an inference request: {printable(str(error)[:300])}") from None
    parameters, outputs = header.parameters or Parameters(), {}
    for output in header.outputs or ():
        binary = _parameters_of(output).binary_data
        outputs[output.name] = parameters.binary_data_output if binary is None else binary
    arrays = _arrays(header.inputs, body[json_bytes:], budget)
    feed = feed_of([tensor.name for tensor in header.inputs], arrays)
    decoded = RequestBody(feed, parameters, header.id, outputs)
    is_binary = all(each.parameters and each.parameters.binary_data_size for each in header.inputs)
    if is_binary and header.id is None and json_bytes <= _SHORT_JSON_BYTES:
        decoded.text, decoded.layouts = bytes(body[:json_bytes]), _layouts_of(feed)
    return decoded


def parameters_in(text: memoryview) -> Parameters:
    """The parameters in the JSON of a request that was refused, or the defaults if they cannot be read."""
    try:
        return msgspec.json.decode(text, type=_ParametersOnly).parameters or Parameters()
    except (msgspec.DecodeError, RecursionError, UnicodeDecodeError):
        return Parameters()


class ResponseBody:
    """The body of a response. Long text is made a piece at a time, so no copy of a whole tensor exists."""

    def __init__(self, request: RequestBody, model: str, version: str, outputs: Outputs) -> None:
        tensors: list[dict[str, Any]] = []
        binary: list[Bytes] = []
        as_json: list[Array | None] = []
        for name, array in outputs.items():
            tensors.append({"name": name, "datatype": datatype_of(name, array), "shape": array.shape})
            if is_binary := request.outputs.get(name, request.parameters.binary_data_output):
                binary.append(bytes_of(name, array))
                tensors[-1]["parameters"] = {"binary_data_size": len(binary[-1])}
            as_json.append(None if is_binary else array.reshape(-1))
        echo = {} if request.id is None else {"id": request.id}
        head = {**echo, "model_name": model, "model_version": version}
        text = list(_text_parts(head, tensors, as_json))
        self.has_binary = bool(binary)
        self.binary_bytes = sum(map(len, binary))
        # If all outputs are binary: the JSON, and the tensors.
        is_all_binary = len(binary) == len(outputs)
        self.text = bytes(text[0][0]) if is_all_binary else b""
        self.layouts = _layouts_of(outputs) if is_all_binary else None
        # The length of the JSON, or None if some numbers have yet to be turned into text.
        self.text_bytes = (
            None if any(kind is not None for _, kind in text) else sum(len(part) for part, _ in text)
        )
        self._text = [(len(part), dtype) for part, dtype in text]
        self._parts = [*(part for part, _ in text), *binary]

    def take_whole(self) -> bytes:
        """For a response whose `text_bytes` is known."""
        parts, self._parts = self._parts, []
        return b"".join(parts)

    def store(self, keep: Callable[[Sequence[Bytes]], StoredResponse]) -> None:
        """Move the bytes to `keep`. From then on, pieces are read from the stored response."""
        parts, self._parts = self._parts, []
        self._body = keep(parts)

    def text_pieces(self) -> Iterator[bytes]:
        start = 0
        for length, dtype in self._text:
            if dtype is None:
                yield from self._read(start, length, PIECE_BYTES)
            else:
                for index, data in enumerate(self._read(start, length, _PIECE_VALUES * dtype.itemsize)):
                    yield b"," * bool(index) + _encode(np.frombuffer(data, dtype).tolist())[1:-1]
            start += length

    def pieces(self) -> Iterator[bytes]:
        if self.text_bytes is not None:
            yield from self._read(0, self._body.size, PIECE_BYTES)
        else:
            yield from self.text_pieces()
            yield from self._read(self._body.size - self.binary_bytes, self.binary_bytes, PIECE_BYTES)

    def _read(self, start: int, length: int, step: int) -> Iterator[bytes]:
        stop = start + length
        return (self._body.read(first, min(stop, first + step)) for first in range(start, stop, step))


def _text_parts(
    head: dict[str, str], tensors: list[dict[str, Any]], as_json: list[Array | None]
) -> Iterator[tuple[Bytes, np.dtype[Any] | None]]:
    """The JSON's parts: finished text with None, and the bytes of numbers with their type."""
    if sum(len(values) for values in as_json if values is not None) <= _SHORT_VALUES:
        outputs = [
            tensor if values is None else tensor | {"data": values.tolist()}
            for tensor, values in zip(tensors, as_json, strict=True)
        ]
        yield _encode({**head, "outputs": outputs}), None
        return
    yield _encode(head)[:-1] + b',"outputs":[', None
    for index, (tensor, values) in enumerate(zip(tensors, as_json, strict=True)):
        comma = b"," if index else b""
        if values is None:
            yield comma + _encode(tensor), None
        elif values.dtype.hasobject:
            yield comma + _encode(tensor | {"data": values.tolist()}), None
        else:
            yield comma + _encode(tensor)[:-1] + b',"data":[', None
            yield bytes_of(tensor["name"], values), values.dtype
            yield b"]}", None
    yield b"]}", None


def _parameters_of(tensor: _Input | _Output) -> _TensorParameters:
    parameters = tensor.parameters or _NONE
    refuse_extensions(tensor.name, parameters.shared_memory_region, parameters.classification)
    return parameters


def _arrays(inputs: list[_Input], binary: memoryview, budget: MemoryBudget) -> Iterator[Array]:
    offset = total = 0
    for tensor in inputs:
        declared = Input(tensor.name, tensor.datatype, tensor.shape, budget.max_request_bytes)
        if (size := _parameters_of(tensor).binary_data_size) is None:
            array = declared.from_json(bytes(tensor.data))
        else:
            if size > len(binary) - offset:
                raise invalid(f"the body ends {offset + size - len(binary)} bytes before its tensors do")
            array = declared.from_bytes(binary[offset : offset + size])
            offset += size
        budget.check_size(total := total + array.nbytes)
        yield array
    if offset != len(binary):
        raise invalid(f"the body has {len(binary) - offset} bytes after its last tensor")
