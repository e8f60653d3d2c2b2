"""The HTTP port, which the Open Inference Protocol shares with the routes for text."""

import logging
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, closing

from aiohttp import web

from inferlane_gateway.access import Access, address_of
from inferlane_gateway.forwarding.forwarder import Forwarder
from inferlane_gateway.protocols.oip.http import Routes
from inferlane_gateway.protocols.oip.listener import Listener
from inferlane_gateway.protocols.oip.reading import READ_BYTES
from inferlane_gateway.protocols.oip.service import Service
from inferlane_gateway.protocols.text.routes import TextRoutes


@asynccontextmanager
async def serve_http(
    address: str, forwarder: Forwarder, service: Service, access: Access
) -> AsyncIterator[str]:
    """Serve while the block runs, and give the address with its real port."""
    application = web.Application()
    # One thread, since decoding copies the text and holds the interpreter's lock anyway.
    decoder = ThreadPoolExecutor(1)
    application.add_routes(TextRoutes(forwarder, service, decoder).table(access))
    application.add_routes(Routes(service, decoder).table(access))
    # aiohttp logs a traceback for each malformed request; `guard` logs what is the gateway's fault.
    quiet = logging.Logger("aiohttp", logging.CRITICAL)
    runner = web.AppRunner(
        application,
        access_log=None,
        logger=quiet,
        handler_cancellation=True,
        auto_decompress=False,
        read_bufsize=READ_BYTES // 4,
        shutdown_timeout=0.5,
        # `Listener` closes idle connections. aiohttp would take one that only repeats a request for idle.
        keepalive_timeout=1e9,
    )
    with access.listen(address, "--http") as listener:
        await runner.setup()
        try:
            context = access.tls.context if access.tls else None
            assert runner.server
            with closing(Listener(listener, runner.server, context)):
                yield address_of(listener)
        finally:
            await runner.cleanup()
