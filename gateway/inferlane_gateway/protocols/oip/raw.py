"""Triton's raw binary request: a body with no JSON, whose bytes are the model's one input."""

import math

from inferlane_gateway.protocols.oip.service import dims_of, takes_batches
from inferlane_gateway.protocols.oip.tensors import THEIR_TYPES, Input, invalid
from inferlane_schemas.arrays.tensors import Array
from inferlane_schemas.errors import quoted
from inferlane_schemas.wire.model_info import ModelInfo
from inferlane_schemas.wire.sizes import ITEM_BYTES, STRING

_ADVICE = "describe the tensors in JSON, and give its length in Inference-Header-Content-Length"


def raw_feed(info: ModelInfo, body: memoryview, max_bytes: int) -> dict[str, Array]:
    """As in Triton, a model that takes batches gets one row, and one free axis follows from the length."""
    ports = [port for port in info.inputs if not port.optional]
    if len(ports) != 1:
        raise invalid(f"a raw request is for a model with one input, and this has {len(ports)}; {_ADVICE}")
    [port] = ports
    name = f"input {quoted(port.name)}"
    if port.shape is None or port.dtype not in THEIR_TYPES:
        raise invalid(f"{name} has no declared type and shape that a raw request could have; {_ADVICE}")
    shape = [1, *dims_of(port)[1:]] if takes_batches(info) else dims_of(port)
    if shape.count(-1) > 1:
        raise invalid(f"{name} has shape {shape}, and a raw request can fill only one free axis; {_ADVICE}")
    fixed = math.prod(length for length in shape if length != -1)
    if port.dtype == STRING:
        if fixed != 1 or -1 in shape:
            raise invalid(f"{name} has shape {shape}, and a raw request is one string; {_ADVICE}")
        body = memoryview(len(body).to_bytes(4, "little") + body)
    elif -1 in shape:
        step = fixed * ITEM_BYTES[port.dtype]
        if not step or len(body) % step:
            raise invalid(f"{name}: expected a multiple of {step} bytes for shape {shape}, got {len(body)}")
        shape[shape.index(-1)] = len(body) // step
    return {port.name: Input(port.name, THEIR_TYPES[port.dtype], shape, max_bytes).from_bytes(body)}
