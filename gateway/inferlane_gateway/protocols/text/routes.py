"""Serves the text APIs on the HTTP port."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Executor
from functools import partial

from aiohttp import web

from inferlane import InferenceError
from inferlane_gateway.access import Access
from inferlane_gateway.forwarding.forecast import size_of
from inferlane_gateway.forwarding.forwarder import Forwarder, PendingRequest
from inferlane_gateway.forwarding.streams import Request
from inferlane_gateway.memory.budget import STOPPING, Reservation
from inferlane_gateway.protocols.oip.connections import connection_of
from inferlane_gateway.protocols.oip.guard import guard, json_response
from inferlane_gateway.protocols.oip.reading import INLINE_BYTES, read_body
from inferlane_gateway.protocols.oip.responses import respond
from inferlane_gateway.protocols.oip.service import Service
from inferlane_gateway.protocols.text.calls import Call
from inferlane_gateway.protocols.text.embeddings import EmbeddingsCall
from inferlane_gateway.protocols.text.errors import BODY_TOO_LARGE, error_response
from inferlane_gateway.protocols.text.models import described, output_for_text, why_no_text
from inferlane_gateway.protocols.text.rerank import RerankCall
from inferlane_schemas.errors import TOO_LARGE, UNAVAILABLE, UNKNOWN_MODEL, quoted

_Decode = Callable[[bytearray], Call]


class TextRoutes:
    def __init__(self, forwarder: Forwarder, service: Service, decoder: Executor) -> None:
        self._forwarder = forwarder
        self._budget = forwarder.budget
        self._service = service
        self._decoder = decoder

    def table(self, access: Access) -> list[web.RouteDef]:
        guarded = partial(guard, access, error_response)
        rerank = guarded(partial(self._infer, RerankCall))
        return [
            web.post("/v1/embeddings", guarded(partial(self._infer, EmbeddingsCall))),
            web.post("/v1/rerank", rerank),
            web.post("/v2/rerank", rerank),
            web.get("/v1/models", guarded(self._models)),
            web.get("/v1/models/{name:.+}", guarded(self._model)),
            web.route("*", "/v1/{path:.*}", guarded(self._no_route)),
        ]

    async def _no_route(self, request: web.Request) -> web.Response:
        advice = "there are POST /v1/embeddings, POST /v1/rerank and GET /v1/models"
        return error_response(404, "", f"no route is {request.method} {quoted(request.path)}; {advice}")

    async def _models(self, request: web.Request) -> web.Response:
        await self._forwarder.models.refresh()
        listed = self._forwarder.models.listed.values()
        data = [described(model.name) for model in listed if model.info and output_for_text(model.info)]
        return json_response({"object": "list", "data": data})

    async def _model(self, request: web.Request) -> web.Response:
        info = await self._service.info(request.match_info["name"], "")
        if not output_for_text(info):
            raise InferenceError(UNKNOWN_MODEL, why_no_text(info))
        return json_response(described(info.name))

    async def _infer(self, decode: _Decode, request: web.Request) -> web.StreamResponse:
        with self._budget.admit(0, connection_of(request).caller) as reservation:
            try:
                body = await read_body(request, self._budget, reservation)
            except InferenceError as error:
                if error.code == TOO_LARGE:
                    return error_response(413, BODY_TOO_LARGE, error.message)
                raise
            call, pending = await self._start(decode, body, reservation)
            # The reservation stops counting the request once its result is here.
            del body
            return await respond(request, call.response((await pending).take()), reservation)

    async def _start(
        self, decode: _Decode, body: bytearray, reservation: Reservation
    ) -> tuple[Call, PendingRequest]:
        if len(body) > INLINE_BYTES:
            call = await asyncio.get_running_loop().run_in_executor(self._decoder, decode, body)
        else:
            call = decode(body)
        keys = call.keys
        feed = call.take_feed(await self._service.info(keys.model, "", fresh=False))
        self._budget.check_size(size := size_of(feed))
        reservation.grow(size - len(body))
        if self._budget.closing:
            raise InferenceError(UNAVAILABLE, STOPPING)
        request = Request(feed, keys.deadline_ms, -(keys.priority or 0))
        return call, self._forwarder.submit(reservation, keys.model, request)
