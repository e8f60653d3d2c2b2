"""The protocol over gRPC."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any, NoReturn

import grpc
from google.protobuf.json_format import ParseDict

from inferlane import InferenceError
from inferlane_gateway.access import NO_TOKEN, Access, address_of
from inferlane_gateway.oip import protos
from inferlane_gateway.oip.schema import MESSAGES, METHODS, SERVICE
from inferlane_gateway.oip.service import Json, Pending, Service, chosen, statuses
from inferlane_gateway.oip.tensors import invalid
from inferlane_gateway.room import Claim
from inferlane_schemas.errors import SetupError, printable

Context = grpc.aio.ServicerContext[bytes, bytes]
_MAX_CALLS = 4096
# Requests of one streaming call that may await their answers before reading stops.
_STREAM_WINDOW = 1024
# A status travels in a header, and clients drop the call if that is large.
_MAX_DETAILS = 1500


@asynccontextmanager
async def serve_grpc(address: str, service: Service, access: Access) -> AsyncIterator[str]:
    """Serve while the block runs, and give the address with its real port."""
    # gRPC does not say why a bind failed, so the address is tried with a plain socket first.
    with access.listen(address, "--grpc") as listener:
        address = address_of(listener)
    options = {
        "grpc.so_reuseport": 0,
        "grpc.max_receive_message_length": min(service.room.request_bytes, 2**31 - 1),
        "grpc.max_send_message_length": -1,
    }
    handlers = grpc.method_handlers_generic_handler(SERVICE, _Methods(service, access).table())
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


@dataclass(slots=True)
class _Call:
    """One inference, from its request to its answer."""

    answer: Any = None
    outputs: list[str] = field(default_factory=list)
    claim: Claim | None = None
    pending: Pending | None = None
    error: InferenceError | None = None

    async def finish(self) -> None:
        if self.pending:
            try:
                protos.fill(self.answer, chosen(await self.pending, self.outputs))
            except InferenceError as error:
                self.error = error

    def close(self) -> None:
        if self.claim:
            self.claim.release()
        if self.pending and not self.pending.cancel() and not self.pending.cancelled():
            self.pending.exception()


async def _abort(context: Context, error: InferenceError) -> NoReturn:
    await context.abort(grpc.StatusCode[statuses(error)[1]], printable(str(error))[:_MAX_DETAILS])


class _Methods:
    def __init__(self, service: Service, access: Access) -> None:
        self._service = service
        self._access = access

    def table(self) -> "dict[str, grpc.RpcMethodHandler[bytes, bytes]]":
        service = self._service
        questions: dict[str, Callable[[Any], Awaitable[Json]]] = {
            "ServerLive": self._live,
            "ServerReady": self._ready,
            "ServerMetadata": self._server_metadata,
            "ModelReady": self._model_ready,
            "ModelMetadata": lambda asked: service.model_metadata(asked.name, asked.version),
            "ModelConfig": self._model_config,
            "RepositoryIndex": self._index,
        }
        # Every call is declared as streaming, which is the same on the wire: gRPC then reads no request
        # until the token has been checked.
        return {
            **{name: self._question(name, answer) for name, answer in questions.items()},
            "ModelInfer": grpc.stream_unary_rpc_method_handler(self._infer),
            "ModelStreamInfer": grpc.stream_stream_rpc_method_handler(self._stream_infer),
        }

    async def _admit(self, context: Context) -> None:
        if self._access.admits(""):
            return
        given = (str(value) for key, value in context.invocation_metadata() or () if key == "authorization")
        if not self._access.admits(next(given, "")):
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, f"unauthorized: {NO_TOKEN}")

    async def _only_request(self, context: Context) -> bytes:
        await self._admit(context)
        if not isinstance(data := await context.read(), bytes):
            await _abort(context, invalid("the call ended without a request"))
        return data

    def _question(
        self, name: str, answer: Callable[[Any], Awaitable[Json]]
    ) -> "grpc.RpcMethodHandler[bytes, bytes]":
        request_kind, answer_kind = METHODS[name]

        async def handle(requests: object, context: Context) -> bytes:
            # The health checks need no token, and their requests have no fields to read.
            data = b"" if name in ("ServerLive", "ServerReady") else await self._only_request(context)
            try:
                fields = await answer(protos.parse(request_kind, data))
            except InferenceError as error:
                await _abort(context, error)
            return bytes(ParseDict(fields, answer_kind()).SerializeToString())

        return grpc.stream_unary_rpc_method_handler(handle)

    async def _live(self, asked: Any) -> Json:
        return {"live": True}

    async def _ready(self, asked: Any) -> Json:
        return {"ready": await self._service.is_ready()}

    async def _server_metadata(self, asked: Any) -> Json:
        return self._service.metadata

    async def _model_ready(self, asked: Any) -> Json:
        try:
            return {"ready": (await self._service.find(asked.name, asked.version, fresh=True)).ready}
        except InferenceError:
            return {"ready": False}

    async def _model_config(self, asked: Any) -> Json:
        return {"config": await self._service.model_config(asked.name, asked.version)}

    async def _index(self, asked: Any) -> Json:
        return {"models": await self._service.index(asked.ready)}

    async def _start(self, call: _Call, data: bytes, context: Context) -> None:
        service = self._service
        try:
            request = protos.parse(MESSAGES["InferRequest"], data)
            call.answer = protos.empty_answer(request)
            call.claim = service.room.claim(len(data))
            model = await service.find(request.model_name, request.model_version)
            feed = protos.feed_from(request, service.room)
            call.claim.grow(max(0, sum(array.nbytes for array in feed.values()) - len(data)))
            call.outputs = [output.name for output in request.outputs]
            parameters = protos.parameters_of(request)
            call.pending = service.start(model.name, feed, parameters, call.claim, context.time_remaining())
        except InferenceError as error:
            call.error = error

    async def _infer(self, requests: object, context: Context) -> bytes:
        data, call = await self._only_request(context), _Call()
        try:
            await self._start(call, data, context)
            del data
            await call.finish()
        finally:
            call.close()
        if call.error:
            await _abort(context, call.error)
        return bytes(call.answer.SerializeToString())

    async def _stream_infer(self, requests: object, context: Context) -> None:
        """Requests run side by side, and are answered in their order. An error ends only its request."""
        await self._admit(context)
        calls: asyncio.Queue[_Call | None] = asyncio.Queue()
        reader = asyncio.create_task(self._read_stream(calls, answered := asyncio.Event(), context))
        try:
            while call := await calls.get():
                try:
                    await call.finish()
                    text = printable(str(call.error)) if call.error else ""
                    answer = MESSAGES["StreamAnswer"](error_message=text, infer_response=call.answer)
                    await context.write(answer.SerializeToString())
                finally:
                    call.close()
                    answered.set()
                # An idle stream must not keep its last tensors, which no claim covers any more.
                del call, answer
            await reader
        finally:
            reader.cancel()
            while not calls.empty():
                if call := calls.get_nowait():
                    call.close()

    async def _read_stream(
        self, calls: asyncio.Queue[_Call | None], answered: asyncio.Event, context: Context
    ) -> None:
        room = self._service.room
        try:
            while isinstance(data := await context.read(), bytes):
                while calls.qsize() >= _STREAM_WINDOW or (calls.qsize() and not room.fits(len(data))):
                    answered.clear()
                    await answered.wait()
                call = _Call()
                try:
                    await self._start(call, data, context)
                except BaseException:
                    call.close()
                    raise
                calls.put_nowait(call)
                del call, data
        finally:
            calls.put_nowait(None)
