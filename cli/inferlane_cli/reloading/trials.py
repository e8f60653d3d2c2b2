"""Loads new versions in processes of their own, where they can harm nothing, and remembers what came of it.

A reload waits only so long for a trial. One that takes longer goes on beside later reloads, so that a load
that hangs holds up no other change.
"""

import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from inferlane_cli.reloading.rollout import Rollout, Version, Versions
from inferlane_cli.supervisor.sizing import Definition
from inferlane_schemas.errors import quoted
from inferlane_schemas.pipelines.graph import FunctionSpec
from inferlane_worker.devices.names import usable_cpus
from inferlane_worker.orders import Loaded, Stamp, WorkerOrders, stamp

# Changes that are made together go into service together, if their trials end within this time.
PATIENCE_S = 10.0
_AT_ONCE = 4


@dataclass(eq=False)
class _Trial:
    name: str
    definition: Definition
    # The files that it probably reads, since one that fails does not say, and their stamp at its start.
    files: list[Path]
    stamp: Stamp
    # What loaded, or why nothing did; None while it runs.
    outcome: Loaded | str | None = None
    ended: threading.Event = field(default_factory=threading.Event)
    unwanted: threading.Event = field(default_factory=threading.Event)
    # A reload has gone on without it, and a later one must take it up.
    is_late: bool = False

    def stands_for(self, name: str, definition: Definition) -> bool:
        loaded = self.outcome if isinstance(self.outcome, Loaded) else None
        is_current = stamp(self.files) == self.stamp and (not loaded or stamp(loaded.files) == loaded.stamp)
        return (name, definition) == (self.name, self.definition) and is_current


def _likely_files(version: Version, earlier: Version | None) -> list[Path]:
    files = [*version.files, *(earlier.loaded.files if earlier and earlier.loaded else ())]
    if isinstance(spec := version.definition, FunctionSpec):
        files.append(spec.folder / f"{str(spec.node.function).partition(':')[0].replace('.', '/')}.py")
    return files


class Trials:
    def __init__(self, rollout: Rollout, on_late_end: Callable[[], None]) -> None:
        self._rollout = rollout
        self._on_late_end = on_late_end
        self._places = threading.Semaphore(min(_AT_ONCE, usable_cpus()))
        self._trials: list[_Trial] = []
        # Those that the present reload has asked for.
        self._asked: list[_Trial] = []

    def is_late(self, name: str) -> bool:
        return any(trial.is_late and trial.name == name for trial in self._trials)

    def run(
        self, new: Versions, wanted: Versions, before: Versions, patience_s: float | None
    ) -> dict[str, str | None]:
        """Fill in `loaded` for the `new` versions. Returns the others' errors: None if one still loads."""
        trials = {name: self._trial(name, version, wanted, before) for name, version in new.items()}
        until = time.monotonic() + (patience_s or 0)
        errors: dict[str, str | None] = {}
        for name, trial in trials.items():
            if not trial.is_late:
                trial.ended.wait(patience_s and max(0.0, until - time.monotonic()))
            # In this order, its thread either sees the mark or has already set the outcome.
            trial.is_late = True
            trial.is_late = (outcome := trial.outcome) is None
            if isinstance(outcome, Loaded):
                new[name].loaded = outcome
                if _has_stopped_running(new[name], before.get(name)):
                    errors[name] = (
                        f"model {quoted(name)} loads, but fails on inputs that its last version took"
                    )
            else:
                errors[name] = outcome and (
                    outcome if quoted(name) in outcome else f"{quoted(name)}: {outcome}"
                )
        return errors

    def _trial(self, name: str, version: Version, wanted: Versions, before: Versions) -> _Trial:
        trial = next((each for each in self._trials if each.stands_for(name, version.definition)), None)
        if not trial:
            orders, files = self._rollout.trial_orders(wanted, name), _likely_files(version, before.get(name))
            self._trials.append(trial := _Trial(name, version.definition, files, stamp(files)))
            threading.Thread(target=self._load, args=(trial, orders), name="trial", daemon=True).start()
        self._asked.append(trial)
        return trial

    def _load(self, trial: _Trial, orders: list[WorkerOrders]) -> None:
        # Trials that hang must not keep all the places.
        has_place = self._places.acquire(timeout=6 * PATIENCE_S)
        outcome: Loaded | str = "its trial was called off"
        for each in orders:
            if trial.unwanted.is_set() or isinstance(
                outcome := self._rollout.try_out(each, trial.unwanted), str
            ):
                break
        if has_place:
            self._places.release()
        trial.outcome = outcome
        trial.ended.set()
        if trial.is_late and not trial.unwanted.is_set():
            self._on_late_end()

    def end_reload(self) -> Mapping[Path, Stamp]:
        """Call off the trials that it did not ask for. Returns the files of the others, as they were then."""
        for trial in self._trials:
            if trial not in self._asked:
                trial.unwanted.set()
        self._trials, self._asked = list(dict.fromkeys(self._asked)), []
        return {
            path: (mark,)
            for trial in self._trials
            for path, mark in zip(trial.files, trial.stamp, strict=True)
        }

    def forget(self) -> None:
        self._asked = []
        self.end_reload()


def _has_stopped_running(new: Version, earlier: Version | None) -> bool:
    if not (earlier and earlier.loaded and new.loaded and new.ports == earlier.ports):
        return False
    return earlier.loaded.has_run and not new.loaded.has_run
