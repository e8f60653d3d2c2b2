"""Handles the handshakes and detections of Frigate's `zmq` detector.

After one failed handshake Frigate detects nothing, so that reply waits until the model is loaded. Frigate
restarts if a reply has any shape but [20,6], so every error gets a reply of zeros. Frigate does not send its
timeout. It closes its connection when the timeout passes, and the gateway then withdraws the request.
"""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import msgspec
import numpy as np

from inferlane import InferenceError
from inferlane_gateway import log
from inferlane_gateway.forwarding.forwarder import Forwarder, Outcome, PendingRequest
from inferlane_gateway.forwarding.sequences import StreamPosition
from inferlane_gateway.forwarding.streams import Request
from inferlane_gateway.memory.budget import Reservation
from inferlane_gateway.protocols.frigate.rows import ROWS, asked_for, rows_for
from inferlane_gateway.protocols.frigate.uploads import Uploads
from inferlane_gateway.protocols.zeromq.replies import IncomingRequest
from inferlane_gateway.protocols.zeromq.requests import ErrorLog, read_array, read_header, read_payload
from inferlane_schemas import errors
from inferlane_schemas.arrays.tensors import Array
from inferlane_schemas.config.tables import GatewayConfig
from inferlane_schemas.detection.layouts import SIZES_INPUT, image_size
from inferlane_schemas.errors import printable, quoted
from inferlane_schemas.wire.common import PIPELINE
from inferlane_schemas.wire.detection import CANNOT_DETECT

_REPLY_HEADER = b'{"shape":[20,6],"dtype":"float32"}'
_NOTHING = [_REPLY_HEADER, bytes(ROWS * 6 * 4)]
# Frigate waits 30 s for a handshake, and its watchdog 10 s for a detection.
_HANDSHAKE_S = 28.0
_DETECTION_MS = 9500.0
# Half of Frigate's default timeout. A connection that closes sooner is likely a Frigate that is stopping.
_GAVE_UP_S = 0.1
_POLL_S = 0.05
_MAX_CONNECTIONS = 4096
_ADVICE = "set model_type in Frigate, or frigate_types under [gateway]"


class _Header(msgspec.Struct):
    model_request: bool = False
    model_data: bool = False
    model_name: str = ""
    shape: tuple[int, ...] = ()
    dtype: str = "uint8"
    model_type: str = "ssd"


class Frigate:
    """Remembers each connection's model, since only a handshake names one."""

    def __init__(self, forwarder: Forwarder, config: GatewayConfig, uploads: Uploads | None) -> None:
        self._forwarder = forwarder
        self._models = forwarder.models
        self._config = config
        self._uploads = uploads
        self._error_log = ErrorLog("Frigate")
        # By connection, least recently used first. The model is "" if the connection has named none.
        self._peer_models: dict[bytes, str] = {}
        self._too_slow: set[str] = set()

    async def handle(self, incoming: IncomingRequest) -> list[bytes] | None:
        peer, parts = incoming.peer, incoming.parts
        model = self._peer_models.get(peer) or self._config.frigate_model
        try:
            header = read_header(parts, _Header)
            if header.model_request or header.model_data:
                return [msgspec.json.encode(await self._handshake(peer, header, parts))]
            self._forwarder.budget.check_size(sum(map(len, parts)))
            reservation = incoming.admit()
            if not (model := model or await self._only_model(peer)):
                return None
            self._remember(peer, model)
            return await self._detect(model, header, incoming, reservation)
        except Exception as fault:
            self._count(model or next(iter(self._models.listed), None), self._error_log.note(fault))
            return _NOTHING

    def _remember(self, peer: bytes, model: str) -> None:
        self._peer_models.pop(peer, None)
        self._peer_models[peer] = model
        if len(self._peer_models) > _MAX_CONNECTIONS:
            del self._peer_models[next(iter(self._peer_models))]

    def _count(self, model: str | None, error: InferenceError) -> None:
        """Count an error of the gateway's own in the broker's metrics, where it appears as `upstream`."""
        if model in self._models.listed:
            with suppress(InferenceError):
                self._forwarder.streams.open(model, StreamPosition("")).report(error)

    async def _only_model(self, peer: bytes) -> str | None:
        """For a connection without a handshake: an old Frigate, or one that outlived the last gateway."""
        try:
            return await self._models.only_model("frigate_model")
        except InferenceError as error:
            if error.code != errors.UNKNOWN_MODEL or peer in self._peer_models:
                raise
            # Given zeros, Frigate would never detect again. With no reply it times out and names its model.
            self._error_log.note(error)
            self._remember(peer, "")
            return None

    async def _handshake(self, peer: bytes, header: _Header, parts: list[memoryview]) -> dict[str, object]:
        key = "model_saved" if header.model_data else "model_available"
        name = header.model_name[:-5] if header.model_name.lower().endswith(".onnx") else header.model_name
        try:
            with self._forwarder.budget.admit(sum(map(len, parts))):
                try:
                    async with asyncio.timeout(_HANDSHAKE_S):
                        await self._until_loaded(name, read_payload(parts) if header.model_data else None)
                except TimeoutError:
                    text = f"it was not loaded within {_HANDSHAKE_S:g} s; look in the service's log"
                    raise InferenceError(errors.UNAVAILABLE, text) from None
        except InferenceError as error:
            if header.model_data or not self._uploads:
                log.error("Frigate cannot use model %s: %s", quoted(name), printable(error.message))
            return {key: False, "model_loaded": False, "message": error.message}
        self._remember(peer, name)
        return {key: True, "model_loaded": True}

    async def _until_loaded(self, name: str, upload: memoryview | None) -> None:
        while True:
            try:
                if (await self._models.find(name, fresh=True)).ready:
                    return
            except InferenceError as error:
                # Uploads need `serve`, whose broker lists its models from the start: an empty list is final.
                unknown = error.code == errors.UNKNOWN_MODEL or (self._uploads and not self._models.listed)
                if unknown and not (self._uploads and self._uploads.has(name)):
                    if upload is None:
                        raise
                    if not self._uploads:
                        text = f"{error.message}; serve its file, or set frigate_uploads under [gateway]"
                        raise InferenceError(errors.UNKNOWN_MODEL, text) from None
                    await self._uploads.save(name, upload)
            await asyncio.sleep(_POLL_S)

    async def _feed(self, model: str, image: Array) -> Array | dict[str, Array]:
        status = await self._models.find(model)
        info = status.info or (await self._models.find(model, fresh=True)).info
        names = [port.name for port in info.inputs if not port.optional] if info else []
        if SIZES_INPUT not in names:
            return image
        # D-FINE multiplies its x, y pairs by this, so the width comes first.
        return {name: np.array([_size_of(image)]) if name == SIZES_INPUT else image for name in names}

    async def _detect(
        self, model: str, header: _Header, incoming: IncomingRequest, reservation: Reservation
    ) -> list[bytes]:
        parts, started = incoming.parts, time.monotonic()
        image = read_array(header.dtype, header.shape, read_payload(parts))
        width, height = _size_of(image)
        kind = self._config.frigate_types.get(model, header.model_type.replace("yologeneric", "yolo-generic"))
        with _advising(model):
            asked = asked_for(kind)
        request = Request(await self._feed(model, image), deadline_ms=_DETECTION_MS, often_cancelled=True)
        if asked and not ((info := self._models.infos.get(model)) and info.provider == PIPELINE):
            request.detect = asked
        # The client copies the image, and the reservation covers one copy.
        del image
        parts.clear()
        pending = self._forwarder.submit(reservation, model, request)
        outcome = await self._outcome(pending, incoming, started)
        if error := outcome.error:
            is_wrong_kind = CANNOT_DETECT in error.message
            self._error_log.note(
                InferenceError(error.code, f"{error.message}; {_ADVICE}") if is_wrong_kind else error
            )
            if not outcome.was_sent:
                self._count(model, error)
            return _NOTHING
        with _advising(model):
            return [_REPLY_HEADER, rows_for(asked, outcome.take(), width, height).tobytes()]

    async def _outcome(self, pending: PendingRequest, incoming: IncomingRequest, started: float) -> Outcome:
        """Raises CancelledError, which ends the request without a reply, if Frigate gives up first."""

        def on_gone(_: object) -> None:
            self._peer_models.pop(incoming.peer, None)
            if not pending.done():
                self._give_up(pending, time.monotonic() - started)

        if not (gone := incoming.gone):
            return await pending
        gone.add_done_callback(on_gone)
        try:
            return await pending
        finally:
            gone.remove_done_callback(on_gone)

    def _give_up(self, pending: PendingRequest, waited_s: float) -> None:
        model = pending.model
        if not pending.sent:
            self._count(model, InferenceError(errors.DEADLINE_EXCEEDED, "Frigate stopped waiting for it"))
        pending.cancel(errors.DEADLINE_EXCEEDED)
        if waited_s >= _GAVE_UP_S and model not in self._too_slow:
            self._too_slow.add(model)
            log.warning(
                "Frigate gave up on model %s after %.0f ms, and sees nothing when it does; raise "
                "request_timeout_ms under its detector, or use a faster model or device",
                quoted(model),
                waited_s * 1000,
            )


@contextmanager
def _advising(model: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise InferenceError(errors.INVALID_INPUT, f"model {quoted(model)}: {error}; {_ADVICE}") from None


def _size_of(image: Array) -> tuple[int, int]:
    """The header names no layout; it is one of NCHW, NHWC, HWNC and HWCN, with a batch of 1."""
    if (size := image_size(image.shape)) and image.size in (size[0] * size[1], 3 * size[0] * size[1]):
        return size
    raise InferenceError(errors.INVALID_INPUT, f"expected one image, got shape {list(image.shape)}")
