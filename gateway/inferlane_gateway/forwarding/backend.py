"""What all the protocols share."""

import asyncio
from contextlib import suppress

from inferlane import AsyncClient, InferenceError
from inferlane_gateway.forwarding.catalog import Catalog
from inferlane_gateway.forwarding.dispatcher import Dispatcher
from inferlane_gateway.memory.budget import Room
from inferlane_schemas.config.tables import GatewayConfig

_WATCH_S = 2.0


class Backend:
    def __init__(self, client: AsyncClient, config: GatewayConfig) -> None:
        self.client = client
        self.catalog = Catalog(client)
        self.room = Room(config.max_request_mb << 20, config.max_pending_mb << 20)
        self.dispatcher = Dispatcher(client, self.catalog, self.room)
        self.streams = self.dispatcher.streams

    async def watch(self) -> None:
        """Runs until cancelled. Models are added, replaced and removed while the gateway runs."""
        while True:
            await asyncio.sleep(_WATCH_S)
            with suppress(InferenceError):
                await self.catalog.refresh()
            self.dispatcher.tend()
