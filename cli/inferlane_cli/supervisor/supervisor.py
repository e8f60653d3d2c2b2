"""Keeps child processes running: starts them, replaces those that die, and stops them.

A `Child` is a worker, gateway, source or sink that should be running. It outlives its processes, and has
three states:

- Waiting: it has no process. The supervisor starts one at `start_at`.
- Starting: its process is loading or connecting. A process that hangs here is killed.
- Serving: its process has reported that it is connected.

When the process ends, the child waits again, with exponential backoff. A process whose execution is stuck
becomes the child's `predecessor`, and is replaced in the same way. Removing a child drains its processes:
they finish what they hold, or are killed at a deadline.

Until it is reaped, every process belongs to one child or is draining. The supervisor's thread makes these
transitions. Other threads add, assign and remove children, and wait for the effect on the lock `changed`.
"""

import logging
import math
import sys
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from queue import SimpleQueue

from msgspec.structs import replace

from inferlane_cli.output.logs import logs_are_json
from inferlane_cli.supervisor.child_process import ChildProcess
from inferlane_cli.supervisor.messages import (
    Assignment,
    Connector,
    GatewayAssignment,
    Listening,
    Report,
    Start,
)
from inferlane_schemas.errors import SetupError, quoted
from inferlane_schemas.wire.worker import LONGEST_LOAD_S
from inferlane_transport.polling import Waiter, Wakeup
from inferlane_worker.assignment import Applied, Done, Fault, Health, Loaded, Quit, WorkerAssignment

log = logging.getLogger("inferlane.serve")

CHILD_COMMAND = [sys.executable, "-P", "-m", "inferlane_cli.services.child"]
FIRST_BACKOFF_S = 0.05
MAX_BACKOFF_S = 5.0
# A worker that served this long was not in a crash loop.
HEALTHY_AFTER_S = 10.0
# After this many failed starts in a row, a child gets an `error`. The supervisor still retries.
_MAX_FAILED_STARTS = 3
# Something else may have killed a trial load, so one crash proves nothing.
_MAX_TRIAL_CRASHES = 2
_POLL_S = 0.5
# How long a draining process gets to clean up, beyond the time for its last executions.
CLEAN_UP_S = 10.0
# How long a process that has cleaned up gets for its `atexit` handlers and its threads.
_EXIT_S = 5.0
_CRASH_ADVICE = "; check that the models fit in memory, and try each with `inferlane check`"


@dataclass(eq=False)
class Child:
    assignment: Assignment
    # A trial only shows whether its model or function loads. It is not restarted once that is known.
    is_trial: bool = False
    process: ChildProcess | None = None
    start_at: float = 0.0
    ever_served: bool = False
    # Processes in a row that ended without a healthy life. This sets the backoff.
    failures: int = 0
    # Processes in a row that ended before they served.
    failed_starts: int = 0
    # Why no process is expected to start. Callers that wait for this child give up with this text.
    error: str | None = None
    loaded: dict[str, Loaded] = field(default_factory=dict)
    # A stuck process that serves its other models until its replacement serves.
    predecessor: ChildProcess | None = None

    @property
    def worker(self) -> WorkerAssignment | None:
        """The assignment, if this child is a worker."""
        return self.assignment if isinstance(self.assignment, WorkerAssignment) else None

    @property
    def names(self) -> list[str]:
        if not (worker := self.worker):
            return []
        return [worker.function.name] if worker.function else list(worker.models)

    @property
    def serving(self) -> bool:
        return self.process is not None and self.process.health.connected

    @property
    def applied(self) -> Applied | None:
        """The process's report on the current assignment, once it has come."""
        report = self.process.applied if self.process else None
        return report if report and self.worker and report.number == self.worker.number else None


class SupervisorHooks:
    """What a supervisor calls, on its own thread. A service overrides those that it needs."""

    def repair(self, names: list[str]) -> None:
        """Restore the temporary files that a process for these models needs. Raises OSError."""

    def on_refusal(self, why: str) -> None:
        """Every broker has refused a worker."""

    def on_expected(self, names: frozenset[str]) -> None:
        """Workers are now starting for exactly these models and functions."""

    def on_failed_start(self) -> None:
        """A worker's process ended before it served."""

    def on_report(self, report: Report) -> None:
        """A process has sent a report."""

    def on_fatal(self, error: BaseException) -> None:
        raise NotImplementedError


class Supervisor:
    def __init__(self, hooks: SupervisorHooks, command: list[str], folders: list[Path]) -> None:
        self.changed = threading.Condition()
        self.children: list[Child] = []
        self.stopping = False
        self._hooks = hooks
        self._command = command
        self._folders = folders
        self._logs = (log.getEffectiveLevel(), logs_are_json())
        # Processes that have been told to finish, each with the deadline at which it is killed.
        self._draining: dict[ChildProcess, float] = {}
        self._expected: frozenset[str] = frozenset()
        self._silent: SimpleQueue[tuple[str, int]] = SimpleQueue()
        self._wakeup = Wakeup()
        self._ended = False
        self._thread = threading.Thread(target=self._run, name="supervisor", daemon=True)
        self._thread.start()

    # For other threads

    def add(self, assignment: Assignment, is_trial: bool = False) -> Child:
        with self.changed:
            self.children.append(child := Child(assignment, is_trial))
        self._wakeup.set()
        return child

    def assign(self, child: Child, assignment: WorkerAssignment) -> None:
        with self.changed:
            child.assignment = assignment
            if child.process:
                child.process.send(assignment)
            elif child.error:
                child.start_at, child.failed_starts, child.error = 0.0, 0, None
        self._wakeup.set()

    def remove(self, child: Child) -> None:
        """Stop supervising the child, and drain its processes."""
        with self.changed:
            if child in self.children:
                self.children.remove(child)
                for process in filter(None, (child.process, child.predecessor)):
                    self._drain(process, child)

    def wait_for(self, condition: Callable[[], object], timeout_s: float | None) -> bool:
        """True if the condition came true before the timeout, and the supervisor is not stopping."""
        with self.changed:
            self.changed.wait_for(lambda: self.stopping or condition(), timeout_s)
            return not self.stopping and bool(condition())

    def kill(self, name: str, pid: int) -> None:
        """Kill a worker whose heartbeats stopped. The name must match too, as a remote pid may equal ours."""
        # The broker's loop calls this, and must not wait for the lock.
        self._silent.put((name, pid))
        self._wakeup.set()

    def begin_stop(self) -> None:
        """Start no more processes, and end all waits."""
        with self.changed:
            self.stopping = True
            self.changed.notify_all()

    def finish(self, children: Iterable[Child], give_up: Callable[[], bool]) -> None:
        """Remove these children, and wait until no process is draining."""
        with self.changed:
            for child in list(children):
                self.remove(child)
            while self._draining and not give_up():
                self.changed.wait(0.1)

    def stop(self, timeout_s: float, give_up: Callable[[], bool]) -> None:
        """End every process. All but the models' workers get `timeout_s` to clean up."""
        self.begin_stop()
        with self.changed:
            until = time.monotonic() + timeout_s
            for child in self.children:
                if child.predecessor:
                    self._draining[child.predecessor] = 0.0
                if process := child.process:
                    has_started = process.applied or child.serving
                    has_cleanup = not child.worker or child.worker.function
                    self._draining[process] = until if has_started and has_cleanup else 0.0
                    if not child.worker:
                        process.terminate()
            self.children.clear()
            for process, kill_at in self._draining.items():
                process.send(Quit(at_once=True))
                self._draining[process] = min(kill_at, until)
        self._wakeup.set()
        self.finish((), lambda: give_up() or not self._thread.is_alive())
        self._ended = True
        self._wakeup.set()
        self._thread.join()
        for process in self._draining:
            process.reap()

    # Its own thread

    def _processes(self) -> list[ChildProcess]:
        held = (process for child in self.children for process in (child.process, child.predecessor))
        return [*filter(None, held), *self._draining]

    def _drain(self, process: ChildProcess, child: Child) -> None:
        limits = [0.0]
        if (worker := child.worker) and not child.is_trial:
            limits += (model.config.run_timeout_s for model in worker.models.values())
            limits += [worker.function.spec.node.run_timeout_s] if worker.function else []
        # A process that has loaded gets a message, because a stuck main thread handles no signal.
        if process.applied:
            process.send(Quit(at_once=False))
        else:
            process.terminate()
        # A worker may have to finish the execution under way and one more.
        self._draining[process] = time.monotonic() + 2 * max(limits) + CLEAN_UP_S
        self._wakeup.set()

    def _run(self) -> None:
        waiter = Waiter()
        try:
            while not self._ended:
                with self.changed:
                    timeout_s = self._poll(time.monotonic())
                    fds = [self._wakeup.fd, *(process.socket.fileno() for process in self._processes())]
                    self.changed.notify_all()
                self._start_due()
                if self._wakeup.fd in waiter.wait(fds, timeout_s, eager=False):
                    self._wakeup.clear()
        except BaseException as error:
            self._hooks.on_fatal(error)

    def _poll(self, now: float) -> float:
        """Handle reports and exits. Returns the seconds until the next poll is due."""
        while not self._silent.empty():
            name, pid = self._silent.get()
            named = [child for child in self.children if child.assignment.name == name]
            for each in (each for child in named for each in (child.process, child.predecessor)):
                if each and each.pid == pid:
                    each.kill()
        for process, kill_at in list(self._draining.items()):
            process.flush()
            if any(isinstance(report, Done) for report in process.read()):
                self._draining[process] = kill_at = min(kill_at, now + _EXIT_S)
            if process.has_ended() or now >= kill_at:
                process.reap()
                del self._draining[process]
        for child in self.children:
            self._poll_child(child, now)
        expected = frozenset(
            name for child in self.children if self._is_expected(child, now) for name in child.names
        )
        if expected != self._expected:
            self._expected = expected
            self._hooks.on_expected(expected)
        due = [child.start_at for child in self.children if self._may_start(child)]
        has_unsent = any(process.unsent for process in self._processes())
        return min([now + (0.01 if has_unsent else _POLL_S), *due, *self._draining.values()]) - now

    def _may_start(self, child: Child) -> bool:
        """A source or sink waits for the process that it replaces, which has its stream or its position."""
        if child.process or self.stopping:
            return False
        draining = (process.assignment.name for process in list(self._draining))
        return not (isinstance(child.assignment, Connector) and child.assignment.name in draining)

    @staticmethod
    def _is_expected(child: Child, now: float) -> bool:
        if child.is_trial or child.error or child.serving:
            return False
        return not child.process or now - child.process.started < LONGEST_LOAD_S

    def _poll_child(self, child: Child, now: float) -> None:
        if earlier := child.predecessor:
            earlier.read()
            if child.serving or earlier.has_ended():
                self._drain(earlier, child)
                child.predecessor = None
        if not (process := child.process):
            return
        process.flush()
        has_ended = process.has_ended()
        for report in process.read():
            self._on_report(child, process, report, now)
        if has_ended or process.has_ended():
            self._on_end(child, process, process.reap(), now)
        elif process.served_since is None:
            self._kill_if_hung(child, process, now)
        elif isinstance(child.assignment, Connector):
            process.kill_if_suspended(now)
        elif process.health.stuck and not child.predecessor:
            child.predecessor = process
            self._on_end(child, process, "an execution passed its run_timeout_s", now)

    @staticmethod
    def _kill_if_hung(child: Child, process: ChildProcess, now: float) -> None:
        """A worker sends no heartbeats until it has connected, so only the supervisor can see it hang."""
        process.kill_if_suspended(now)
        has_time_limit = child.ever_served or child.is_trial
        if has_time_limit and not process.applied and now - process.started > LONGEST_LOAD_S:
            names = ", ".join(map(quoted, child.names)) or child.assignment.name
            process.fault = Fault(f"{names} did not load within {LONGEST_LOAD_S:g} s")
            process.kill()

    def _on_report(self, child: Child, process: ChildProcess, report: Report, now: float) -> None:
        match report:
            case Applied():
                process.applied = report
                child.loaded |= report.loaded
                child.loaded = {name: child.loaded[name] for name in child.names if name in child.loaded}
                for error in report.errors.values() if child.ever_served else ():
                    log.error("%s: %s", child.assignment.name, error)
            case Health():
                process.health = report
            case Fault():
                process.fault = report
            case Listening() if isinstance(assignment := child.assignment, GatewayAssignment):
                process.health = Health(connected=True)
                # A replacement listens on the same ports, even if the system chose them.
                settings = replace(assignment.settings, **report.addresses)
                child.assignment = replace(assignment, settings=settings)
        if process.health.connected:
            if process.served_since is None:
                process.served_since = now
            child.ever_served, child.failed_starts, child.error = True, 0, None
        self._hooks.on_report(report)

    def _on_end(self, child: Child, process: ChildProcess, why: str, now: float) -> None:
        if process.fault and process.fault.final:
            self._hooks.on_refusal(why)
        child.process, name = None, child.assignment.name
        if child.is_trial:
            child.failed_starts += 1
            is_over = child.loaded or process.fault or child.failed_starts >= _MAX_TRIAL_CRASHES
            child.start_at = math.inf if is_over else now
            if is_over and not child.loaded:
                child.error = why if process.fault else f"it crashed its process while loading: {why}"
            return
        if process.served_since is not None:
            if now - process.served_since >= HEALTHY_AFTER_S:
                child.failures = 0
        else:
            child.failed_starts += 1
            if child.names:
                self._hooks.on_failed_start()
            if process.fault:
                child.error = why
            elif child.failed_starts >= _MAX_FAILED_STARTS:
                child.error = f"{name} crashed {child.failed_starts} times while loading: {why}"
                if child.names:
                    child.error += _CRASH_ADVICE
        self._back_off(child, f"stopped: {why}", now, quietly=bool(child.error) and not child.ever_served)

    def _back_off(self, child: Child, what: str, now: float, quietly: bool = False) -> None:
        child.failures += 1
        delay = min(MAX_BACKOFF_S, FIRST_BACKOFF_S * 2 ** min(child.failures - 1, 16))
        child.start_at = now + delay
        if not (quietly or self.stopping):
            log.warning("%s %s; starting another in %.2f s", child.assignment.name, what, delay)

    def _start_due(self) -> None:
        """Start a process for each waiting child that is due. Repairs can be slow, so they hold no lock."""
        for child in list(self.children):
            if time.monotonic() < child.start_at or not self._may_start(child):
                continue
            try:
                self._hooks.repair(child.names)
                with self.changed:
                    if child in self.children and not self.stopping:
                        start = Start(child.assignment, self._folders, *self._logs)
                        child.process = ChildProcess(self._command, start, time.monotonic())
            except (OSError, SetupError) as error:
                with self.changed:
                    child.failed_starts += 1
                    if child.is_trial or child.failed_starts >= _MAX_FAILED_STARTS:
                        child.error = f"{child.assignment.name} could not be started: {error}"
                    self._back_off(child, f"could not be started: {error}", time.monotonic())
            self._wakeup.set()
