"""Runs a gateway: alone for `inferlane gateway`, or as a child process of `serve`."""

import asyncio
import gc
import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from inferlane import AsyncClient
from inferlane_cli.supervisor.messages import GatewayAssignment, Listening, Report, Uploaded
from inferlane_gateway.protocols.frigate.uploads import ModelHost
from inferlane_gateway.server import serving
from inferlane_schemas.config.tables import GatewayConfig
from inferlane_transport.descriptors import raise_descriptor_limit

# `serve` drains the broker before it stops the gateway, so only replies are left to write.
_CHILD_DRAIN_S = 0.5


def run_gateway(
    client: AsyncClient,
    settings: GatewayConfig,
    insecure: bool,
    drain_s: float,
    announce: Callable[[Listening], None],
    host: ModelHost | None = None,
) -> None:
    """Serve until SIGINT or SIGTERM, then finish what is pending. A second signal stops at once."""
    raise_descriptor_limit()
    # gRPC would log every failed handshake, including those of strangers.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")

    async def run() -> None:
        stopping = asyncio.Event()

        def stop() -> None:
            if stopping.is_set():
                os._exit(0)
            stopping.set()

        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, stop)
        async with serving(client, settings, insecure, drain_s, host) as addresses:
            # Hundreds of requests are alive at once, and at the default threshold each is searched many
            # times.
            gc.freeze()
            gc.set_threshold(20_000)
            announce(Listening(addresses, _describe(settings, addresses)))
            await stopping.wait()

    asyncio.run(run())


def _describe(settings: GatewayConfig, addresses: dict[str, str]) -> str:
    schemes = {"http": "https://" if settings.tls_cert else "http://"}
    places = [f"{name} at {schemes.get(name, '')}{address}" for name, address in addresses.items()]
    return ", ".join(places + [f"imagezmq from {endpoint}" for endpoint in settings.imagezmq_publishers])


class SupervisedGateway:
    """The gateway under `serve`. As its `ModelHost`, this checks and reports Frigate's uploads."""

    def __init__(self, assignment: GatewayAssignment, report: Callable[[Report], None]) -> None:
        self._assignment = assignment
        self._report = report

    def run(self) -> None:
        client, settings = AsyncClient(self._assignment.endpoint), self._assignment.settings
        run_gateway(client, settings, self._assignment.insecure, _CHILD_DRAIN_S, self._report, self)

    async def load_error(self, path: Path) -> str | None:
        command = (sys.executable, "-P", "-m", "inferlane_cli", "check", "--device", self._assignment.device)
        none, pipe = asyncio.subprocess.DEVNULL, asyncio.subprocess.PIPE
        check = await asyncio.create_subprocess_exec(
            *command, path, stdin=none, stdout=none, stderr=pipe, process_group=0
        )
        try:
            _, stderr = await check.communicate()
        except asyncio.CancelledError:
            with suppress(ProcessLookupError):
                os.killpg(check.pid, signal.SIGKILL)
            raise
        if not check.returncode:
            return None
        return stderr.decode(errors="replace").rpartition("error: ")[2].strip()[:1000] or "it does not load"

    def serve_uploads(self) -> None:
        self._report(Uploaded())
