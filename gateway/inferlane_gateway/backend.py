"""What all the protocols share."""

from inferlane import AsyncClient
from inferlane_gateway.catalog import Catalog
from inferlane_gateway.dispatcher import Dispatcher
from inferlane_gateway.room import Room
from inferlane_schemas.gateway_config import GatewayConfig


class Backend:
    def __init__(self, client: AsyncClient, config: GatewayConfig) -> None:
        self.client = client
        self.catalog = Catalog(client)
        self.room = Room(config.max_request_mb << 20, config.max_pending_mb << 20)
        self.dispatcher = Dispatcher(client, self.catalog, self.room)
        self.streams = self.dispatcher.streams
