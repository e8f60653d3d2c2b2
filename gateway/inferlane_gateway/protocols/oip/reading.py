"""Reads the body of an HTTP request, within the size limit and the memory budget."""

import asyncio
import zlib

from aiohttp import web
from aiohttp.http import HttpProcessingError

from inferlane_gateway.memory.budget import MemoryBudget, Reservation
from inferlane_gateway.protocols.oip.connections import connection_of
from inferlane_gateway.protocols.oip.responses import WINDOW_BITS
from inferlane_gateway.protocols.oip.tensors import invalid
from inferlane_schemas.errors import quoted

READ_BYTES = 1 << 20
# Longer JSON is decoded in a thread, so that other callers are served meanwhile.
INLINE_BYTES = 1 << 18
_STALLED_S = 30.0


async def read_body(request: web.Request, budget: MemoryBudget, reservation: Reservation) -> bytearray:
    """The whole body, decompressed. `reservation` grows with it."""
    body = bytearray()
    budget.check_size(request.content_length or 0)
    coding = request.headers.get("Content-Encoding", "identity").strip().lower()
    if coding != "identity" and coding not in WINDOW_BITS:
        raise invalid(f"Content-Encoding cannot be {quoted(coding)}; use gzip or deflate")
    inflater = zlib.decompressobj(WINDOW_BITS[coding]) if coding in WINDOW_BITS else None
    while data := await _next_chunk(request):
        while data:
            piece, data = data, b""
            if inflater:
                try:
                    piece, data = inflater.decompress(piece, READ_BYTES), inflater.unconsumed_tail
                except zlib.error:
                    raise invalid(f"the body is not {coding} data") from None
                if inflater.unused_data:
                    raise invalid(f"the body goes on after its {coding} data")
                await asyncio.sleep(0)
            budget.check_size(len(body) + len(piece))
            reservation.grow(len(piece))
            body += piece
    if inflater and not inflater.eof:
        raise invalid(f"the body ends in the middle of its {coding} data")
    return body


async def _next_chunk(request: web.Request) -> bytes:
    content = request.content
    try:
        if (data := content.read_nowait()) or content.at_eof():
            return data
        with connection_of(request).awaiting_body():
            async with asyncio.timeout(_STALLED_S):
                return await content.readany()
    except (OSError, HttpProcessingError, web.RequestPayloadError):
        raise invalid("the body broke off before its end") from None
