"""Writes the answer to an HTTP inference no faster than its caller reads it."""

import asyncio
import zlib
from collections.abc import Iterator
from contextlib import suppress

from aiohttp import web

from inferlane_gateway.oip.bodies import Response

JSON_LENGTH = "Inference-Header-Content-Length"
WINDOW_BITS = {"gzip": 31, "deflate": 15}
_PIECE_BYTES = 1 << 17
# An answer this small is left to aiohttp, which buffers it for a stopped reader and then waits.
_TINY_BYTES = 4 << 10
# Other callers get a turn after this many bytes of binary. Long text gives way after each piece.
_TURN_BYTES = 1 << 20


async def respond(request: web.Request, body: Response) -> web.StreamResponse:
    """Unless the answer is tiny, this returns once it is written or its caller has gone."""
    # HTTP libraries offer a list of codings unasked, and compressing tensors costs more than it saves.
    coding = request.headers.get("Accept-Encoding", "")
    bits = WINDOW_BITS.get(coding)
    headers = {"Content-Type": "application/octet-stream" if body.binary else "application/json"}
    if bits:
        headers["Content-Encoding"] = coding
    text = body.whole_json() if body.json_is_short else None
    text_bytes = len(text or b"")
    if text is None and (body.binary or not bits):
        # A header gives the length ahead, so long text is made twice: once to count it.
        text_bytes = await _count(body.json_pieces())
    if body.binary:
        headers[JSON_LENGTH] = str(text_bytes)

    if text is not None and text_bytes + body.binary_bytes <= _PIECE_BYTES:
        whole = b"".join([text, *body.binary])
        short = web.Response(body=zlib.compress(whole, 1, bits) if bits else whole, headers=headers)
        if len(whole) <= _TINY_BYTES:
            return short
        with suppress(ConnectionError):
            await short.prepare(request)
            await short.write_eof()
        # aiohttp keeps a connection's last response until the next.
        short.body = None
        return short

    response = web.StreamResponse(headers=headers)
    if not bits:
        response.content_length = text_bytes + body.binary_bytes
    with suppress(ConnectionError):
        await response.prepare(request)
        if bits:
            await _write_compressed(response, _pieces(body, text), bits)
        else:
            await _write(response, _pieces(body, text), 0 if text is None else _TURN_BYTES)
        await response.write_eof()
    return response


async def _write(response: web.StreamResponse, pieces: Iterator[memoryview], turn_bytes: int) -> None:
    written = 0
    for piece in pieces:
        await response.write(piece)
        if (written := written + len(piece)) >= turn_bytes:
            written = 0
            await asyncio.sleep(0)


async def _write_compressed(response: web.StreamResponse, pieces: Iterator[memoryview], bits: int) -> None:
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


def _pieces(body: Response, text: bytes | None) -> Iterator[memoryview]:
    for part in body.json_pieces() if text is None else [text]:
        yield from _cut(memoryview(part))
    for tensor in body.binary:
        yield from _cut(tensor)


def _cut(data: memoryview) -> Iterator[memoryview]:
    return (data[start : start + _PIECE_BYTES] for start in range(0, len(data), _PIECE_BYTES))
