"""Wraps each HTTP handler: checks the token, marks the connection busy, and turns errors into responses."""

from collections.abc import Awaitable, Callable

import msgspec
from aiohttp import web

from inferlane import InferenceError
from inferlane_gateway import log
from inferlane_gateway.access import NO_TOKEN, Access
from inferlane_gateway.protocols.oip.connections import connection_of
from inferlane_gateway.protocols.oip.service import statuses
from inferlane_schemas.errors import UNAUTHORIZED, printable, quoted

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]
# Makes a response from a status, an error's code and its message. The gateway's own faults have no code.
ErrorForm = Callable[[int, str, str], web.Response]


def json_response(value: object, status: int = 200) -> web.Response:
    return web.Response(body=msgspec.json.encode(value), status=status, content_type="application/json")


def guard(access: Access, error_form: ErrorForm, handler: Handler, needs_token: bool = True) -> Handler:
    async def guarded(request: web.Request) -> web.StreamResponse:
        connection = connection_of(request)
        connection.begin_request()
        try:
            if needs_token and not access.admits(request.headers.get("Authorization", "")):
                refusal = error_form(401, UNAUTHORIZED, NO_TOKEN)
                refusal.headers["WWW-Authenticate"] = "Bearer"
                return refusal
            return await handler(request)
        except InferenceError as error:
            return error_form(statuses(error)[0], printable(error.code), printable(error.message))
        except Exception:
            log.exception("cannot respond to %s", quoted(request.path))
            return error_form(500, "", "the gateway failed; look in its log")
        finally:
            connection.end_request()
            connection.repeats.on_handled(request)

    return guarded
