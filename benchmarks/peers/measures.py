"""Measures one row: the sides take turns, and each turn starts with another side."""

import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

from benchmarks.peers.bare import Bare
from benchmarks.peers.ours import Inferlane
from benchmarks.peers.rows import CAPACITY, LABELS, PEER_NAMES, Row
from benchmarks.peers.settings import CALLERS, CPUS, DEADLINE_MS, FEW_CALLERS, Goal, Settings, candidates
from benchmarks.peers.stage import Side, Stage, new_side
from benchmarks.peers.traces import poisson
from benchmarks.peers.workloads import workload

# By side: its `values`, one a turn or a point, and its `settings` in words.
Figures = dict[str, dict[str, Any]]

OURS = Inferlane.name
# A trial of the search is this share of a turn.
_TRIAL = 0.5
# The plot's offered loads, as shares of each side's own highest rate.
_SHARES = (0.05, 0.2, 0.4, 0.6, 0.8, 0.95)
_GOALS: dict[str, Goal] = {"rate": "rate", "lone_ms": "lone", "on_time": "on time"}
_GOALS_BY_COUNT: dict[int, Goal] = {1: "lone", FEW_CALLERS: "few"}


def in_turn(names: Sequence[str], turn: int) -> Iterator[str]:
    return (names[(turn + place) % len(names)] for place in range(len(names)))


def take_turns(actions: Mapping[str, Callable[[], float]], turns: int) -> dict[str, list[float]]:
    values: dict[str, list[float]] = {name: [] for name in actions}
    for turn in range(turns):
        for name in in_turn(list(actions), turn):
            values[name].append(actions[name]())
    return values


class Measurement:
    def __init__(self, stage: Stage, row: Row, names: Sequence[str], turns: int, seconds: float) -> None:
        self._stage, self._row, self._names, self._turns = stage, row, names, turns
        self._work = workload(row.workload)
        self._seconds = seconds * self._work.stretch
        self._settings: dict[str, str] = {}

    def run(self) -> Figures:
        special = {
            "on_time": self._on_time,
            "memory": self._memory,
            "start": self._start,
            "curve": self._curve,
        }
        values = special.get(self._row.method, self._closed_loop)()
        return {name: {"values": values[name], "settings": self._settings.get(name, "")} for name in values}

    def _best(self, name: str, goal: Goal, offered: float = 0) -> Settings:
        if goal == "callers" and (fastest := self._best(name, "rate")).connections == CALLERS:
            return fastest
        seconds = self._seconds * _TRIAL
        scores = {
            "rate": lambda side: side.rate(seconds),
            "callers": lambda side: side.callers(seconds),
            "few": lambda side: side.connections(seconds, FEW_CALLERS),
            "lone": lambda side: 1000 / side.lone_ms(seconds),
            "on time": lambda side: _on_time_rate(side, offered, seconds, 0),
        }
        return self._stage.best(name, self._work, goal, scores[goal])

    def _side(self, name: str, goal: Goal, offered: float = 0) -> Side:
        if name == OURS:
            return self._stage.inferlane(self._work, gateway=self._row.method == "http")
        settings = self._best(name, goal, offered)
        self._settings[name] = settings.describe(goal == "rate" and name != Bare.name)
        return self._stage.running(name, self._work, settings)

    def _closed_loop(self) -> dict[str, list[float]]:
        method, count = self._row.method, self._row.count
        goal = _GOALS.get(method) or _GOALS_BY_COUNT.get(count, "callers")
        sides = {name: self._side(name, goal) for name in self._names}
        terms = (self._seconds, count) if count else (self._seconds,)
        actions = {name: partial(getattr(side, method), *terms) for name, side in sides.items()}
        return take_turns(actions, self._turns)

    def _on_time(self) -> dict[str, list[float]]:
        """Capacity is Inferlane's rate before any overload, which lowers it. All get the same arrivals."""
        ours = self._stage.inferlane(self._work)
        capacity = statistics.median(ours.rate(self._seconds) for _ in range(self._turns))
        sides = {name: self._side(name, "on time", 2 * capacity) for name in self._names}
        values: dict[str, list[float]] = {name: [] for name in (*sides, CAPACITY)}
        for turn in range(self._turns):
            values[CAPACITY].append(capacity)
            for name in in_turn(self._names, turn):
                values[name].append(_on_time_rate(sides[name], 2 * capacity, self._seconds, turn))
        return values

    def _fresh(self, workers: int | None, figure: Callable[[Side], float]) -> dict[str, list[float]]:
        """Each turn starts a new server, with the peer's likeliest settings for that many workers."""
        self._stage.close()

        def action(name: str) -> float:
            if name == OURS:
                side = Inferlane(self._work, workers)
            else:
                settings = replace(candidates(name, self._work.name, "callers")[0], workers=workers or CPUS)
                self._settings[name] = settings.describe(False)
                side = new_side(name, self._work, settings)
            with closing(side):
                side.start()
                return figure(side)

        return take_turns({name: partial(action, name) for name in self._names}, self._turns)

    def _memory(self) -> dict[str, list[float]]:
        def after_load(side: Side) -> float:
            side.warm()
            side.callers(self._seconds * _TRIAL)
            return side.tree.memory_mb()

        return self._fresh(2, after_load)

    def _start(self) -> dict[str, list[float]]:
        return self._fresh(None, lambda side: side.first_answer())

    def _curve(self) -> dict[str, list[list[float]]]:
        """Points of answers a second, median latency and its 95th percentile. Sides take turns by point."""
        sides = {LABELS[name]: self._side(name, "rate") for name in self._names}
        if self._work.stretch == 1:
            for name in (name for name in self._names if name in PEER_NAMES):
                sides[f"{LABELS[name]}, for latency"] = self._side(name, "lone")
        seconds = self._seconds * _TRIAL * self._work.stretch
        highest = {label: side.rate(seconds) for label, side in sides.items()}
        points: dict[str, list[list[float]]] = {label: [] for label in sides}
        for turn, share in enumerate(_SHARES):
            for label in list(in_turn(list(sides), turn)):
                offered = share * highest[label]
                trace = sides[label].open_loop(poisson(offered, seconds, turn), seconds)
                points[label].append([trace.rate(), trace.latency_ms(50), trace.latency_ms(95)])
                # It has fallen behind, and more load would only lengthen its queue.
                if trace.latency_ms(50) > 250 * seconds:
                    del sides[label]
            if not sides:
                break
        return points


def _on_time_rate(side: Side, offered: float, seconds: float, seed: int) -> float:
    return side.open_loop(poisson(offered, seconds, seed), seconds, DEADLINE_MS).on_time_rate(DEADLINE_MS)
