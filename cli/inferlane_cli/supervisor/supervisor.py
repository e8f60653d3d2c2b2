"""Keeps child processes running: starts them, replaces the lost, and stops them.

A `Post` is one place that should have a process, with the orders for it. The supervisor's own thread keeps
each post filled. Other threads change the posts, and wait for what comes of that, under `changed`.
"""

import logging
import math
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from queue import SimpleQueue
from typing import Protocol

from msgspec.structs import replace

from inferlane_cli.output.logs import logs_are_json
from inferlane_cli.supervisor.child_process import ChildProcess
from inferlane_cli.supervisor.messages import GatewayAssignment, Listening, Report, Start
from inferlane_schemas.errors import SetupError, quoted
from inferlane_schemas.wire.worker import LONGEST_LOAD_S
from inferlane_transport.polling import Waiter
from inferlane_transport.wakeup import Wakeup
from inferlane_worker.orders import Done, Fault, Health, Loaded, Obeyed, Quit, WorkerOrders

log = logging.getLogger("inferlane.serve")

FIRST_BACKOFF_S = 0.05
MAX_BACKOFF_S = 5.0
# A worker that served this long was not in a crash loop.
HEALTHY_AFTER_S = 10.0
# After so many crashes in a row while it loads, a post is not expected to be filled.
_CRASHES_WHILE_LOADING = 3
_CRASHES_IN_TRIAL = 2
_LOOK_EVERY_S = 0.5
_STOPPED_FOR_S = 2.5
# How long functions get to clean up once the broker has stopped, or a dismissed worker beyond its longest
# run.
CLEAN_UP_S = 10.0
# Once it has, how long its `atexit` handlers and its threads get.
_EXIT_S = 5.0


@dataclass(eq=False)
class Post:
    orders: WorkerOrders | GatewayAssignment
    # It is started once, only to see whether its model or function loads.
    is_trial: bool = False
    process: ChildProcess | None = None
    start_at: float = 0.0
    ever_served: bool = False
    # Ends in a row without a healthy life between them; and those of them that came before it served.
    failures: int = 0
    failed_starts: int = 0
    # Why no process is expected to fill it, while that is so.
    trouble: str | None = None
    loaded: dict[str, Loaded] = field(default_factory=dict)
    # A stuck process that serves its other models until the present one is ready.
    predecessor: ChildProcess | None = None

    @property
    def names(self) -> list[str]:
        if isinstance(orders := self.orders, GatewayAssignment):
            return []
        return [orders.function.name] if orders.function else list(orders.models)

    @property
    def serving(self) -> bool:
        return self.process is not None and self.process.health.connected

    @property
    def obeyed(self) -> Obeyed | None:
        """What came of its present orders, once that is known."""
        report = self.process.obeyed if self.process else None
        is_current = report and isinstance(self.orders, WorkerOrders) and report.number == self.orders.number
        return report if is_current else None


class Owner(Protocol):
    """What a supervisor tells. It is called on the supervisor's thread."""

    def repair(self, names: list[str]) -> None:
        """Put back what a process for these models needs, if it was cleaned away. Raises OSError."""

    def on_refusal(self, why: str) -> None:
        """Every broker has refused a worker."""

    def on_expected(self, names: frozenset[str]) -> None:
        """The models and functions for which a worker is on its way."""

    def on_failed_start(self) -> None: ...

    def on_report(self, report: Report) -> None: ...

    def on_fatal(self, error: BaseException) -> None: ...


class Supervisor:
    def __init__(self, owner: Owner, command: list[str], folders: list[Path]) -> None:
        self.changed = threading.Condition()
        self.posts: list[Post] = []
        self.stopping = False
        self._owner = owner
        self._command = command
        self._folders = folders
        self._logs = (log.getEffectiveLevel(), logs_are_json())
        # Processes that have been told to finish, each with the time when it is killed instead.
        self._leaving: dict[ChildProcess, float] = {}
        self._expected: frozenset[str] = frozenset()
        self._silent: SimpleQueue[tuple[str, int]] = SimpleQueue()
        self._wakeup = Wakeup()
        self._ended = False
        self._thread = threading.Thread(target=self._run, name="supervisor", daemon=True)
        self._thread.start()

    # For other threads

    def add(self, orders: WorkerOrders | GatewayAssignment, is_trial: bool = False) -> Post:
        with self.changed:
            self.posts.append(post := Post(orders, is_trial))
        self._wakeup.set()
        return post

    def order(self, post: Post, orders: WorkerOrders) -> None:
        with self.changed:
            post.orders = orders
            if post.process:
                post.process.send(orders)
            elif post.trouble:
                post.start_at, post.failed_starts, post.trouble = 0.0, 0, None
        self._wakeup.set()

    def dismiss(self, post: Post) -> None:
        """Its process finishes what it holds."""
        with self.changed:
            if post in self.posts:
                self.posts.remove(post)
                for process in filter(None, (post.process, post.predecessor)):
                    self._let_go(process, post)

    def wait_for(self, condition: Callable[[], object], timeout_s: float | None = LONGEST_LOAD_S) -> bool:
        """Whether it came true in time, and before a stop."""
        with self.changed:
            return (
                bool(self.changed.wait_for(lambda: self.stopping or condition(), timeout_s))
                and not self.stopping
            )

    def kill(self, name: str, pid: int) -> None:
        """For a worker that has fallen silent. One elsewhere may have the same pid as one of ours."""
        # The broker's loop calls this, and must not wait for the lock.
        self._silent.put((name, pid))
        self._wakeup.set()

    def begin_stop(self) -> None:
        """Start no more processes, and end all waits."""
        with self.changed:
            self.stopping = True
            self.changed.notify_all()

    def finish(self, posts: Iterable[Post], impatient: Callable[[], bool]) -> None:
        """Dismiss these posts, and wait until no dismissed process is left."""
        with self.changed:
            for post in list(posts):
                self.dismiss(post)
            while self._leaving and not impatient():
                self.changed.wait(0.1)

    def stop(self, patience_s: float, impatient: Callable[[], bool]) -> None:
        """For when no broker will send more. Functions may clean up, and the gateway finish replying."""
        self.begin_stop()
        with self.changed:
            until = time.monotonic() + patience_s
            for post in self.posts:
                if post.predecessor:
                    self._leaving[post.predecessor] = 0.0
                if process := post.process:
                    is_gateway = isinstance(post.orders, GatewayAssignment)
                    has_chores = isinstance(post.orders, GatewayAssignment) or post.orders.function
                    self._leaving[process] = until if has_chores and (process.obeyed or post.serving) else 0.0
                    if is_gateway:
                        process.terminate()
            self.posts.clear()
            for process, kill_at in self._leaving.items():
                process.send(Quit(at_once=True))
                self._leaving[process] = min(kill_at, until)
        self._wakeup.set()
        self.finish((), lambda: impatient() or not self._thread.is_alive())
        self._ended = True
        self._wakeup.set()
        self._thread.join()
        for process in self._leaving:
            process.bury()

    # Its own thread

    def _processes(self) -> list[ChildProcess]:
        held = (process for post in self.posts for process in (post.process, post.predecessor))
        return [*filter(None, held), *self._leaving]

    def _let_go(self, process: ChildProcess, post: Post) -> None:
        limits = [0.0]
        if isinstance(orders := post.orders, WorkerOrders) and not post.is_trial:
            limits += (order.config.run_timeout_s for order in orders.models.values())
            limits += [orders.function.spec.node.run_timeout_s] if orders.function else []
        # One that has loaded is asked on its line, since a thread that is stuck handles no signal.
        if process.obeyed:
            process.send(Quit(at_once=False))
        else:
            process.terminate()
        # A worker may have to finish the run under way and one more.
        self._leaving[process] = time.monotonic() + 2 * max(limits) + CLEAN_UP_S
        self._wakeup.set()

    def _run(self) -> None:
        waiter = Waiter()
        try:
            while not self._ended:
                with self.changed:
                    timeout_s = self._look(time.monotonic())
                    fds = [self._wakeup.fd, *(process.line.fileno() for process in self._processes())]
                    self.changed.notify_all()
                self._start_due()
                if self._wakeup.fd in waiter.wait(fds, timeout_s, eager=False):
                    self._wakeup.clear()
        except BaseException as error:
            self._owner.on_fatal(error)

    def _look(self, now: float) -> float:
        """Take in reports and ends, and say how long to wait for more."""
        while not self._silent.empty():
            name, pid = self._silent.get()
            named = [post for post in self.posts if post.orders.name == name]
            for each in (each for post in named for each in (post.process, post.predecessor)):
                if each and each.pid == pid:
                    each.kill()
        for process, kill_at in list(self._leaving.items()):
            process.flush()
            if any(isinstance(report, Done) for report in process.read()):
                self._leaving[process] = kill_at = min(kill_at, now + _EXIT_S)
            if process.has_ended() or now >= kill_at:
                process.bury()
                del self._leaving[process]
        for post in self.posts:
            self._attend(post, now)
        expected = frozenset(
            name for post in self.posts if self._is_on_its_way(post, now) for name in post.names
        )
        if expected != self._expected:
            self._expected = expected
            self._owner.on_expected(expected)
        due = [post.start_at for post in self.posts if not post.process and not self.stopping]
        has_unsent = any(process.has_unsent for process in self._processes())
        return min([now + (0.01 if has_unsent else _LOOK_EVERY_S), *due, *self._leaving.values()]) - now

    @staticmethod
    def _is_on_its_way(post: Post, now: float) -> bool:
        if post.is_trial or post.trouble or post.serving:
            return False
        return not post.process or now - post.process.started < LONGEST_LOAD_S

    def _attend(self, post: Post, now: float) -> None:
        if earlier := post.predecessor:
            earlier.read()
            if post.serving or earlier.has_ended():
                self._let_go(earlier, post)
                post.predecessor = None
        if not (process := post.process):
            return
        process.flush()
        has_ended = process.has_ended()
        for report in process.read():
            self._hear(post, process, report, now)
        if has_ended or process.has_ended():
            self._on_end(post, process, process.bury(), now)
        elif process.served_since is None:
            self._watch_start(post, process, now)
        elif process.health.stuck and not post.predecessor:
            post.predecessor = process
            self._on_end(post, process, "a run passed its run_timeout_s", now)

    @staticmethod
    def _watch_start(post: Post, process: ChildProcess, now: float) -> None:
        """Until a worker has joined, no broker can tell that it hangs."""
        if not process.is_stopped():
            process.ran_at = now
        elif now - process.ran_at > _STOPPED_FOR_S:
            process.kill()
        if (
            (post.ever_served or post.is_trial)
            and not process.obeyed
            and now - process.started > LONGEST_LOAD_S
        ):
            names = ", ".join(map(quoted, post.names)) or post.orders.name
            process.fault = Fault(f"{names} did not load within {LONGEST_LOAD_S:g} s")
            process.kill()

    def _hear(self, post: Post, process: ChildProcess, report: Report, now: float) -> None:
        match report:
            case Obeyed():
                process.obeyed = report
                post.loaded |= report.loaded
                post.loaded = {name: post.loaded[name] for name in post.names if name in post.loaded}
                for error in report.errors.values() if post.ever_served else ():
                    log.error("%s: %s", post.orders.name, error)
            case Health():
                process.health = report
            case Listening() if isinstance(orders := post.orders, GatewayAssignment):
                # A replacement listens on the same ports, also where the system chose them.
                post.orders = replace(orders, settings=replace(orders.settings, **report.addresses))
                process.health = Health(connected=True)
            case Fault():
                process.fault = report
        if process.health.connected and process.served_since is None:
            process.served_since, post.ever_served, post.failed_starts, post.trouble = now, True, 0, None
        self._owner.on_report(report)

    def _on_end(self, post: Post, process: ChildProcess, why: str, now: float) -> None:
        if process.fault and process.fault.final:
            self._owner.on_refusal(why)
        post.process, name = None, post.orders.name
        if post.is_trial:
            post.failed_starts += 1
            # Something else may have killed it, so one crash proves nothing.
            is_over = post.loaded or process.fault or post.failed_starts >= _CRASHES_IN_TRIAL
            post.start_at = math.inf if is_over else now
            if is_over and not post.loaded:
                post.trouble = why if process.fault else f"it crashed its process while loading: {why}"
            return
        if process.served_since is not None:
            if now - process.served_since >= HEALTHY_AFTER_S:
                post.failures = 0
        else:
            post.failed_starts += 1
            if post.names:
                self._owner.on_failed_start()
            if process.fault:
                post.trouble = why
            elif post.failed_starts >= _CRASHES_WHILE_LOADING:
                post.trouble = f"{name} crashed {post.failed_starts} times while loading: {why}"
                if post.names:
                    post.trouble += (
                        "; check that the models fit in memory, and try each with `inferlane check`"
                    )
        self._put_off(post, f"stopped: {why}", now, quietly=bool(post.trouble) and not post.ever_served)

    def _put_off(self, post: Post, what: str, now: float, quietly: bool = False) -> None:
        post.failures += 1
        delay = min(MAX_BACKOFF_S, FIRST_BACKOFF_S * 2 ** min(post.failures - 1, 16))
        post.start_at = now + delay
        if not (quietly or self.stopping):
            log.warning("%s %s; starting another in %.2f s", post.orders.name, what, delay)

    def _start_due(self) -> None:
        """Start a process for each empty post whose time has come. Repairs can be slow, and hold no lock."""
        for post in list(self.posts):
            if post.process or time.monotonic() < post.start_at or self.stopping:
                continue
            try:
                self._owner.repair(post.names)
                with self.changed:
                    if post in self.posts and not self.stopping:
                        level, as_json = self._logs
                        start = Start(post.orders, self._folders, level, as_json)
                        post.process = ChildProcess(self._command, start, time.monotonic())
            except (OSError, SetupError) as error:
                with self.changed:
                    post.failed_starts += 1
                    if post.is_trial or post.failed_starts >= _CRASHES_WHILE_LOADING:
                        post.trouble = f"{post.orders.name} could not be started: {error}"
                    self._put_off(post, f"could not be started: {error}", time.monotonic())
            self._wakeup.set()
