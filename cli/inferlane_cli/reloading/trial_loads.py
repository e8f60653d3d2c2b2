"""Trial loads: each new version is first loaded in a process of its own, where a crash harms nothing.

A reload waits `PATIENCE_S` for a trial. A slower trial is marked late and keeps running, so that a load that
hangs holds up no other change. When it ends, it requests another reload. A result is reused until the files
change, and a trial that the latest reload did not need is cancelled.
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
from inferlane_worker.assignment import Loaded, Stamp, WorkerAssignment, stamp
from inferlane_worker.devices.names import usable_cpus

# Changes that are made together go into service together, if their trials end within this time.
PATIENCE_S = 10.0
_MAX_CONCURRENT_LOADS = 4


@dataclass(eq=False)
class _TrialLoad:
    name: str
    definition: Definition
    # The files that the load probably reads (a failed load does not list them), and their stamp at its start.
    files: list[Path]
    stamp: Stamp
    # What loaded, or why nothing did; None while it runs.
    result: Loaded | str | None = None
    ended: threading.Event = field(default_factory=threading.Event)
    cancelled: threading.Event = field(default_factory=threading.Event)
    # A reload has ended without this trial's result, so a later reload must collect it.
    is_late: bool = False

    def is_valid_for(self, name: str, definition: Definition) -> bool:
        loaded = self.result if isinstance(self.result, Loaded) else None
        is_current = stamp(self.files) == self.stamp and (not loaded or stamp(loaded.files) == loaded.stamp)
        return (name, definition) == (self.name, self.definition) and is_current


def _likely_files(version: Version, earlier: Version | None) -> list[Path]:
    files = [*version.files, *(earlier.loaded.files if earlier and earlier.loaded else ())]
    if isinstance(spec := version.definition, FunctionSpec):
        files.append(spec.folder / f"{str(spec.node.function).partition(':')[0].replace('.', '/')}.py")
    return files


class TrialLoads:
    def __init__(self, rollout: Rollout, on_late_end: Callable[[], None]) -> None:
        self._rollout = rollout
        self._on_late_end = on_late_end
        self._permits = threading.Semaphore(min(_MAX_CONCURRENT_LOADS, usable_cpus()))
        self._trials: list[_TrialLoad] = []
        # The trials that the present reload has needed.
        self._needed: list[_TrialLoad] = []

    def is_late(self, name: str) -> bool:
        return any(trial.is_late and trial.name == name for trial in self._trials)

    def run(
        self, new: Versions, wanted: Versions, before: Versions, timeout_s: float | None
    ) -> dict[str, str | None]:
        """Fill in `loaded` for the `new` versions. Returns errors for the rest: None if still loading."""
        trials = {name: self._trial(name, version, wanted, before) for name, version in new.items()}
        until = time.monotonic() + (timeout_s or 0)
        errors: dict[str, str | None] = {}
        for name, trial in trials.items():
            if not trial.is_late:
                trial.ended.wait(timeout_s and max(0.0, until - time.monotonic()))
            # In this order, the trial's thread either sees `is_late` or has already set the result.
            trial.is_late = True
            trial.is_late = (result := trial.result) is None
            if isinstance(result, Loaded):
                new[name].loaded = result
                if _has_stopped_running(new[name], before.get(name)):
                    errors[name] = (
                        f"model {quoted(name)} loads, but fails on inputs that its last version took"
                    )
            else:
                errors[name] = result and (result if quoted(name) in result else f"{quoted(name)}: {result}")
        return errors

    def _trial(self, name: str, version: Version, wanted: Versions, before: Versions) -> _TrialLoad:
        trial = next((each for each in self._trials if each.is_valid_for(name, version.definition)), None)
        if not trial:
            assignments = self._rollout.trial_assignments(wanted, name)
            files = _likely_files(version, before.get(name))
            self._trials.append(trial := _TrialLoad(name, version.definition, files, stamp(files)))
            threading.Thread(target=self._load, args=(trial, assignments), name="trial", daemon=True).start()
        self._needed.append(trial)
        return trial

    def _load(self, trial: _TrialLoad, assignments: list[WorkerAssignment]) -> None:
        # Trials that hang must not hold all the permits for ever.
        has_permit = self._permits.acquire(timeout=6 * PATIENCE_S)
        result: Loaded | str = "its trial load was cancelled"
        for each in assignments:
            if trial.cancelled.is_set():
                break
            if isinstance(result := self._rollout.run_trial(each, trial.cancelled), str):
                break
        if has_permit:
            self._permits.release()
        trial.result = result
        trial.ended.set()
        if trial.is_late and not trial.cancelled.is_set():
            self._on_late_end()

    def end_reload(self) -> Mapping[Path, Stamp]:
        """Cancel the trials that this reload did not need. Returns the others' files, as first stamped."""
        for trial in self._trials:
            if trial not in self._needed:
                trial.cancelled.set()
        self._trials, self._needed = list(dict.fromkeys(self._needed)), []
        return {
            path: (mark,)
            for trial in self._trials
            for path, mark in zip(trial.files, trial.stamp, strict=True)
        }

    def forget(self) -> None:
        self._needed = []
        self.end_reload()


def _has_stopped_running(new: Version, earlier: Version | None) -> bool:
    if not (earlier and earlier.loaded and new.loaded and new.ports == earlier.ports):
        return False
    return earlier.loaded.has_run and not new.loaded.has_run
