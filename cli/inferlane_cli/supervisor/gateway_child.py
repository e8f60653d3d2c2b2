"""The gateway as `serve` runs it."""

import asyncio
import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from inferlane import AsyncClient
from inferlane_cli.commands.gateway import run_gateway
from inferlane_cli.supervisor.orders import GatewayOrders, Listening, Report, Uploaded

# The broker has drained by the time that `serve` stops the gateway; only replies are left to write.
_DRAIN_S = 0.5


class _Serve:
    def __init__(self, orders: GatewayOrders, report: Callable[[Report], None]) -> None:
        self._orders = orders
        self._report = report

    def announce(self, addresses: dict[str, str]) -> None:
        self._report(Listening(addresses))

    async def fault_in(self, path: Path) -> str | None:
        command = (
            sys.executable,
            "-P",
            "-m",
            "inferlane_cli",
            "check",
            "--device",
            self._orders.device,
            path,
        )
        none, pipe = asyncio.subprocess.DEVNULL, asyncio.subprocess.PIPE
        check = await asyncio.create_subprocess_exec(
            *command, stdin=none, stdout=none, stderr=pipe, process_group=0
        )
        try:
            _, said = await check.communicate()
        except asyncio.CancelledError:
            with suppress(ProcessLookupError):
                os.killpg(check.pid, signal.SIGKILL)
            raise
        if not check.returncode:
            return None
        return said.decode(errors="replace").rpartition("error: ")[2].strip()[:1000] or "it does not load"

    def serve_uploads(self) -> None:
        self._report(Uploaded())


def run(orders: GatewayOrders, report: Callable[[Report], None]) -> None:
    serve = _Serve(orders, report)
    run_gateway(
        AsyncClient(orders.endpoint), orders.settings, orders.insecure, _DRAIN_S, serve.announce, serve
    )
