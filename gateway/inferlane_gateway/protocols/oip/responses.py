"""Writes the response to an HTTP inference, no faster than its caller reads it."""

import asyncio
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Protocol

from aiohttp import web

from inferlane import InferenceError
from inferlane_gateway.memory.budget import Reservation
from inferlane_gateway.memory.spool import Bytes, StoredResponse
from inferlane_gateway.protocols.oip.bodies import PIECE_BYTES, ResponseBody
from inferlane_gateway.protocols.oip.connections import connection_of

JSON_LENGTH = "Inference-Header-Content-Length"
WINDOW_BITS = {"gzip": 31, "deflate": 15}
# A response this small is left to aiohttp, which buffers it for a stopped reader and then waits.
_TINY_BYTES = 4 << 10
# Yield to the event loop after this many bytes of binary. Long text yields after each piece.
_TURN_BYTES = 1 << 20
# What a stopped reader keeps in memory: a piece, its copy in the socket's buffer, and what was there before.
_BUFFER_BYTES = 3 * PIECE_BYTES
_COMPRESSOR_BYTES = 320 << 10


class Body(Protocol):
    """JSON, and then any binary tensors. `ResponseBody` describes the members."""

    has_binary: bool
    binary_bytes: int
    text_bytes: int | None

    def take_whole(self) -> bytes: ...

    def store(self, keep: Callable[[Sequence[Bytes]], StoredResponse]) -> None: ...

    def text_pieces(self) -> Iterator[bytes]: ...

    def pieces(self) -> Iterator[bytes]: ...


async def respond(request: web.Request, body: Body, reservation: Reservation) -> web.StreamResponse:
    """Unless the response is tiny, this returns once it is written or its caller has gone."""
    # Only a lone coding counts. Libraries offer a list unasked, and compressing tensors seldom pays.
    coding = request.headers.get("Accept-Encoding", "")
    bits = WINDOW_BITS.get(coding)
    headers = {"Content-Type": "application/octet-stream" if body.has_binary else "application/json"}
    if bits:
        headers["Content-Encoding"] = coding
    if body.text_bytes is not None and body.text_bytes + body.binary_bytes <= PIECE_BYTES:
        if body.has_binary:
            headers[JSON_LENGTH] = str(body.text_bytes)
        whole = body.take_whole()
        short = web.Response(body=zlib.compress(whole, 1, bits) if bits else whole, headers=headers)
        if len(whole) <= _TINY_BYTES:
            return short
        reservation.set_buffers(3 * len(whole))
        with suppress(ConnectionError):
            await short.prepare(request)
            await short.write_eof()
        # aiohttp keeps a connection's last response until the next.
        short.body = None
        return short

    # Once a response has begun, only a broken connection can tell its caller that the rest was dropped.
    hang_up = connection_of(request).abort
    reservation.set_buffers(_BUFFER_BYTES + _COMPRESSOR_BYTES * bool(bits))
    body.store(lambda parts: reservation.keep(parts, hang_up))
    response = web.StreamResponse(headers=headers)
    with suppress(ConnectionError, InferenceError):
        if body.has_binary or not bits:
            # A header gives the length ahead, so long text is made twice: once to count it.
            text_bytes = body.text_bytes or await _count(body.text_pieces())
            if body.has_binary:
                response.headers[JSON_LENGTH] = str(text_bytes)
            if not bits:
                response.content_length = text_bytes + body.binary_bytes
        await response.prepare(request)
        if bits:
            await _write_compressed(response, body.pieces(), bits)
        else:
            await _write(response, body.pieces(), _TURN_BYTES if body.text_bytes else 0)
        await response.write_eof()
    return response


def binary_start(body: ResponseBody) -> bytes:
    """The head and JSON of a response whose tensors are all binary, for writing it without aiohttp."""
    lines = (
        "HTTP/1.1 200 OK",
        "Content-Type: application/octet-stream",
        f"{JSON_LENGTH}: {len(body.text)}",
        f"Content-Length: {len(body.text) + body.binary_bytes}",
    )
    return "\r\n".join((*lines, "", "")).encode() + body.text


async def _write(response: web.StreamResponse, pieces: Iterator[bytes], turn_bytes: int) -> None:
    written = 0
    for piece in pieces:
        await response.write(piece)
        if (written := written + len(piece)) >= turn_bytes:
            written = 0
            await asyncio.sleep(0)


async def _write_compressed(response: web.StreamResponse, pieces: Iterator[bytes], bits: int) -> None:
    compressor = zlib.compressobj(1, wbits=bits)
    for piece in pieces:
        await response.write(await asyncio.to_thread(compressor.compress, piece))
    await response.write(compressor.flush())


async def _count(pieces: Iterator[bytes]) -> int:
    total = 0
    for size in map(len, pieces):
        total += size
        await asyncio.sleep(0)
    return total
