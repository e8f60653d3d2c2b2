"""The bodies of an HTTP inference: JSON, then any binary tensors."""

from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec import Raw, Struct

from inferlane_gateway.oip.service import VERSION, Outputs, Parameters, Unsigned, unsupported
from inferlane_gateway.oip.tensors import Input, bytes_of, datatype_of, feed_of, invalid
from inferlane_gateway.room import Room
from inferlane_schemas.errors import printable
from inferlane_schemas.tensors import Array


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


_decode_header = msgspec.json.Decoder(_Header).decode
_encode = msgspec.json.encode
# About 80 KB of text, and a fraction of a millisecond of work.
_PIECE_VALUES = 4096
# Text of no more values than this is made in one piece.
_SHORT_VALUES = 8192


class Request:
    """A decoded body, and what the answer needs from it."""

    def __init__(self, body: memoryview, json_bytes: int, room: Room) -> None:
        try:
            header = _decode_header(body[:json_bytes])
        except (msgspec.DecodeError, RecursionError, UnicodeDecodeError) as error:
            raise invalid(f"the body is not an inference request: {printable(str(error)[:300])}") from None
        self.id = header.id
        self.parameters = header.parameters or Parameters()
        # For each output that was chosen, whether it goes as binary.
        self.outputs: dict[str, bool] = {}
        for output in header.outputs or ():
            binary = _parameters_of(output).binary_data
            self.outputs[output.name] = self.parameters.binary_data_output if binary is None else binary
        names = [tensor.name for tensor in header.inputs]
        self.feed = feed_of(names, _arrays(header.inputs, body[json_bytes:], room))

    def is_binary(self, output: str) -> bool:
        return self.outputs.get(output, self.parameters.binary_data_output)

    def take_feed(self) -> dict[str, Array]:
        """Gives the tensors away, so that the body is freed as soon as they have been sent."""
        feed, self.feed = self.feed, {}
        return feed


class Response:
    """The body of an answer. It is made a piece at a time, so no copy of a whole tensor exists."""

    def __init__(self, request: Request, model: str, outputs: Outputs) -> None:
        self.binary: list[memoryview] = []
        self._as_json: list[Array | None] = []
        self._tensors: list[dict[str, Any]] = []
        for name, array in outputs.items():
            tensor: dict[str, Any] = {
                "name": name,
                "datatype": datatype_of(name, array),
                "shape": array.shape,
            }
            if binary := request.is_binary(name):
                self.binary.append(bytes_of(name, array))
                tensor["parameters"] = {"binary_data_size": len(self.binary[-1])}
            self._as_json.append(None if binary else array.reshape(-1))
            self._tensors.append(tensor)
        echo = {} if request.id is None else {"id": request.id}
        self._head = {**echo, "model_name": model, "model_version": VERSION}
        self.binary_bytes = sum(map(len, self.binary))
        self.json_is_short = sum(len(a) for a in self._as_json if a is not None) <= _SHORT_VALUES

    def whole_json(self) -> bytes:
        tensors = [
            tensor if values is None else tensor | {"data": values.tolist()}
            for tensor, values in zip(self._tensors, self._as_json, strict=True)
        ]
        return _encode({**self._head, "outputs": tensors})

    def json_pieces(self) -> Iterator[bytes]:
        """The same text as `whole_json`."""
        yield _encode(self._head)[:-1] + b',"outputs":['
        for index, (tensor, values) in enumerate(zip(self._tensors, self._as_json, strict=True)):
            described = (b"," if index else b"") + _encode(tensor)
            if values is None:
                yield described
                continue
            yield described[:-1] + b',"data":['
            for start in range(0, len(values), _PIECE_VALUES):
                text = _encode(values[start : start + _PIECE_VALUES].tolist())[1:-1]
                yield b"," + text if start else text
            yield b"]}"
        yield b"]}"


def _parameters_of(tensor: _Input | _Output) -> _TensorParameters:
    parameters = tensor.parameters or _NONE
    if parameters.shared_memory_region:
        raise unsupported(tensor.name, "shared memory")
    if parameters.classification:
        raise unsupported(tensor.name, "classification")
    return parameters


def _arrays(inputs: list[_Input], binary: memoryview, room: Room) -> Iterator[Array]:
    offset = total = 0
    for tensor in inputs:
        declared = Input(tensor.name, tensor.datatype, tensor.shape, room.request_bytes)
        if (size := _parameters_of(tensor).binary_data_size) is None:
            array = declared.from_json(bytes(tensor.data))
        else:
            if size > len(binary) - offset:
                raise invalid(f"the body ends {offset + size - len(binary)} bytes before its tensors do")
            array = declared.from_bytes(binary[offset : offset + size])
            offset += size
        room.check_size(total := total + array.nbytes)
        yield array
    if offset != len(binary):
        raise invalid(f"the body has {len(binary) - offset} bytes after its last tensor")
