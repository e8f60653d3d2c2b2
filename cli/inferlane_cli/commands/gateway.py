"""`inferlane gateway`: the flags, some of which `serve` has too. The process is in `services/gateway.py`."""

import logging
from contextlib import nullcontext
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

from typer import Option

from inferlane_cli import options as o
from inferlane_cli.output.logs import set_up_logs
from inferlane_schemas.config.tables import CLIENT_ENDPOINT, Config, GatewayConfig
from inferlane_schemas.config.toml import load_config
from inferlane_schemas.errors import SetupError

Http = Annotated[str | None, Option(metavar="HOST:PORT", help="Serve the Open Inference Protocol over HTTP.")]
Grpc = Annotated[str | None, Option(metavar="HOST:PORT", help="Serve the Open Inference Protocol over gRPC.")]
Frigate = Annotated[str | None, Option(metavar="EP", help="Serve Frigate's zmq detector.")]
ImageZmq = Annotated[str | None, Option(metavar="EP", help="Take images from imagezmq's REQ senders.")]


def gateway(
    config: o.ConfigFile = None,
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
    """Serve tritonclient, Frigate and imagezmq, and run sources and sinks, for a broker elsewhere."""
    from inferlane import AsyncClient
    from inferlane_cli.services.gateway import run_gateway
    from inferlane_cli.services.gateway_connectors import GatewayConnectors
    from inferlane_cli.supervisor.messages import Dialing, Listening

    set_up_logs("gateway", as_json=log_json)
    whole = load_config(config) if config else Config()
    settings = o.with_flags(whole.gateway, http=http, grpc=grpc, frigate=frigate, imagezmq=imagezmq)
    settings = o.with_flags(settings, tls_cert=tls_cert, tls_key=tls_key, token_file=token_file)
    if not (settings.wanted or whole.sources or whole.sinks):
        raise SetupError(
            "there is nothing to serve; pass --http, --grpc, --frigate or --imagezmq, "
            "or a configuration with sources or sinks"
        )
    if settings.frigate_uploads:
        raise SetupError("frigate_uploads needs `inferlane serve`, which starts a worker for each upload")
    check_extra(settings)
    try:
        client = AsyncClient(connect or CLIENT_ENDPOINT, secret_key=key, broker_key=broker_key)
    except ValueError as error:
        raise SetupError(str(error)) from None
    dialing = Dialing(connect or [CLIENT_ENDPOINT], key, broker_key)
    with GatewayConnectors(config, whole, dialing) if config else nullcontext() as connectors:

        def on_listening(at: Listening) -> None:
            if connectors:
                connectors.start()
            if at.description:
                logging.getLogger("inferlane.gateway").info("listening: %s", at.description)

        run_gateway(client, settings, insecure, whole.broker.drain_timeout_s, on_listening)


def check_extra(settings: GatewayConfig) -> None:
    for flag, wanted, module in (("--http", settings.http, "aiohttp"), ("--grpc", settings.grpc, "grpc")):
        if wanted and not find_spec(module):
            raise SetupError(f"{flag} needs the gateway extra; run pip install 'inferlane[gateway]'")
