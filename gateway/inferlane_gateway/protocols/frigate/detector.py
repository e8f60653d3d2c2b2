"""Frigate's `zmq` detector.

Frigate goes blind after one failed handshake, so that reply waits for the model. It restarts when a
detection has any shape but [20,6], so every error is answered with zeros. It does not say how long it will
wait for a detection. When that time is up it closes its connection, and the request is withdrawn then.
"""

import asyncio
import logging
import time
from contextlib import suppress

import msgspec
import numpy as np

from inferlane import InferenceError
from inferlane_gateway.forwarding.backend import Backend
from inferlane_gateway.forwarding.dispatcher import Answer, Ticket
from inferlane_gateway.forwarding.streams import Entry
from inferlane_gateway.memory.budget import Claim
from inferlane_gateway.protocols.frigate.rows import ROWS, rows_for
from inferlane_gateway.protocols.frigate.uploads import Uploads
from inferlane_gateway.protocols.zeromq.replies import Exchange
from inferlane_gateway.protocols.zeromq.requests import Faults, read_array, read_header, read_payload
from inferlane_schemas.arrays.tensors import Array
from inferlane_schemas.config.tables import GatewayConfig
from inferlane_schemas.errors import (
    DEADLINE_EXCEEDED,
    INVALID_INPUT,
    UNAVAILABLE,
    UNKNOWN_MODEL,
    printable,
    quoted,
)

log = logging.getLogger("inferlane.gateway")

_REPLY_HEADER = b'{"shape":[20,6],"dtype":"float32"}'
_NOTHING = [_REPLY_HEADER, bytes(ROWS * 6 * 4)]
# Frigate waits 30 s for a handshake, and its watchdog 10 s for a detection.
_HANDSHAKE_S = 28.0
_DETECTION_MS = 9500.0
# Half of Frigate's default timeout. A connection that closes sooner is likely a Frigate that is stopping.
_GAVE_UP_S = 0.1
_POLL_S = 0.05
_MAX_CONNECTIONS = 4096
_SIZES_INPUT = "orig_target_sizes"


class _Header(msgspec.Struct):
    model_request: bool = False
    model_data: bool = False
    model_name: str = ""
    shape: tuple[int, ...] = ()
    dtype: str = "uint8"
    model_type: str = "ssd"


class Frigate:
    def __init__(self, backend: Backend, config: GatewayConfig, uploads: Uploads | None) -> None:
        self._backend = backend
        self._config = config
        self._uploads = uploads
        self._faults = Faults("Frigate")
        # Detections name no model. By connection, least recently used first; "" if it has named none.
        self._models: dict[bytes, str] = {}
        self._too_slow: set[str] = set()

    async def answer(self, exchange: Exchange) -> list[bytes] | None:
        peer, parts = exchange.peer, exchange.parts
        model = self._models.get(peer) or self._config.frigate_model
        try:
            header = read_header(parts, _Header)
            if header.model_request or header.model_data:
                return [msgspec.json.encode(await self._handshake(peer, header, parts))]
            self._backend.room.check_size(sum(map(len, parts)))
            claim = exchange.admit()
            if not (model := model or await self._only_model(peer)):
                return None
            self._remember(peer, model)
            return await self._detect(model, header, exchange, claim)
        except Exception as fault:
            self._count(model or next(iter(self._backend.catalog.models), None), self._faults.note(fault))
            return _NOTHING

    def _remember(self, peer: bytes, model: str) -> None:
        self._models.pop(peer, None)
        self._models[peer] = model
        if len(self._models) > _MAX_CONNECTIONS:
            del self._models[next(iter(self._models))]

    def _count(self, model: str | None, error: InferenceError) -> None:
        """Puts an error that the broker has not seen into its metrics, as an outcome of `upstream`."""
        if model in self._backend.catalog.models:
            with suppress(InferenceError):
                self._backend.streams.lane(model, "").report(error)

    async def _only_model(self, peer: bytes) -> str | None:
        """For a connection without a handshake: an old Frigate, or one that outlived the last gateway."""
        try:
            return await self._backend.catalog.only_model("frigate_model")
        except InferenceError as error:
            if error.code != UNKNOWN_MODEL or peer in self._models:
                raise
            # Zeros would blind it for good. With no reply it times out, and names its model again.
            self._faults.note(error)
            self._remember(peer, "")
            return None

    async def _handshake(self, peer: bytes, header: _Header, parts: list[memoryview]) -> dict[str, object]:
        had = "model_saved" if header.model_data else "model_available"
        name = header.model_name[:-5] if header.model_name.lower().endswith(".onnx") else header.model_name
        try:
            with self._backend.room.claim(sum(map(len, parts))):
                try:
                    async with asyncio.timeout(_HANDSHAKE_S):
                        await self._until_loaded(name, read_payload(parts) if header.model_data else None)
                except TimeoutError:
                    text = f"it was not loaded within {_HANDSHAKE_S:g} s; look in the service's log"
                    raise InferenceError(UNAVAILABLE, text) from None
        except InferenceError as error:
            if header.model_data or not self._uploads:
                log.error("Frigate cannot use model %s: %s", quoted(name), printable(error.message))
            return {had: False, "model_loaded": False, "message": error.message}
        self._remember(peer, name)
        return {had: True, "model_loaded": True}

    async def _until_loaded(self, name: str, upload: memoryview | None) -> None:
        while True:
            try:
                if (await self._backend.catalog.find(name, fresh=True)).ready:
                    return
            except InferenceError as error:
                # Uploads come with `serve`, whose broker knows all its other models from the start.
                unknown = error.code == UNKNOWN_MODEL or (self._uploads and not self._backend.catalog.models)
                if unknown and not (self._uploads and self._uploads.has(name)):
                    if upload is None:
                        raise
                    if not self._uploads:
                        text = f"{error.message}; serve its file, or set frigate_uploads under [gateway]"
                        raise InferenceError(UNKNOWN_MODEL, text) from None
                    await self._uploads.save(name, upload)
            await asyncio.sleep(_POLL_S)

    async def _feed(self, model: str, image: Array) -> Array | dict[str, Array]:
        status = await self._backend.catalog.find(model)
        info = status.info or (await self._backend.catalog.find(model, fresh=True)).info
        names = [port.name for port in info.inputs if not port.optional] if info else []
        if _SIZES_INPUT not in names:
            return image
        # D-FINE multiplies its x, y pairs by this, so the width comes first.
        return {name: np.array([_size_of(image)]) if name == _SIZES_INPUT else image for name in names}

    async def _detect(self, model: str, header: _Header, exchange: Exchange, claim: Claim) -> list[bytes]:
        parts, started = exchange.parts, time.monotonic()
        image = read_array(header.dtype, header.shape, read_payload(parts))
        width, height = _size_of(image)
        entry = Entry(await self._feed(model, image), deadline_ms=_DETECTION_MS, impatient=True)
        # The client copies the image, and the claim covers one copy.
        del image
        parts.clear()
        ticket = self._backend.dispatcher.submit(claim, model, entry)
        answer = await self._await_answer(ticket, exchange, started)
        if answer.error:
            self._faults.note(answer.error)
            if not answer.was_sent:
                self._count(model, answer.error)
            return _NOTHING
        outputs = answer.take()
        kind = self._config.frigate_types.get(model, header.model_type.replace("yologeneric", "yolo-generic"))
        info = self._backend.catalog.infos.get(model)
        try:
            rows = rows_for(kind, outputs, width, height, info.metadata if info else ())
            return [_REPLY_HEADER, rows.tobytes()]
        except ValueError as error:
            advice = "set model_type in Frigate, or frigate_types under [gateway]"
            raise InferenceError(INVALID_INPUT, f"model {quoted(model)}: {error}; {advice}") from None

    async def _await_answer(self, ticket: Ticket, exchange: Exchange, started: float) -> Answer:
        """Raises CancelledError, which ends the exchange without a reply, if Frigate gives up first."""

        def on_gone(_: object) -> None:
            self._models.pop(exchange.peer, None)
            if not ticket.done():
                self._give_up(ticket, time.monotonic() - started)

        if not (gone := exchange.gone):
            return await ticket
        gone.add_done_callback(on_gone)
        try:
            return await ticket
        finally:
            gone.remove_done_callback(on_gone)

    def _give_up(self, ticket: Ticket, waited_s: float) -> None:
        model = ticket.model
        if not ticket.sent:
            self._count(model, InferenceError(DEADLINE_EXCEEDED, "Frigate stopped waiting for it"))
        ticket.cancel(DEADLINE_EXCEEDED)
        if waited_s >= _GAVE_UP_S and model not in self._too_slow:
            self._too_slow.add(model)
            log.warning(
                "Frigate gave up on model %s after %.0f ms, and sees nothing when it does; raise "
                "request_timeout_ms under its detector, or use a faster model or device",
                quoted(model),
                waited_s * 1000,
            )


def _size_of(image: Array) -> tuple[int, int]:
    """The header names no layout; it is one of NCHW, NHWC, HWNC and HWCN, with a batch of 1."""
    match image.shape:
        case (1, height, width, 1 | 3) | (1, 1 | 3, height, width):
            return width, height
        case (height, width, 1, 1 | 3) | (height, width, 3, 1):
            return width, height
    raise InferenceError(INVALID_INPUT, f"expected one image, got shape {list(image.shape)}")
