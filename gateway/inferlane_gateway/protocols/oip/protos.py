"""Decodes and encodes the protobuf messages of a gRPC inference."""

from collections.abc import Iterator
from typing import Any

import msgspec
from google.protobuf.message import DecodeError

from inferlane_gateway.memory.budget import MemoryBudget
from inferlane_gateway.memory.spool import Bytes
from inferlane_gateway.protocols.oip.schema import MESSAGES
from inferlane_gateway.protocols.oip.service import Outputs, Parameters, refuse_extensions
from inferlane_gateway.protocols.oip.tensors import Input, bytes_of, datatype_of, feed_of, invalid
from inferlane_schemas.arrays.tensors import Array
from inferlane_schemas.errors import quoted

_CONTENTS = {
    "BOOL": "bool_contents",
    **dict.fromkeys(("INT8", "INT16", "INT32"), "int_contents"),
    **dict.fromkeys(("UINT8", "UINT16", "UINT32"), "uint_contents"),
    **{kind: f"{kind.lower()}_contents" for kind in ("INT64", "UINT64", "FP32", "FP64", "BYTES")},
}
_PLAIN = Parameters()
_MAX_FIELDS = 2048
_SMALL_BYTES = 1 << 18
_RAW_OUTPUT_FIELD = MESSAGES["InferResponse"].DESCRIPTOR.fields_by_name["raw_output_contents"].number
_RESPONSE_FIELD = MESSAGES["StreamResponse"].DESCRIPTOR.fields_by_name["infer_response"].number


def parse(kind: Any, data: bytes) -> Any:
    try:
        if len(data) > _SMALL_BYTES:
            _check_field_count(data)
        return kind.FromString(data)
    except (DecodeError, IndexError):
        raise invalid("the request is not a message of this method, or is cut short") from None


def _check_field_count(data: bytes) -> None:
    """An empty tensor takes two bytes on the wire and dozens once parsed, so count them first."""
    position = 0

    def number() -> int:
        nonlocal position
        value = 0
        for shift in range(0, 70, 7):
            position += 1
            value |= (data[position - 1] & 127) << shift
            if data[position - 1] < 128:
                return value
        raise DecodeError

    for _ in range(_MAX_FIELDS):
        if position >= len(data):
            return
        wire_type = number() & 7
        if wire_type in (0, 2):
            value = number()
            position += value if wire_type else 0
        elif wire_type in (1, 5):
            position += 8 if wire_type == 1 else 4
        else:
            raise DecodeError
    raise invalid(f"the request has more than {_MAX_FIELDS} tensors and parameters")


def parameters_of(request: Any) -> Parameters:
    if not request.parameters:
        return _PLAIN
    values = {
        key: getattr(value, choice)
        for key, value in request.parameters.items()
        if (choice := value.WhichOneof("parameter_choice"))
    }
    try:
        return msgspec.convert(values, Parameters)
    except msgspec.ValidationError as error:
        raise invalid(f"parameters: {error}") from None


def feed_from(request: Any, budget: MemoryBudget) -> dict[str, Array]:
    for tensor in (*request.inputs, *request.outputs):
        if given := tensor.parameters:
            refuse_extensions(tensor.name, "shared_memory_region" in given, "classification" in given)
    return feed_of([tensor.name for tensor in request.inputs], _arrays(request, budget))


def _arrays(request: Any, budget: MemoryBudget) -> Iterator[Array]:
    raw, total = request.raw_input_contents, 0
    if raw and len(raw) != len(request.inputs):
        raise invalid(f"the request has {len(request.inputs)} inputs, but {len(raw)} raw_input_contents")
    for index, tensor in enumerate(request.inputs):
        declared = Input(tensor.name, tensor.datatype, tensor.shape, budget.max_request_bytes)
        if raw:
            array = declared.from_bytes(raw[index])
        elif field := _CONTENTS.get(tensor.datatype):
            array = declared.from_values(getattr(tensor.contents, field))
        else:
            raise invalid(f"input {quoted(tensor.name)}: {tensor.datatype} goes in raw_input_contents")
        budget.check_size(total := total + array.nbytes)
        yield array


def serialize(response: Any, outputs: Outputs, streamed: bool) -> list[Bytes]:
    """An InferResponse or a StreamResponse, in parts. Protobuf would copy each tensor three times."""
    datatypes = [datatype_of(name, array) for name, array in outputs.items()]
    parts: list[Bytes] = []
    for datatype, (name, array) in zip(datatypes, outputs.items(), strict=True):
        response.outputs.add(name=name, datatype=datatype, shape=array.shape)
        data = bytes_of(name, array)
        parts += (_field_head(_RAW_OUTPUT_FIELD, len(data)), data)
    parts.insert(0, response.SerializeToString())
    if streamed:
        parts.insert(0, _field_head(_RESPONSE_FIELD, sum(map(len, parts))))
    return parts


def _field_head(number: int, length: int) -> bytes:
    """The tag and length that precede a field of bytes, for field numbers under 16."""
    head = [number << 3 | 2]
    while length > 127:
        head.append(length & 127 | 128)
        length >>= 7
    return bytes([*head, length])
