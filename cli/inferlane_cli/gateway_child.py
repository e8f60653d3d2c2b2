"""The gateway as `serve` runs it. It tells `serve` of news by a file in their folder, and then a signal."""

import asyncio
import os
import signal
import sys
from contextlib import suppress
from pathlib import Path

import msgspec

from inferlane import AsyncClient
from inferlane_cli.child import GATEWAY, LISTENING, NEWS, GatewayOrders
from inferlane_cli.gateway import run_gateway

# The broker has drained by the time that `serve` stops the gateway; only replies are left to write.
_DRAIN_S = 0.5


class _Serve:
    def __init__(self, orders: GatewayOrders) -> None:
        self._orders = orders

    def announce(self, addresses: dict[str, str]) -> None:
        draft = self._orders.folder / f"{GATEWAY}.draft"
        draft.write_bytes(msgspec.json.encode(addresses))
        draft.rename(self._orders.folder / LISTENING)
        os.kill(self._orders.parent, NEWS)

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
        os.kill(self._orders.parent, NEWS)


def run(orders: GatewayOrders) -> None:
    serve = _Serve(orders)
    run_gateway(
        AsyncClient(orders.endpoint), orders.settings, orders.insecure, _DRAIN_S, serve.announce, serve
    )
