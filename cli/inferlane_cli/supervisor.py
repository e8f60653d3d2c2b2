"""Keeps `serve`'s workers running: starts them, replaces the lost, and stops them."""

import logging
import math
import signal
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from inferlane_broker.core import WorkerEvent
from inferlane_cli.child import Orders, encode
from inferlane_cli.sizing import WorkerPlan
from inferlane_schemas.errors import SetupError

log = logging.getLogger("inferlane.serve")

FIRST_BACKOFF_S = 0.05
MAX_BACKOFF_S = 5.0
# A worker that served this long was not in a crash loop.
HEALTHY_AFTER_S = 10.0
_CRASHES_AT_START = 3
_STOP_TIMEOUT_S = 3.0


@dataclass
class Child:
    plan: WorkerPlan
    process: subprocess.Popen[bytes] | None = None
    start_at: float = 0.0
    # When the present process registered, if it has.
    joined_at: float = math.inf
    ever_joined: bool = False
    failures: int = 0


class Supervisor:
    def __init__(self, plans: list[WorkerPlan], endpoint: str, folder: Path) -> None:
        self._children = [Child(plan) for plan in plans]
        self._endpoint = endpoint
        self._folder = folder

    @property
    def all_joined(self) -> bool:
        return all(child.ever_joined for child in self._children)

    def watch(self, events: list[WorkerEvent], now: float) -> float:
        """Act on what has happened, and say when to look again. Raises SetupError if a first start fails."""
        for child in self._children:
            if process := child.process:
                for event in events:
                    if (event.name, event.pid) == (child.plan.name, process.pid):
                        if event.kind == "joined":
                            child.joined_at, child.ever_joined = now, True
                        elif event.kind == "silent":
                            process.kill()
                if process.poll() is not None:
                    self._bury(child, process, now)
            if not child.process and now >= child.start_at:
                self._start(child)
        return min((child.start_at for child in self._children if not child.process), default=math.inf)

    def _start(self, child: Child) -> None:
        # A group of its own keeps Ctrl-C from reaching the worker before the broker has drained.
        child.process = process = subprocess.Popen(
            [sys.executable, "-P", "-m", "inferlane_cli.child"], stdin=subprocess.PIPE, process_group=0
        )
        assert process.stdin
        with suppress(BrokenPipeError):
            process.stdin.write(
                encode(Orders(child.plan, self._endpoint, self._folder, log.getEffectiveLevel()))
            )
            process.stdin.flush()

    def _bury(self, child: Child, process: subprocess.Popen[bytes], now: float) -> None:
        _close_input(process)
        code, note = process.returncode, self._folder / child.plan.name
        explained = note.exists()
        why = (
            f"it exited with status {code}"
            if code >= 0
            else f"it was ended by a signal: {signal.strsignal(-code)}"
        )
        if explained:
            why = note.read_text(encoding="utf-8")
            note.unlink()
        child.failures = 1 if now - child.joined_at >= HEALTHY_AFTER_S else child.failures + 1
        if not child.ever_joined and explained:
            raise SetupError(why)
        if not child.ever_joined and child.failures >= _CRASHES_AT_START:
            raise SetupError(
                f"{child.plan.name} crashed {child.failures} times while loading: {why}; "
                "check that the models fit in memory, and try each with `inferlane check`"
            )
        delay = min(MAX_BACKOFF_S, FIRST_BACKOFF_S * 2 ** min(child.failures - 1, 16))
        log.warning("%s stopped: %s; starting another in %.2f s", child.plan.name, why, delay)
        child.process, child.joined_at, child.start_at = None, math.inf, now + delay

    def reload(self) -> None:
        for child in self._children:
            if child.process and child.joined_at < math.inf:
                child.process.send_signal(signal.SIGHUP)

    def stop(self) -> None:
        """For after the broker has drained, when no worker holds anything worth keeping."""
        processes = [child.process for child in self._children if child.process]
        for process in processes:
            process.kill()
        until = time.monotonic() + _STOP_TIMEOUT_S
        for process in processes:
            with suppress(subprocess.TimeoutExpired):
                process.wait(max(0.0, until - time.monotonic()))
            _close_input(process)


def _close_input(process: subprocess.Popen[bytes]) -> None:
    assert process.stdin
    with suppress(BrokenPipeError):
        process.stdin.close()
