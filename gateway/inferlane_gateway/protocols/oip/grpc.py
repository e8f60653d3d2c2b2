"""Serves the Open Inference Protocol over gRPC."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Hashable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NoReturn, cast
from weakref import WeakValueDictionary

import grpc
from google.protobuf.json_format import ParseDict

from inferlane import InferenceError
from inferlane_gateway.access import NO_TOKEN, Access, address_of
from inferlane_gateway.forwarding.forecast import size_of
from inferlane_gateway.forwarding.forwarder import CALLER_LEFT, Outcome, PendingRequest
from inferlane_gateway.forwarding.streams import bare_error
from inferlane_gateway.memory.budget import OVERHEAD_BYTES, CallerUsage, Reservation
from inferlane_gateway.memory.spool import StoredResponse
from inferlane_gateway.protocols.oip import limits, protos
from inferlane_gateway.protocols.oip.grpc_sockets import hang_up
from inferlane_gateway.protocols.oip.schema import MESSAGES, METHODS, SERVICE
from inferlane_gateway.protocols.oip.service import Json, Service, chosen, statuses
from inferlane_gateway.protocols.oip.tensors import invalid
from inferlane_gateway.protocols.oip.writes import Write, Writer
from inferlane_schemas.errors import DROPPED, SetupError, printable

Context = grpc.aio.ServicerContext[bytes, bytes]
_MAX_CALLS = 4096
# Requests of one streaming call that may await their responses before reading stops.
_STREAM_WINDOW = 1024
# A message counts against the budget only once it is read whole, so a connection reads few at a time.
_READS_AT_ONCE = 4
_POLL_S = 0.25
# A status travels in a header, and clients drop the call if that is large.
_MAX_DETAILS = 1500


@asynccontextmanager
async def serve_grpc(address: str, service: Service, access: Access) -> AsyncIterator[str]:
    """Serve while the block runs, and give the address with its real port."""
    # gRPC does not say why a bind failed, so the address is tried with a plain socket first.
    with access.listen(address, "--grpc") as listener:
        address, port = address_of(listener), listener.getsockname()[1]
    options = {
        "grpc.so_reuseport": 0,
        "grpc.max_receive_message_length": min(service.budget.max_request_bytes, 2**31 - 1),
        "grpc.max_send_message_length": -1,
        # Probing widens every call's window to megabytes, which gRPC then buffers before anything reads it.
        "grpc.http2.bdp_probe": 0,
        # gRPC makes this the socket's TCP_USER_TIMEOUT. Its 20 s would cut off a reader that pauses.
        "grpc.keepalive_timeout_ms": 2**31 - 1,
        # One connection cannot take every call. Its further calls wait at the caller.
        "grpc.max_concurrent_streams": _MAX_CALLS // 2,
        "grpc.max_allowed_incoming_connections": limits.grpc_connections(),
        # Only a connection without calls is idle. Its caller reconnects automatically for the next call.
        "grpc.max_connection_idle_ms": int(limits.GRPC_IDLE_S * 1000),
        "grpc.server_handshake_timeout_ms": int(limits.GRPC_HANDSHAKE_S * 1000),
    }
    handlers = grpc.method_handlers_generic_handler(SERVICE, _Methods(service, access, port).table())
    server = grpc.aio.server(None, [handlers], None, list(options.items()), _MAX_CALLS)
    try:
        if tls := access.tls:
            server.add_secure_port(address, grpc.ssl_server_credentials([(tls.key, tls.certificate)]))
        else:
            server.add_insecure_port(address)
    except RuntimeError:
        raise SetupError(f"cannot serve gRPC on {address}; check --grpc and the TLS files") from None
    await server.start()
    try:
        yield address
    finally:
        await server.stop(0.5)


class _Peer:
    """One connection. Its unary calls count as one caller, and each streaming call as another."""

    def __init__(self, hang_up: Callable[[], None]) -> None:
        self.hang_up = hang_up
        self.connection = CallerUsage()
        self.unary = CallerUsage(self.connection)
        self.reading = asyncio.Semaphore(_READS_AT_ONCE)
        self.call_ended = asyncio.Event()

    async def until(self, condition: Callable[[], bool]) -> None:
        """Wait for a condition on the budget. This polls, as other connections free room without a signal."""
        while not condition():
            self.call_ended.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout(_POLL_S):
                    await self.call_ended.wait()


@dataclass(slots=True)
class _Inference:
    """One inference, from its request until its response has been written."""

    peer: _Peer
    caller: CallerUsage
    writer: Writer
    arrived: float = field(default_factory=time.monotonic)
    response: Any = field(default_factory=MESSAGES["InferResponse"])
    outputs: list[str] = field(default_factory=list)
    reservation: Reservation | None = None
    pending: PendingRequest | None = None
    # From when it is known until its response is given to gRPC.
    outcome: Outcome | None = None
    # In a streaming call an outcome may come long before its turn, so this task runs `collect`.
    collecting: asyncio.Task[None] | None = None
    body: StoredResponse | None = None
    write: Write | None = None
    error: InferenceError | None = None

    async def start(self, service: Service, data: bytes, context: Context, stream: Hashable = None) -> None:
        parameters = None
        try:
            request = protos.parse(MESSAGES["InferRequest"], data)
            self.response.model_name, self.response.model_version = request.model_name, request.model_version
            self.response.id, parameters = request.id, protos.parameters_of(request)
            self.reservation = reservation = service.budget.admit(len(data), self.caller)
            model = await service.find(request.model_name, request.model_version)
            feed = protos.feed_from(request, service.budget)
            reservation.grow(size_of(feed) - len(data))
            self.outputs = [output.name for output in request.outputs]
            left_s = context.time_remaining()
            self.pending = service.start(
                model.name, feed, self.outputs, parameters, reservation, left_s, stream
            )
        except InferenceError as error:
            if parameters:
                service.on_refused(self.response.model_name, parameters)
            self.error = bare_error(error)

    async def collect(self, service: Service, streamed: bool) -> None:
        """Wait for the outcome, serialize it, and store the bytes with the reservation."""
        if streamed:
            # Each request has one response. Triton marks it as final on every streaming call, asked or not.
            self.response.parameters["triton_final_response"].bool_param = True
        if self.pending:
            outcome, response = await self.pending, self.response
            self.outcome = outcome
            try:
                response.model_version = await service.version_used(
                    response.model_name, response.model_version, outcome
                )
                outputs = chosen(outcome, self.outputs)
                if self.reservation:
                    self.body = self.reservation.keep(protos.serialize(response, outputs, streamed))
            except InferenceError as error:
                outcome.outputs = {}
                self.error = outcome.failure(error)

    async def message(self, last_read: float = 0.0) -> bytes | None:
        """Wait until the response may be written, and return its bytes; or None if there is an error."""
        if not (self.body and self.reservation and (outcome := self.outcome)):
            self.outcome = None
            return None
        # gRPC copies the message, and keeps the original too.
        if (cost := 2 * self.body.size) > OVERHEAD_BYTES:
            turn = asyncio.Event()
            self.write = Write(self.caller, cost, max(self.arrived, last_read), turn.set, self.peer.hang_up)
            self.writer.add(self.write)
            await turn.wait()
        self.outcome = None
        try:
            # The response to an earlier step may have been dropped since this one was collected.
            outcome.check()
            message = self.body.read(0, self.body.size)
        except InferenceError as error:
            self.error = outcome.failure(error)
            return None
        self.body = None
        if self.write and self.reservation:
            self.reservation.set_buffers(cost)
        return message

    def streamed_error(self) -> bytes:
        text = printable(str(self.error))
        message = MESSAGES["StreamResponse"](error_message=text, infer_response=self.response)
        return bytes(message.SerializeToString())

    def close(self, *_: object) -> None:
        if self.collecting:
            self.collecting.cancel()
        if self.pending:
            self.pending.cancel()
        if self.outcome and self.outcome.sequence:
            self.outcome.sequence.lose(CALLER_LEFT)
        if self.write:
            self.writer.end(self.write)
        if self.reservation:
            self.reservation.release()
        self.pending = self.reservation = None
        self.peer.call_ended.set()


class _StreamingCall:
    """One ModelStreamInfer call. Its inferences are queued in order, and None ends the queue."""

    def __init__(self, peer: _Peer) -> None:
        self.peer = peer
        self.caller = CallerUsage(peer.connection)
        self.inferences: asyncio.Queue[_Inference | None] = asyncio.Queue()
        self.in_flight = 0


async def _abort(context: Context, error: InferenceError) -> NoReturn:
    await context.abort(grpc.StatusCode[statuses(error)[1]], printable(str(error))[:_MAX_DETAILS])


class _Methods:
    def __init__(self, service: Service, access: Access, port: int) -> None:
        self._port = port
        self._writer = Writer(service.budget.total_bytes)
        self._service = service
        self._access = access
        self._peers: WeakValueDictionary[str, _Peer] = WeakValueDictionary()

    def table(self) -> "dict[str, grpc.RpcMethodHandler[bytes, bytes]]":
        # Every call is declared as streaming, which is the same on the wire: gRPC then reads no request
        # until the token has been checked.
        return {
            **{name: grpc.stream_unary_rpc_method_handler(partial(self._query, name)) for name in METHODS},
            "ModelInfer": grpc.stream_unary_rpc_method_handler(self._infer),
            "ModelStreamInfer": grpc.stream_stream_rpc_method_handler(self._stream_infer),
        }

    async def _authenticate(self, context: Context) -> None:
        if self._access.admits(""):
            return
        given = (str(value) for key, value in context.invocation_metadata() or () if key == "authorization")
        if not self._access.admits(next(given, "")):
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, f"unauthorized: {NO_TOKEN}")

    async def _read_one(self, context: Context) -> bytes:
        try:
            async with asyncio.timeout(limits.GRPC_MESSAGE_S):
                data = await context.read()
        except TimeoutError:
            await _abort(context, invalid(f"no whole request came within {limits.GRPC_MESSAGE_S:g} s"))
        if not isinstance(data, bytes):
            await _abort(context, invalid("the call ended without a request"))
        return data

    async def _query(self, method: str, requests: object, context: Context) -> bytes:
        """Handles every method but the two that infer."""
        request_type, response_type = METHODS[method]
        data = b""
        # The health checks need no token, and their requests have no fields to read.
        if method not in ("ServerLive", "ServerReady"):
            await self._authenticate(context)
            data = await self._read_one(context)
        try:
            fields = await self._fields(method, protos.parse(request_type, data))
        except InferenceError as error:
            await _abort(context, error)
        return bytes(ParseDict(fields, response_type()).SerializeToString())

    async def _fields(self, method: str, query: Any) -> Json:
        service = self._service
        match method:
            case "ServerLive":
                return {"live": True}
            case "ServerReady":
                return {"ready": await service.is_ready()}
            case "ServerMetadata":
                return service.metadata
            case "ModelReady":
                with suppress(InferenceError):
                    return {"ready": (await service.find(query.name, query.version, fresh=True)).ready}
                return {"ready": False}
            case "ModelMetadata":
                return await service.model_metadata(query.name, query.version)
            case "ModelConfig":
                return {"config": await service.model_config(query.name, query.version)}
            case "RepositoryIndex":
                return {"models": await service.index(query.ready)}
        raise NotImplementedError(method)

    def _peer(self, context: Context) -> _Peer:
        if not (peer := self._peers.get(address := context.peer())):
            peer = self._peers[address] = _Peer(partial(hang_up, self._port, address))
        return peer

    async def _infer(self, requests: object, context: Context) -> bytes:
        await self._authenticate(context)
        peer = self._peer(context)
        inference = _Inference(peer, peer.unary, self._writer)
        # gRPC writes the response after this returns, and calls back once that is over.
        context.add_done_callback(cast(Any, inference.close))
        async with peer.reading:
            # Until it is read, a request stays with its caller: HTTP/2's flow control is the backpressure.
            await peer.until(partial(self._service.budget.has_share, peer.unary))
            await inference.start(self._service, await self._read_one(context), context)
        await inference.collect(self._service, streamed=False)
        if (message := await inference.message()) is None:
            await _abort(context, inference.error or InferenceError(DROPPED, "cancelled by its sender"))
        return message

    async def _stream_infer(self, requests: object, context: Context) -> None:
        """Requests run side by side, and their responses keep their order. An error ends only its request."""
        await self._authenticate(context)
        stream = _StreamingCall(self._peer(context))
        reader = asyncio.create_task(self._read_stream(stream, context))
        last_read = 0.0
        try:
            while inference := await stream.inferences.get():
                try:
                    if inference.collecting:
                        await inference.collecting
                    await context.write(await inference.message(last_read) or inference.streamed_error())
                    last_read = time.monotonic()
                finally:
                    stream.in_flight -= 1
                    inference.close()
            await reader
        finally:
            reader.cancel()
            while not stream.inferences.empty():
                if inference := stream.inferences.get_nowait():
                    inference.close()

    async def _read_stream(self, stream: _StreamingCall, context: Context) -> None:
        budget, peer = self._service.budget, stream.peer

        def may_admit(size: int) -> bool:
            """With nothing in flight there is nothing to wait for: a request that does not fit is refused."""
            return budget.fits(size) or not stream.in_flight

        try:
            while isinstance(data := await context.read(), bytes):
                await peer.until(partial(may_admit, len(data)))
                inference = _Inference(peer, stream.caller, self._writer)
                try:
                    await inference.start(self._service, data, context, stream)
                except BaseException:
                    inference.close()
                    raise
                inference.collecting = asyncio.create_task(inference.collect(self._service, streamed=True))
                stream.in_flight += 1
                stream.inferences.put_nowait(inference)
                del inference, data
                await peer.until(
                    lambda: stream.in_flight < _STREAM_WINDOW and budget.has_share(stream.caller)
                )
        finally:
            stream.inferences.put_nowait(None)
