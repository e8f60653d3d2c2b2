"""The settings among which each side's best is sought. Inferlane has none: it runs with its defaults."""

from dataclasses import dataclass, fields, replace
from typing import Literal

from inferlane_worker.devices.names import usable_cpus

CPUS = usable_cpus()
CALLERS, FEW_CALLERS = 256, 16
DEADLINE_MS = 100

# Requests a second at any number of connections, at CALLERS or at FEW_CALLERS; a lone request's latency;
# on-time results.
Goal = Literal["rate", "callers", "few", "lone", "on time"]


@dataclass(frozen=True)
class Settings:
    workers: int = CPUS
    threads: int = 1
    batch: int = 1
    wait_ms: int = 0
    connections: int = CALLERS
    # Triton's HTTP threads, or LitServe's API servers.
    front: int = 0
    # Limits on waiting requests and on their time; 0 for none.
    queue: int = 0
    timeout_ms: int = 0
    shared_memory: bool = False
    fast_queue: bool = False

    def describe(self, connections: bool) -> str:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        values["connections"] *= connections
        return ", ".join(
            name if value is True else f"{name} {value}" for name, value in values.items() if value
        )


def _batched(batch: int, connections: int, **more: int) -> Settings:
    # mosec takes a wait of 0 to mean 10 ms, and LitServe then spins.
    return Settings(batch=batch, wait_ms=int(batch > 1), connections=connections, **more)


_WHOLE = {"workers": 1, "threads": CPUS}
_HALF = {"workers": max(1, CPUS // 2)}
_LIGHT = {
    "mosec": [
        _batched(64, 256),
        _batched(64, 256, **_HALF),
        _batched(128, 256, **_HALF),
        _batched(128, 512),
        _batched(256, 1024),
    ],
    "triton": [
        _batched(64, 256, front=CPUS),
        _batched(128, 256, front=1, **_HALF),
        # With 512 connections some answers never come, above all on one HTTP thread.
        _batched(128, 512, front=8),
    ],
    "litserve": [
        Settings(batch=64, wait_ms=10, front=1, fast_queue=True, **_HALF),
        Settings(batch=64, wait_ms=10, front=CPUS),
    ],
    "bare": [Settings(batch=64), Settings(batch=256), Settings(batch=256, **_WHOLE)],
}
_LONE = {
    "mosec": [Settings(workers=1)],
    "triton": [Settings(workers=1, front=1)],
    "litserve": [Settings(workers=1, front=1, fast_queue=True), Settings(workers=1, front=1)],
    "bare": [Settings(workers=1)],
}
# A batch that is full leaves without the wait.
_FEW = {
    "mosec": [_batched(size, FEW_CALLERS, **half) for size in (8, 16, 4, 1) for half in ({}, _HALF)],
    "triton": [Settings(batch=size, front=1, **half) for size in (16, 1) for half in ({}, _HALF)],
    "litserve": [
        Settings(batch=size, wait_ms=size // 8, front=1, fast_queue=True, **_HALF) for size in (16, 8)
    ],
}
# The batch sizes worth trying.
_BATCHES = {"minilm": (4, 16), "mixed": (1, 4), "resnet": (1, 4), "frames": (1, 4)}
_BARE_BATCHES = {"minilm": (4, 8, 16), "mixed": (4, 8), "resnet": (4, 8), "frames": (4, 8)}
_FRONTS = {"triton": {"front": CPUS}, "litserve": {"front": 1, "fast_queue": True}}


def _heavy(side: str, workload: str) -> list[Settings]:
    sizes, front = _BATCHES[workload], _FRONTS.get(side, {})
    if side == "bare":
        return [*(Settings(batch=size) for size in _BARE_BATCHES[workload]), Settings(batch=8, **_WHOLE)]
    found = [_batched(size, CPUS * max(4, 2 * size), **front) for size in sizes]
    if workload == "frames" and side == "triton":
        return [found[0], *(replace(settings, shared_memory=True) for settings in found)]
    return found


def _shedding(side: str) -> list[Settings]:
    """mosec's timeout covers the whole request. The others' cover the wait, and must leave time to run."""
    front = _FRONTS.get(side, {})
    if side == "mosec":
        pairs = ((2, 4), (4, 2), (4, 6))
        return [_batched(batch, CALLERS, queue=queue, timeout_ms=DEADLINE_MS) for batch, queue in pairs]
    if side == "triton":
        trios = ((2, 12, 70), (4, 8, 50), (8, 4, 25))
        return [_batched(batch, CALLERS, queue=queue, timeout_ms=ms, **front) for batch, queue, ms in trios]
    return [_batched(batch, CALLERS, timeout_ms=ms, **front) for batch, ms in ((1, 15), (1, 45), (4, 15))]


def candidates(side: str, workload: str, goal: Goal) -> list[Settings]:
    """The likeliest comes first."""
    if goal == "lone":
        return _LONE[side]
    if goal == "few":
        return _FEW[side]
    if goal == "on time":
        return _shedding(side)
    found = _heavy(side, workload) if workload in _BATCHES else _LIGHT[side]
    return [settings for settings in found if goal == "rate" or settings.connections == CALLERS]
