"""Keeps `serve`'s workers and gateway running: starts them, replaces the lost, and stops them."""

import logging
import math
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec

from inferlane_broker.core import WorkerEvent
from inferlane_broker.stats import FleetStats
from inferlane_cli.child import GATEWAY, LISTENING, GatewayOrders, Orders, WorkerOrders, encode
from inferlane_cli.logs import logs_are_json
from inferlane_cli.sizing import WorkerPlan
from inferlane_schemas.errors import SetupError
from inferlane_schemas.gateway_config import GatewayConfig

log = logging.getLogger("inferlane.serve")

FIRST_BACKOFF_S = 0.05
MAX_BACKOFF_S = 5.0
# A worker that served this long was not in a crash loop.
HEALTHY_AFTER_S = 10.0
_CRASHES_AT_START = 3
_STOP_TIMEOUT_S = 3.0


@dataclass
class Child:
    orders: Orders
    # Whether `serve` waits for it to join, and fails if it cannot.
    required: bool = True
    process: subprocess.Popen[bytes] | None = None
    start_at: float = 0.0
    # When the present process registered, if it has.
    joined_at: float = math.inf
    ever_joined: bool = False
    failures: int = 0


class Supervisor:
    def __init__(self, plans: list[WorkerPlan], endpoint: str, folder: Path, fleet: FleetStats) -> None:
        self.gateway_addresses: dict[str, str] = {}
        self._children: list[Child] = []
        self._endpoint = endpoint
        self._folder = folder
        self._fleet = fleet
        self._logs = (log.getEffectiveLevel(), logs_are_json())
        for plan in plans:
            self.add_worker(plan)

    def add_worker(self, plan: WorkerPlan, required: bool = True) -> None:
        orders = WorkerOrders(plan.name, self._endpoint, self._folder, *self._logs, plan)
        self._children.append(Child(orders, required))

    def add_gateway(self, settings: GatewayConfig, endpoint: str, insecure: bool, device: str) -> None:
        orders = GatewayOrders(
            GATEWAY, endpoint, self._folder, *self._logs, settings, insecure, device, os.getpid()
        )
        self._children.append(Child(orders))

    @property
    def all_joined(self) -> bool:
        return all(child.ever_joined for child in self._children if child.required)

    def watch(self, events: list[WorkerEvent], now: float) -> float:
        """Act on what has happened, and say when to look again. Raises SetupError if a first start fails."""
        for child in self._children:
            if process := child.process:
                for event in events:
                    if (event.name, event.pid) == (child.orders.name, process.pid):
                        if event.kind == "joined":
                            child.joined_at, child.ever_joined = now, True
                        elif event.kind == "silent":
                            process.kill()
                if isinstance(child.orders, GatewayOrders) and self._hear_from_gateway(child.orders):
                    child.joined_at, child.ever_joined = now, True
                if process.poll() is not None:
                    self._bury(child, process, now)
            if not child.process and now >= child.start_at:
                self._start(child)
        return min((child.start_at for child in self._children if not child.process), default=math.inf)

    def _hear_from_gateway(self, orders: GatewayOrders) -> bool:
        if not (note := self._folder / LISTENING).exists():
            return False
        self.gateway_addresses = msgspec.json.decode(note.read_bytes(), type=dict[str, str])
        note.unlink()
        # A replacement listens on the same ports, also where the system chose them.
        orders.settings = msgspec.structs.replace(orders.settings, **self.gateway_addresses)
        return True

    def _start(self, child: Child) -> None:
        # A group of its own keeps Ctrl-C from reaching the worker before the broker has drained.
        child.process = process = subprocess.Popen(
            [sys.executable, "-P", "-m", "inferlane_cli.child"], stdin=subprocess.PIPE, process_group=0
        )
        assert process.stdin
        with suppress(BrokenPipeError):
            process.stdin.write(encode(child.orders))
            process.stdin.flush()

    def _bury(self, child: Child, process: subprocess.Popen[bytes], now: float) -> None:
        _close_input(process)
        name = child.orders.name
        code, note = process.returncode, self._folder / name
        explained = note.exists()
        why = (
            f"it exited with status {code}"
            if code >= 0
            else f"it was ended by a signal: {signal.strsignal(-code)}"
        )
        if explained:
            why = note.read_text(encoding="utf-8")
            note.unlink()
        # The broker counts those that it loses, but never hears of one that dies while loading.
        self._fleet.restarts += name != GATEWAY and child.joined_at == math.inf
        child.failures = 1 if now - child.joined_at >= HEALTHY_AFTER_S else child.failures + 1
        child.process, child.joined_at, child.start_at = None, math.inf, math.inf
        if not child.ever_joined and (explained or child.failures >= _CRASHES_AT_START):
            if not explained:
                why = f"{name} crashed {child.failures} times while loading: {why}"
                if name != GATEWAY:
                    why += "; check that the models fit in memory, and try each with `inferlane check`"
            if child.required:
                raise SetupError(why)
            log.error("%s", why)
            return
        delay = min(MAX_BACKOFF_S, FIRST_BACKOFF_S * 2 ** min(child.failures - 1, 16))
        log.warning("%s stopped: %s; starting another in %.2f s", name, why, delay)
        child.start_at = now + delay

    def reload(self) -> None:
        for child in self._children:
            if child.process and child.joined_at < math.inf:
                child.process.send_signal(signal.SIGHUP)

    def stop(self) -> None:
        """For after the broker has drained, when no worker holds anything worth keeping."""
        processes = [child.process for child in self._children if child.process]
        for child in self._children:
            if child.process:
                # The gateway may still have replies to write.
                gently = child.orders.name == GATEWAY and child.joined_at < math.inf
                child.process.send_signal(signal.SIGTERM if gently else signal.SIGKILL)
        until = time.monotonic() + _STOP_TIMEOUT_S
        for process in processes:
            with suppress(subprocess.TimeoutExpired):
                process.wait(max(0.0, until - time.monotonic()))
            process.kill()
            _close_input(process)


def _close_input(process: subprocess.Popen[bytes]) -> None:
    assert process.stdin
    with suppress(BrokenPipeError):
        process.stdin.close()
