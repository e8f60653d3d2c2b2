"""Takes images from imagezmq's senders. A REQ sender waits for ever, so every request gets one reply."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from weakref import WeakKeyDictionary

import msgspec
import zmq
import zmq.asyncio

from inferlane import Frame, InferenceError, Result
from inferlane_gateway.forwarding.forwarder import Forwarder
from inferlane_gateway.forwarding.sequences import StreamPosition
from inferlane_gateway.forwarding.streams import Request, StreamSender, bare_error
from inferlane_gateway.memory.budget import Reservation
from inferlane_gateway.protocols.zeromq import requests
from inferlane_gateway.protocols.zeromq.replies import IncomingRequest
from inferlane_schemas.arrays.tensors import Array
from inferlane_schemas.config.tables import GatewayConfig
from inferlane_schemas.errors import DROPPED, SetupError, quoted
from inferlane_transport.addresses import check_endpoint

# A reply leaves out larger outputs, which are too slow to encode as JSON. Consumers still get them.
_MAX_REPLY_VALUES = 16_384
# A stream that drops its oldest requests keeps the pixels of this many.
_KEPT_IMAGES = 8


class _Header(msgspec.Struct):
    msg: object = ""
    dtype: str | None = None
    shape: tuple[int, ...] = ()

    @property
    def stream(self) -> str:
        """Senders put anything in `msg`. Only a name or a camera's number makes a stream."""
        return str(self.msg) if isinstance(self.msg, str | int) else ""


class ImageZmq:
    """Sends each image to the ordered stream that has its sender's name."""

    def __init__(self, forwarder: Forwarder, config: GatewayConfig) -> None:
        self._forwarder = forwarder
        self._config = config
        self._error_log = requests.ErrorLog("imagezmq")
        self._reservations: WeakKeyDictionary[StreamSender, deque[Reservation]] = WeakKeyDictionary()

    async def handle(self, incoming: IncomingRequest) -> list[bytes]:
        reply: dict[str, object] = {"stream": None, "seq": None, "error": None, "outputs": {}}
        try:
            header = requests.read_header(incoming.parts, _Header)
            reply["stream"] = header.stream or None
            reservation = incoming.admit()
            model = await self._model()
            request = self._request(model, header, incoming.parts)
            # The client copies the image, and the reservation covers one copy.
            incoming.parts.clear()
            refusal = request.feed if isinstance(request.feed, InferenceError) else None
            position = StreamPosition(header.stream, sender=incoming.peer)
            outcome = await self._forwarder.submit(reservation, model, request, position)
            reply["seq"] = outcome.seq
            if refusal:
                raise bare_error(refusal)
            reply["outputs"] = {name: _plain(value) for name, value in outcome.take().items()}
        except Exception as fault:
            error = self._error_log.note(fault)
            reply["error"] = {"code": error.code, "message": error.message}
        return [msgspec.json.encode(reply)]

    @asynccontextmanager
    async def follow(self, endpoint: str) -> AsyncIterator[None]:
        """Take a PUB sender's images while the block runs."""
        check_endpoint(endpoint)
        with zmq.asyncio.Context.instance().socket(zmq.SUB) as subscriber:
            requests.set_limits(subscriber, self._forwarder.budget.max_request_bytes)
            subscriber.ipv6 = "[" in endpoint
            # A sender that loses power never closes its connection, and a subscriber never writes to it.
            subscriber.tcp_keepalive, subscriber.tcp_keepalive_idle = 1, 10
            subscriber.tcp_keepalive_intvl, subscriber.tcp_keepalive_cnt = 5, 3
            subscriber.linger = 0
            subscriber.subscribe(b"")
            try:
                subscriber.connect(endpoint)
            except zmq.ZMQError as error:
                raise SetupError(f"cannot connect to {quoted(endpoint)}: {error.strerror}") from None

            async def receive() -> None:
                while True:
                    await self._publish(
                        endpoint, [p.buffer for p in await subscriber.recv_multipart(copy=False)]
                    )
                    await asyncio.sleep(0)

            receiver = asyncio.create_task(receive())
            try:
                yield
            finally:
                receiver.cancel()

    async def _publish(self, endpoint: str, parts: list[memoryview]) -> None:
        """A PUB sender takes no backpressure, so the stream drops its oldest images."""
        stream = None
        try:
            header = requests.read_header(parts, _Header)
            model, position = await self._model(), StreamPosition(header.stream, sender=endpoint)
            stream = self._forwarder.streams.open(model, position, "drop_oldest")
            reservations = self._reservations.setdefault(stream, deque())
            while len(reservations) >= _KEPT_IMAGES + stream.unsent:
                reservations.popleft().shrink()
            reservations.append(reservation := self._forwarder.budget.admit(sum(map(len, parts))))
            outcome = stream.submit(self._request(model, header, parts))
            outcome.add_done_callback(partial(self._published, reservation))
        except InferenceError as error:
            self._error_log.note(error)
            if stream:
                stream.report(error)

    def _published(self, reservation: Reservation, outcome: asyncio.Future[Result]) -> None:
        reservation.release()
        error = outcome.exception() or outcome.result().error
        if isinstance(error, InferenceError) and error.code != DROPPED:
            self._error_log.note(error)

    async def _model(self) -> str:
        if name := self._config.imagezmq_model:
            return (await self._forwarder.models.find(name)).name
        return await self._forwarder.models.only_model("imagezmq_model")

    def _request(self, model: str, header: _Header, parts: list[memoryview]) -> Request:
        # Images without a name share one stream, so none of them may leave a state for the next.
        is_alone = not header.stream and self._forwarder.models.may_have_state(model)
        try:
            data = requests.read_payload(parts)
            self._forwarder.budget.check_size(len(data), "the image")
            if header.dtype is None:
                return Request(Frame.encoded(data), end_segment=is_alone)
            return Request(
                self._feed(requests.read_array(header.dtype, header.shape, data)), end_segment=is_alone
            )
        except InferenceError as error:
            return Request(bare_error(error))

    def _feed(self, array: Array) -> Frame | Array:
        """An image becomes a frame for the worker to prepare. Any other array is the model's input."""
        match array.dtype.name, array.shape:
            case "uint8", (_, _) | (_, _, 1):
                return Frame.gray(array)
            case "uint8", (_, _, 3 | 4):
                return (Frame.bgr if self._config.imagezmq_color == "bgr" else Frame.rgb)(array[..., :3])
        return array


def _plain(value: Array | list[Array | None] | None) -> object:
    if isinstance(value, list):
        return list(map(_plain, value))
    if value is None or value.size > _MAX_REPLY_VALUES or value.dtype.kind == "c":
        return None
    return value.tolist()
