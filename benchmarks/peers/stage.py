"""Starts each side with its best settings, which a small search finds, and keeps it for the next measure."""

import json
from collections.abc import Callable, Iterable
from dataclasses import asdict

from benchmarks.peers.bare import Bare
from benchmarks.peers.install import CACHE
from benchmarks.peers.ours import Inferlane
from benchmarks.peers.peers import PEERS, Peer
from benchmarks.peers.settings import Goal, Settings, candidates
from benchmarks.peers.workloads import Workload

Side = Inferlane | Peer | Bare
# More is better.
Score = Callable[[Side], float]

_CHOSEN = CACHE / "settings.json"
# Settings that score under this share of the best in their first trial get no second.
_CLOSE = 0.75


def new_side(name: str, work: Workload, settings: Settings) -> Side:
    return Bare(work, settings) if name == Bare.name else PEERS[name](work, settings)


def choose(options: list[Settings], score: Callable[[Settings], float]) -> Settings:
    """A shared machine only ever slows a trial, so each setting is judged by the better of its two."""
    scores = {settings: score(settings) for settings in options}
    close = [settings for settings in options if scores[settings] >= _CLOSE * max(scores.values())]
    if len(close) == 1:
        return close[0]
    return max(close, key=lambda settings: max(scores[settings], score(settings)))


class Stage:
    """Holds the servers of one workload at a time."""

    def __init__(self, search_anew: bool) -> None:
        self._chosen = json.loads(_CHOSEN.read_text()) if _CHOSEN.exists() else {}
        self._trusted = set() if search_anew else set(self._chosen)
        self._running: dict[tuple[str, object], Side] = {}
        self._work: Workload | None = None

    def _side(self, work: Workload, key: tuple[str, object], make: Callable[[], Side]) -> Side:
        if work is not self._work:
            self.close()
            self._work = work
        if key not in self._running:
            side = self._running[key] = make()
            side.start()
            side.warm()
        return self._running[key]

    def inferlane(self, work: Workload, gateway: bool = False) -> Side:
        # Inferlane cannot be paused without missing heartbeats, so only one is kept.
        self._stop([(Inferlane.name, not gateway)])
        return self._side(work, (Inferlane.name, gateway), lambda: Inferlane(work, gateway=gateway))

    def running(self, name: str, work: Workload, settings: Settings) -> Side:
        return self._side(work, (name, settings), lambda: new_side(name, work, settings))

    def best(self, name: str, work: Workload, goal: Goal, score: Score) -> Settings:
        options, key = candidates(name, work.name, goal), f"{name} {work.name} {goal}"
        kept = [option for option in options if key in self._trusted and asdict(option) == self._chosen[key]]
        if kept or len(options) == 1:
            return (kept or options)[0]

        def trial(settings: Settings) -> float:
            value = score(self.running(name, work, settings))
            words = settings.describe(goal == "rate" and name != Bare.name)
            print(f"  trying {key}: {value:,.1f} with {words}", flush=True)
            return value

        best = choose(options, trial)
        if work.stretch > 1:
            # Large models: the losers would hold gigabytes.
            self._stop((name, option) for option in options if option != best)
        self._chosen[key] = asdict(best)
        self._trusted.add(key)
        _CHOSEN.write_text(json.dumps(self._chosen, indent=1))
        return best

    def _stop(self, keys: Iterable[tuple[str, object]]) -> None:
        for key in keys:
            if side := self._running.pop(key, None):
                side.close()

    def close(self) -> None:
        self._stop(list(self._running))
