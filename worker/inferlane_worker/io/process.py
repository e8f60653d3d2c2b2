"""A worker process from start to exit. Import it only after `devices.prepare_process`.

It runs either models or one user's function, never both. A function's process does not load onnxruntime.
Beside the threads of `WorkerLoop`, one thread follows the supervisor's assignments and one reports health.
"""

import faulthandler
import gc
import logging
import os
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, NoReturn

from inferlane_schemas.errors import SetupError, printable, quoted
from inferlane_transport.endpoints import Addresses
from inferlane_worker.assignment import (
    Applied,
    Done,
    FunctionAssignment,
    Health,
    Loaded,
    Quit,
    WorkerAssignment,
    WorkerReport,
    fault_of,
    stamp,
)
from inferlane_worker.batching.policy import ModelReplica
from inferlane_worker.functions.function import Function
from inferlane_worker.io.connections import Connections
from inferlane_worker.io.loop import WorkerLoop, clock
from inferlane_worker.worker import Worker

if TYPE_CHECKING:
    from inferlane_worker.running.loaded_models import LoadedModels

log = logging.getLogger("inferlane.worker")
Report = Callable[[WorkerReport], None]
Inbox = SimpleQueue[WorkerAssignment | Quit]

# Health is checked more often during the first second, so that readiness is reported promptly.
_HEALTH_EVERY_S, _HEALTH_FIRST_S = 0.25, 0.01
_TIDY_EVERY_S = 1.0
_RETRY_LOAD_EVERY_S = 5.0
# The watchdog leaves the loop this long to handle a timeout itself, which tells the broker whom to blame.
_WATCHDOG_MARGIN_S = 3.0


def run_worker(assignment: WorkerAssignment, inbox: Inbox, report: Report) -> None:
    """Serve until `Quit` or SIGTERM. Raises SetupError."""
    if assignment.function:
        _serve_function(assignment, assignment.function, inbox, report)
    else:
        _serve_models(assignment, inbox, report)


def _serve_function(
    assignment: WorkerAssignment, assigned: FunctionAssignment, inbox: Inbox, report: Report
) -> None:
    function = Function(assigned.name, assigned.spec, assignment.device, assigned.code)
    try:
        path = function.path
        code = function.code if path.parent == assigned.spec.folder else None
        loaded = Loaded(function.info(), [path], stamp([path]), code)
        report(Applied(assignment.number, {assigned.name: loaded}, {}))
        if assignment.brokers:
            process = _Process(assignment, assignment.device, inbox, report)
            process.worker.serve(function, generation=assigned.generation if assignment.is_local else None)
            function.call_through(process.loop.call)
            process.run(models=None, watchdog_s=function.run_timeout_s)
    finally:
        function.close()
        # Files that the instance left open are flushed as it is freed.
        gc.collect()
        # If the function left a thread running, the interpreter never gets to flush its output.
        with suppress(OSError, ValueError):
            sys.stdout.flush()
        report(Done())


def _serve_models(assignment: WorkerAssignment, inbox: Inbox, report: Report) -> None:
    from inferlane_worker.running.loaded_models import LoadedModels

    loaded_models = LoadedModels(assignment.device)
    loaded, errors = loaded_models.prepare(assignment.models, at_once=len(assignment.models))
    if not loaded:
        raise SetupError(next(iter(errors.values())))
    report(Applied(assignment.number, loaded, errors))
    if assignment.brokers:
        _, added = loaded_models.take_changes(assignment.models)
        devices = "+".join(dict.fromkeys(replica.model.device for replica in added))
        _log_batching(added)
        process = _Process(assignment, devices, inbox, report)
        _switch(process.worker, assignment, [], added)
        process.run(loaded_models, watchdog_s=None)


def _log_batching(replicas: list[ModelReplica]) -> None:
    for replica in replicas:
        how, model = "batched" if replica.batched else "unbatched", replica.model
        log.info("model %s on %s runs %s: %s", quoted(model.name), model.device, how, replica.reason)
        for why in model.fallbacks:
            log.warning("model %s: %s", quoted(model.name), printable(why))


def _switch(
    worker: Worker, assignment: WorkerAssignment, dropped: list[str], added: list[ModelReplica]
) -> None:
    """Change all models in one step, since new versions of two may fit a pipeline only together."""
    for name in dropped:
        worker.withdraw(name)
    for replica in added:
        assigned = assignment.models[replica.model.name]
        generation = assigned.generation if assignment.is_local else None
        worker.serve(replica, assigned.repository_version, generation)
    # Only the worker may keep a reference, so that the memory is freed when a version retires.
    added.clear()


def _forget_signals() -> None:
    """For a process that a function forks, which must end on SIGTERM as usual."""
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.set_wakeup_fd(-1)


class _Process:
    """A serving worker's signals and threads."""

    def __init__(self, assignment: WorkerAssignment, device: str, inbox: Inbox, report: Report) -> None:
        logs_standby = not assignment.is_local
        self.worker = Worker(assignment.name, os.getpid(), device, assignment.threads, logs_standby, clock)
        self.worker.report_reload_errors(assignment.reload_errors)
        self._assignment = assignment
        self._inbox = inbox
        self._report = report
        addresses = Addresses(assignment.brokers)
        self._connections = Connections(addresses, assignment.credentials, self.worker, clock())
        self._ended = threading.Event()
        self.loop = WorkerLoop(self._connections, self._die)

    def run(self, models: "LoadedModels | None", watchdog_s: float | None) -> None:
        """A function has no `models`. A call that holds the GIL for `watchdog_s` ends the process."""
        signal.signal(signal.SIGTERM, lambda *_: self.loop.stop())
        signal.set_wakeup_fd(self.loop.wakeup.writer_fd, warn_on_full_buffer=False)
        os.register_at_fork(after_in_child=_forget_signals)
        watcher = threading.Thread(target=self._watch, args=(watchdog_s,), name="health", daemon=True)
        watcher.start()
        threading.Thread(
            target=self._follow_assignments, args=(models,), name="assignments", daemon=True
        ).start()
        try:
            with closing(self._connections):
                self.loop.run()
        finally:
            self._ended.set()
            watcher.join()
            faulthandler.cancel_dump_traceback_later()

    def _die(self, error: BaseException) -> NoReturn:
        if isinstance(error, SetupError):
            self._report(fault_of(error))
        else:
            log.critical("uncaught %r", error, exc_info=error)
        os._exit(1)

    def _watch(self, watchdog_s: float | None) -> None:
        said, connections, until = Health(), self._connections, clock() + 1
        while not self._ended.wait(_HEALTH_EVERY_S if said.connected or clock() > until else _HEALTH_FIRST_S):
            now = clock()
            connected = connections.serving and not connections.leaving
            health = Health(connected, connections.alive(now), self.loop.is_stuck, self.worker.misfits)
            if health != said:
                self._report(said := health)
            if watchdog_s:
                # faulthandler's timer needs no GIL. When it fires, it prints each thread's stack and exits.
                started = min((each.started for each in self.worker.executions.copy().values()), default=now)
                left_s = max(0.0, started + watchdog_s - now) + _WATCHDOG_MARGIN_S
                faulthandler.dump_traceback_later(left_s, exit=True, file=sys.__stderr__ or 2)

    def _follow_assignments(self, models: "LoadedModels | None") -> None:
        tried_at = clock()
        try:
            while True:
                with suppress(Empty):
                    if isinstance(assigned := self._inbox.get(timeout=_TIDY_EVERY_S), Quit):
                        self.loop.stop(assigned.at_once)
                    else:
                        self._assignment = assigned
                        self._follow(models)
                if models:
                    models.free_retired()
                    is_due = clock() - tried_at > _RETRY_LOAD_EVERY_S and not self._assignment.only_load
                    if is_due and models.lacks_any(self._assignment.models):
                        self._follow(models)
                        tried_at = clock()
        except Exception as error:
            self._die(error)

    def _follow(self, models: "LoadedModels | None") -> None:
        assignment = self._assignment
        self.loop.change(partial(self.worker.report_reload_errors, assignment.reload_errors))
        if not models:
            self._report(Applied(assignment.number, {}, {}))
            return
        # One at a time, since the requests in service need the CPU too.
        loaded, errors = models.prepare(assignment.models, at_once=1)
        if not assignment.only_load:
            changes = models.take_changes(assignment.models)
            self.loop.change(partial(_switch, self.worker, assignment, *changes))
        self._report(Applied(assignment.number, loaded, errors))
