"""Starts each configured protocol, and drains pending requests when the gateway stops."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial

from inferlane import AsyncClient
from inferlane_gateway.access import Access
from inferlane_gateway.forwarding.forwarder import Forwarder
from inferlane_gateway.memory.budget import SPOOL_FACTOR
from inferlane_gateway.protocols.frigate.detector import Frigate
from inferlane_gateway.protocols.frigate.uploads import ModelHost, Uploads
from inferlane_gateway.protocols.imagezmq import ImageZmq
from inferlane_gateway.protocols.oip.service import Service
from inferlane_gateway.protocols.zeromq.requests import serve_requests
from inferlane_schemas.config.tables import GatewayConfig


@asynccontextmanager
async def serving(
    client: AsyncClient, config: GatewayConfig, insecure: bool, drain_s: float, host: ModelHost | None = None
) -> AsyncIterator[dict[str, str]]:
    """Serve while the block runs; then finish what is pending, for at most `drain_s`, and close `client`.

    Gives each listener's address by the name of its setting. Raises SetupError.
    """
    forwarder = Forwarder(client, config)
    budget, service, addresses = forwarder.budget, Service(forwarder), {}
    async with AsyncExitStack() as stack:
        stack.push_async_callback(client.close, 0)
        budget.spool.open(SPOOL_FACTOR * budget.total_bytes)
        stack.callback(budget.spool.close)
        stack.callback(asyncio.create_task(forwarder.watch()).cancel)
        access, enter = Access(config, insecure), stack.enter_async_context
        serve_zeromq = partial(serve_requests, access, budget)
        if config.http:
            from inferlane_gateway.protocols.http_server import serve_http

            addresses["http"] = await enter(serve_http(config.http, forwarder, service, access))
        if config.grpc:
            from inferlane_gateway.protocols.oip.grpc import serve_grpc

            addresses["grpc"] = await enter(serve_grpc(config.grpc, service, access))
        if config.frigate:
            uploads, largest = None, budget.max_request_bytes
            if config.frigate_uploads and host:
                uploads = Uploads(config.frigate_uploads, config.frigate_max_upload_mb << 20, host)
                largest = max(largest, config.frigate_max_upload_mb << 20)
            handle = Frigate(forwarder, config, uploads).handle
            addresses["frigate"] = await enter(serve_zeromq(config.frigate, "--frigate", handle, largest))
        images = ImageZmq(forwarder, config)
        if config.imagezmq:
            addresses["imagezmq"] = await enter(serve_zeromq(config.imagezmq, "--imagezmq", images.handle))
        for publisher in config.imagezmq_publishers:
            await enter(images.follow(publisher))
        yield addresses
        # The listeners stay open while requests drain, so that late callers get an error and not silence.
        budget.closing = True
        until = time.monotonic() + drain_s
        while budget.used and time.monotonic() < until:
            await asyncio.sleep(0.01)
        await forwarder.streams.end_all(min(1.0, max(0.0, until - time.monotonic())))
        await client.close(0)
