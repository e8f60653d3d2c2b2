"""A gateway from start to stop."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from inferlane import AsyncClient
from inferlane_gateway.access import Access
from inferlane_gateway.forwarding.backend import Backend
from inferlane_gateway.memory.budget import SPOOL_ROOMS
from inferlane_gateway.protocols.frigate.detector import Frigate
from inferlane_gateway.protocols.frigate.uploads import Host, Uploads
from inferlane_gateway.protocols.imagezmq import ImageZmq
from inferlane_gateway.protocols.oip.service import Service
from inferlane_gateway.protocols.zeromq.requests import serve_requests
from inferlane_schemas.config.tables import GatewayConfig


@asynccontextmanager
async def serving(
    client: AsyncClient, config: GatewayConfig, insecure: bool, drain_s: float, host: Host | None = None
) -> AsyncIterator[dict[str, str]]:
    """Serve while the block runs; then finish what is pending, for at most `drain_s`, and close `client`.

    Gives each listener's address by the name of its setting. Raises SetupError.
    """
    backend = Backend(client, config)
    service, limit, addresses = Service(backend), backend.room.request_bytes, {}
    async with AsyncExitStack() as stack:
        stack.push_async_callback(client.close, 0)
        backend.room.spool.open(SPOOL_ROOMS * backend.room.total_bytes)
        stack.callback(backend.room.spool.close)
        stack.callback(asyncio.create_task(backend.watch()).cancel)
        access, enter = Access(config, insecure), stack.enter_async_context
        if config.http:
            from inferlane_gateway.protocols.oip.http import serve_http

            addresses["http"] = await enter(serve_http(config.http, service, access))
        if config.grpc:
            from inferlane_gateway.protocols.oip.grpc import serve_grpc

            addresses["grpc"] = await enter(serve_grpc(config.grpc, service, access))
        if config.frigate:
            uploads, largest = None, limit
            if config.frigate_uploads and host:
                uploads = Uploads(config.frigate_uploads, config.frigate_max_upload_mb << 20, host)
                largest = max(limit, config.frigate_max_upload_mb << 20)
            answer = Frigate(backend, config, uploads).answer
            addresses["frigate"] = await enter(
                serve_requests(config.frigate, "--frigate", access, backend.room, largest, answer)
            )
        images = ImageZmq(backend, config)
        if config.imagezmq:
            addresses["imagezmq"] = await enter(
                serve_requests(config.imagezmq, "--imagezmq", access, backend.room, limit, images.answer)
            )
        for publisher in config.imagezmq_publishers:
            await enter(images.follow(publisher))
        yield addresses
        await _drain(backend, drain_s)


async def _drain(backend: Backend, drain_s: float) -> None:
    """The listeners stay open meanwhile, so that late callers get an error and not silence."""
    backend.room.closing = True
    until = time.monotonic() + drain_s
    while backend.room.used and time.monotonic() < until:
        await asyncio.sleep(0.01)
    await backend.streams.end_all(min(1.0, max(0.0, until - time.monotonic())))
    await backend.client.close(0)
