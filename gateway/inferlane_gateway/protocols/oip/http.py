"""Serves the Open Inference Protocol over HTTP."""

import asyncio
from concurrent.futures import Executor
from functools import partial

import msgspec
from aiohttp import web

from inferlane import InferenceError
from inferlane_gateway.access import Access
from inferlane_gateway.forwarding.forecast import size_of
from inferlane_gateway.forwarding.forwarder import Outcome, PendingRequest
from inferlane_gateway.memory.budget import Reservation
from inferlane_gateway.protocols.oip.bodies import RequestBody, ResponseBody, decode_request, parameters_in
from inferlane_gateway.protocols.oip.connections import connection_of
from inferlane_gateway.protocols.oip.guard import guard, json_response
from inferlane_gateway.protocols.oip.raw import raw_feed
from inferlane_gateway.protocols.oip.reading import INLINE_BYTES, read_body
from inferlane_gateway.protocols.oip.repeats import MAX_REQUEST_BYTES, MAX_RESPONSE_BYTES, Pattern
from inferlane_gateway.protocols.oip.responses import JSON_LENGTH, WINDOW_BITS, binary_start, respond
from inferlane_gateway.protocols.oip.service import Parameters, Service, chosen
from inferlane_gateway.protocols.oip.tensors import invalid
from inferlane_schemas.errors import quoted


class _IndexRequest(msgspec.Struct):
    ready: bool = False


def _model(request: web.Request) -> tuple[str, str]:
    return request.match_info["name"], request.match_info.get("version", "")


def _error(status: int, code: str, message: str) -> web.Response:
    return json_response({"error": f"{code}: {message}" if code else message}, status)


class Routes:
    def __init__(self, service: Service, decoder: Executor) -> None:
        self._service = service
        self._decoder = decoder

    def table(self, access: Access) -> list[web.RouteDef]:
        guarded = partial(guard, access, _error)
        routes = [
            web.get("/v2/health/live", guarded(self._live, needs_token=False)),
            web.get("/v2/health/ready", guarded(self._ready, needs_token=False)),
            web.get("/v2", guarded(self._server_metadata)),
            web.get("/v2/", guarded(self._server_metadata)),
            web.post("/v2/repository/index", guarded(self._index)),
        ]
        for model in ("/v2/models/{name}", "/v2/models/{name}/versions/{version}"):
            routes += (
                web.post(f"{model}/infer", guarded(self._infer)),
                web.get(model, guarded(self._model_metadata)),
                web.get(f"{model}/ready", guarded(self._model_ready)),
                web.get(f"{model}/config", guarded(self._model_config)),
            )
        return [*routes, web.route("*", "/{path:.*}", guarded(self._no_route))]

    async def _no_route(self, request: web.Request) -> web.Response:
        text = f"no route is {request.method} {quoted(request.path)}; to infer, POST /v2/models/NAME/infer"
        return json_response({"error": text}, 404)

    async def _live(self, request: web.Request) -> web.Response:
        return json_response({"live": True})

    async def _ready(self, request: web.Request) -> web.Response:
        ready = await self._service.is_ready()
        return json_response({"ready": ready}, 200 if ready else 503)

    async def _server_metadata(self, request: web.Request) -> web.Response:
        return json_response(self._service.metadata)

    async def _model_ready(self, request: web.Request) -> web.Response:
        model = await self._service.find(*_model(request), fresh=True)
        return json_response({"name": model.name, "ready": model.ready}, 200 if model.ready else 503)

    async def _model_metadata(self, request: web.Request) -> web.Response:
        return json_response(await self._service.model_metadata(*_model(request)))

    async def _model_config(self, request: web.Request) -> web.Response:
        return json_response(await self._service.model_config(*_model(request)))

    async def _index(self, request: web.Request) -> web.Response:
        with self._service.budget.admit() as reservation:
            body = await read_body(request, self._service.budget, reservation)
            try:
                asked = msgspec.json.decode(body or b"{}", type=_IndexRequest)
            except (msgspec.DecodeError, RecursionError, UnicodeDecodeError):
                raise invalid('expected an empty body, or {"ready": true}') from None
        return json_response(await self._service.index(asked.ready))

    async def _infer(self, request: web.Request) -> web.StreamResponse:
        service, connection = self._service, connection_of(request)
        model, version = _model(request)
        if (pattern := connection.repeats.pattern) and (repeat := connection.repeats.take_ended()):
            with repeat.reservation:
                body = await self._response_body(request, pattern.decoded, repeat.result())
                return await respond(request, body, repeat.reservation)
        await service.find(model, version)
        with service.budget.admit(0, connection.caller) as reservation:
            decoded, pending = await self._start(request, reservation)
            outcome = await pending
            body = await self._response_body(request, decoded, outcome)
            connection.repeats.pattern = self._pattern(request, decoded, body, outcome)
            return await respond(request, body, reservation)

    async def _response_body(
        self, request: web.Request, decoded: RequestBody, outcome: Outcome
    ) -> ResponseBody:
        model, version = _model(request)
        try:
            version = await self._service.version_used(model, version, outcome)
            return ResponseBody(decoded, model, version, chosen(outcome, decoded.outputs))
        except InferenceError as error:
            raise outcome.failure(error) from None

    def _pattern(
        self, request: web.Request, decoded: RequestBody, body: ResponseBody, outcome: Outcome
    ) -> Pattern | None:
        """What a later request must repeat to be served like this one, if this one is small and plain."""
        headers, size = request.headers, request.content_length or 0
        if not (decoded.text and decoded.layouts and body.layouts and size <= MAX_REQUEST_BYTES):
            return None
        is_plain = request.keep_alive and not decoded.parameters.sequence_id
        is_coded = "Content-Encoding" in headers or headers.get("Accept-Encoding") in WINDOW_BITS
        if not is_plain or is_coded or "Expect" in headers or body.binary_bytes > MAX_RESPONSE_BYTES:
            return None
        head, info = (
            connection_of(request).repeats.head_of(request),
            self._service.known_info(_model(request)[0]),
        )
        if not (head and info and info.version == outcome.version):
            return None
        asked = (head + decoded.text, len(head) + size, decoded, decoded.layouts)
        return Pattern(self._service, info, *asked, binary_start(body), body.layouts)

    async def _start(
        self, request: web.Request, reservation: Reservation
    ) -> tuple[RequestBody, PendingRequest]:
        service, (model, _) = self._service, _model(request)
        body = memoryview(await read_body(request, service.budget, reservation))
        length = request.headers.get(JSON_LENGTH, str(len(body)))
        if not (length.isascii() and length.isdecimal() and len(length) < 20 and int(length) <= len(body)):
            raise invalid(f"{JSON_LENGTH} is {quoted(length)}, but the body has {len(body)} bytes")
        try:
            decoded = await self._decode(request, body, int(length))
            reservation.grow(size_of(decoded.feed) - len(body))
            feed = decoded.take_feed()
            return decoded, service.start(model, feed, decoded.outputs, decoded.parameters, reservation)
        except InferenceError:
            if service.has_state(model):
                service.on_refused(model, parameters_in(body[: int(length)]))
            raise

    async def _decode(self, request: web.Request, body: memoryview, json_bytes: int) -> RequestBody:
        budget = self._service.budget
        if JSON_LENGTH in request.headers and not json_bytes:
            info = await self._service.info(*_model(request), fresh=False)
            return RequestBody(
                raw_feed(info, body, budget.max_request_bytes), Parameters(binary_data_output=True)
            )
        if json_bytes > INLINE_BYTES:
            loop = asyncio.get_running_loop()
            return await loop.run_in_executor(self._decoder, decode_request, body, json_bytes, budget)
        return decode_request(body, json_bytes, budget)
