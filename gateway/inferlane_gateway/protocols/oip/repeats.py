"""Serves an HTTP request that repeats its connection's last one in everything but its tensors' bytes.

Callers send the same head and the same JSON again and again. Parsing, routing and checking those costs
several times what a small model does. So after aiohttp has served a small binary request, its connection
keeps a `Pattern`, and a request that begins with the same bytes goes straight to the forwarder.

Only a result like the last one is written here. For an error, or outputs of another shape or version, the
request is given to aiohttp after all, and its handler responds with the outcome that is already there.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from inferlane import InferenceError
from inferlane_gateway.forwarding.forwarder import Outcome, PendingRequest
from inferlane_gateway.memory.budget import CallerUsage
from inferlane_gateway.protocols.oip.bodies import Layout, RequestBody
from inferlane_gateway.protocols.oip.service import Outputs, Service
from inferlane_schemas.wire.model_info import ModelInfo

# The most bytes of a request, and of a response. No reservation covers a request until all of it has come.
MAX_REQUEST_BYTES = 32 << 10
MAX_RESPONSE_BYTES = 16 << 10


@dataclass(slots=True)
class Pattern:
    """A request and its response, less their tensors' bytes."""

    service: Service
    info: ModelInfo
    # Whether the request's token is still accepted.
    is_admitted: Callable[[], bool]
    # The request's head and JSON, its whole length, and what they say.
    start: bytes
    size: int
    decoded: RequestBody
    inputs: list[Layout]
    # The response's head and JSON, which hold for these outputs from the model that `info` describes.
    response_start: bytes
    outputs: list[Layout]

    def submit(self, request: bytes, caller: CallerUsage) -> PendingRequest | None:
        """Send a request that begins with `start`. None if it is refused; aiohttp's handler then says why."""
        service, feed, offset = self.service, {}, len(self.start)
        if not (self.is_admitted() and service.known_info(self.info.name) is self.info):
            return None
        for name, dtype, shape in self.inputs:
            feed[name] = array = np.ndarray(shape, dtype, request, offset)
            offset += array.nbytes
        try:
            reservation = service.budget.admit(self.size, caller)
        except InferenceError:
            return None
        return service.start(self.info.name, feed, self.decoded.parameters, reservation)

    def response_to(self, outcome: Outcome) -> bytes | None:
        """The whole response, if the outcome is like the last."""
        outputs: Outputs = outcome.outputs
        if outcome.version != self.info.version or not (
            self.decoded.outputs or len(outputs) == len(self.outputs)
        ):
            return None
        response = self.response_start
        for name, dtype, shape in self.outputs:
            array = outputs.get(name)
            if type(array) is not np.ndarray or array.shape != shape or array.dtype != dtype:
                return None
            response += array.tobytes()
        return response
