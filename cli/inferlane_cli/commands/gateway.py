"""`inferlane gateway`, and the flags that `serve` shares with it."""

import os
import signal
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from msgspec.structs import replace
from typer import Argument, Option

from inferlane_cli import options as o
from inferlane_cli.output.logs import set_up_logs
from inferlane_schemas.config.tables import CLIENT_ENDPOINT, Config, GatewayConfig
from inferlane_schemas.config.toml import load_config
from inferlane_schemas.errors import SetupError

if TYPE_CHECKING:
    from inferlane import AsyncClient
    from inferlane_gateway.protocols.frigate.uploads import Host

Http = Annotated[str | None, Option(metavar="HOST:PORT", help="Serve the Open Inference Protocol over HTTP.")]
Grpc = Annotated[str | None, Option(metavar="HOST:PORT", help="Serve the Open Inference Protocol over gRPC.")]
Frigate = Annotated[str | None, Option(metavar="EP", help="Serve Frigate's zmq detector.")]
ImageZmq = Annotated[str | None, Option(metavar="EP", help="Take images from imagezmq's REQ senders.")]


def gateway(
    config: Annotated[Path | None, Argument(metavar="[CONFIG.toml]")] = None,
    connect: o.Connect = None,
    http: Http = None,
    grpc: Grpc = None,
    frigate: Frigate = None,
    imagezmq: ImageZmq = None,
    tls_cert: Annotated[
        Path | None, Option(metavar="FILE", help="A PEM certificate, for HTTP and gRPC.")
    ] = None,
    tls_key: Annotated[Path | None, Option(metavar="FILE", help="The certificate's key.")] = None,
    token_file: Annotated[
        Path | None,
        Option(metavar="FILE", help="The bearer token for HTTP and gRPC. Default: $INFERLANE_TOKEN, if set."),
    ] = None,
    insecure: Annotated[
        bool, Option("--insecure", help="Listen beyond loopback without authentication.")
    ] = False,
    key: o.Key = None,
    broker_key: o.BrokerKey = None,
    log_json: o.LogJson = False,
) -> None:
    """Serve tritonclient, Frigate and imagezmq, for a broker that runs elsewhere."""
    import logging

    from inferlane import AsyncClient

    set_up_logs("gateway", as_json=log_json)
    whole = load_config(config) if config else Config()
    settings = with_flags(whole.gateway, http=http, grpc=grpc, frigate=frigate, imagezmq=imagezmq)
    settings = with_flags(settings, tls_cert=tls_cert, tls_key=tls_key, token_file=token_file)
    if not settings.wanted:
        raise SetupError("there is nothing to serve; pass --http, --grpc, --frigate or --imagezmq")
    if settings.frigate_uploads:
        raise SetupError("frigate_uploads needs `inferlane serve`, which starts a worker for each upload")
    check_extra(settings)
    try:
        client = AsyncClient(connect or CLIENT_ENDPOINT, secret_key=key, broker_key=broker_key)
    except ValueError as error:
        raise SetupError(str(error)) from None

    def announce(addresses: dict[str, str]) -> None:
        logging.getLogger("inferlane.gateway").info("listening: %s", describe(settings, addresses))

    run_gateway(client, settings, insecure, whole.broker.drain_timeout_s, announce)


def with_flags(settings: GatewayConfig, **flags: str | Path | None) -> GatewayConfig:
    return replace(settings, **{name: value for name, value in flags.items() if value})


def check_extra(settings: GatewayConfig) -> None:
    for flag, wanted, module in (("--http", settings.http, "aiohttp"), ("--grpc", settings.grpc, "grpc")):
        if wanted and not find_spec(module):
            raise SetupError(f"{flag} needs the gateway extra; run pip install 'inferlane[gateway]'")


def describe(settings: GatewayConfig, addresses: dict[str, str]) -> str:
    schemes = {"http": "https://" if settings.tls_cert else "http://"}
    places = [f"{name} at {schemes.get(name, '')}{address}" for name, address in addresses.items()]
    return ", ".join(places + [f"imagezmq from {endpoint}" for endpoint in settings.imagezmq_publishers])


def run_gateway(
    client: "AsyncClient",
    settings: GatewayConfig,
    insecure: bool,
    drain_s: float,
    announce: Callable[[dict[str, str]], None],
    host: "Host | None" = None,
) -> None:
    """Serve until SIGINT or SIGTERM, then finish what is pending. A second signal stops at once."""
    import asyncio

    from inferlane_gateway.server import serving
    from inferlane_transport.descriptors import raise_descriptor_limit

    raise_descriptor_limit()
    # gRPC would write a line for each stranger's failed handshake.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")

    async def run() -> None:
        asked = asyncio.Event()

        def stop() -> None:
            if asked.is_set():
                os._exit(0)
            asked.set()

        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, stop)
        async with serving(client, settings, insecure, drain_s, host) as addresses:
            announce(addresses)
            await asked.wait()

    asyncio.run(run())
