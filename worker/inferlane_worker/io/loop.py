"""The worker's threads, which drive `Worker` and `Connections` with the real clock.

The main thread receives, executes and answers, so a lone request crosses no thread. It holds `_lock` except
while it waits or is inside a model, and only the lock's holder touches the worker or the sockets. While the
main thread is inside a model, the background thread receives, sends heartbeats, and assembles the next batch
for an accelerator. It also hands other models' batches to side threads, if they should not wait. Waking it
costs as much as a small batch, so where it could only receive, messages wait in their socket for a while.

After `stop`, the loop says goodbye, and returns once no broker may send work and none is left. An execution
past its time limit cannot be interrupted. Its thread is left behind, the other models serve on, and
`is_stuck` asks for a new process. A stuck loop ends the process itself, since its thread may never return.
"""

import logging
import math
import os
import threading
import time
from collections.abc import Callable
from queue import SimpleQueue
from typing import NoReturn

from inferlane_schemas.errors import InferenceError, quoted
from inferlane_schemas.wire.codec import Parts
from inferlane_schemas.wire.common import Signature
from inferlane_schemas.wire.worker import Call
from inferlane_transport.polling import Waiter, Wakeup
from inferlane_worker.batching.batch import Batch
from inferlane_worker.io.connection import NO_BROKER
from inferlane_worker.io.connections import Connections
from inferlane_worker.models.model import Model
from inferlane_worker.running.assembly import AssembledBatch, assemble
from inferlane_worker.running.runner import run

log = logging.getLogger("inferlane.worker")
clock = time.monotonic

EXIT_STUCK = 3
# Executions briefer than this never wake the background thread for their own sake.
_LONG_EXECUTION_S = 0.002
# How often the background thread wakes by itself while executions are frequent, and how often it checks them.
_LOOK_EVERY_S = 0.04
# With one model, no other's batch depends on that, and it only looks for an execution that has stalled.
_LOOK_ALONE_S = 0.15
# Brief executions follow one another for this long before their answers go out together.
_ANSWER_EVERY_S = 0.0005


def _is_accelerated(batch: Batch) -> bool:
    return isinstance(model := batch.replica.model, Model) and model.accelerated


class WorkerLoop:
    def __init__(self, connections: Connections, die: Callable[[BaseException], NoReturn]) -> None:
        """`die` ends the process, for an error in a thread other than the caller's."""
        self.wakeup = Wakeup()
        self.is_stuck = False
        self._connections = connections
        self._worker = connections.worker
        self._die = die
        self._lock = threading.Lock()
        self._background_wakeup = Wakeup()
        # The main thread's batch, and when it last began one.
        self._running: Batch | None = None
        self._ran_at = 0.0
        # The main thread's next batch, if the background thread has assembled it.
        self._staged: AssembledBatch | None = None
        self._aside: SimpleQueue[Batch] = SimpleQueue()
        self._idle_side_threads = 0
        self._stopping = self._at_once = self._stopped = self._is_eager = False

    def stop(self, at_once: bool = False) -> None:
        """Finish what is held, or with `at_once` only the executions under way. Safe in a signal handler."""
        self._stopping, self._at_once = True, at_once or self._at_once
        self._wake()

    def change(self, action: Callable[[], None]) -> None:
        """Change the worker from another thread."""
        with self._lock:
            action()
        self._wake()

    def _wake(self) -> None:
        self.wakeup.set()
        self._background_wakeup.set()

    def call(self, call: Call, parts: Parts, deadline: float) -> tuple[Signature, Parts]:
        """For a function that this loop is running. The background thread receives the reply."""
        with self._lock:
            if not (connection := self._running and self._connections.of(self._running.pieces[0].broker)):
                raise InferenceError(NO_BROKER.code, NO_BROKER.message)
            mailbox = connection.call(call, parts, deadline - clock())
        self._background_wakeup.set()
        reply, payload = mailbox.get()
        if reply.error:
            raise InferenceError(reply.error.code, reply.error.message)
        return reply.tensors, payload

    def run(self) -> None:
        background = self._start(self._work_in_background, "background")
        try:
            with self._lock:
                self._serve()
        finally:
            self._stopped = True
            self._background_wakeup.set()
            background.join()

    def _start(self, work: Callable[[], None], name: str) -> threading.Thread:
        def guarded() -> None:
            try:
                work()
            except BaseException as error:
                self._die(error)

        thread = threading.Thread(target=guarded, name=name, daemon=True)
        thread.start()
        return thread

    # The main thread

    def _serve(self) -> None:
        connections, worker, waiter = self._connections, self._worker, Waiter()
        check = has_run = False
        while True:
            if worker.executions:
                self._watch_executions()
            self._exchange(check, has_run)
            exchanged, check = clock(), False
            if has_run := self._run_next(exchanged):
                while (
                    not worker.idle and (now := clock()) - exchanged < _ANSWER_EVERY_S and self._run_next(now)
                ):
                    pass
                continue
            if worker.has_answers:
                continue
            if connections.leaving and self._end_if_done():
                return
            timeout = min(connections.wake_at, worker.wake_at) - clock()
            if worker.executions:
                timeout = min(timeout, _LOOK_EVERY_S)
            fds = connections.fds
            self._lock.release()
            try:
                ready = waiter.wait((*fds, self.wakeup.fd), timeout, eager=self._is_eager)
            finally:
                self._lock.acquire()
            # Unless one socket's message was the only cause to wake, a connection may have broken.
            check = len(ready) != 1 or ready[0] not in fds[::2]
            if self.wakeup.fd in ready:
                self.wakeup.clear()

    def _run_next(self, now: float) -> bool:
        worker, assembled, self._staged = self._worker, self._staged, None
        if assembled and assembled.batch.abandoned:
            assembled = None
        if not (batch := assembled.batch if assembled else worker.next_batch(now, hurry=self._stopping)):
            return False
        cost = batch.pieces[0].layout.batch_class.cost
        expected_s = cost.expected(batch.rows) if cost.observed else math.inf
        if expected_s > _LONG_EXECUTION_S and worker.has_answers:
            self._connections.send_answers()
        wake_background = self._needs_background(batch, expected_s, now - self._ran_at)
        worker.begin(batch, now)
        self._running, self._ran_at = batch, now
        # Polling for the next request pays only if it saves much of that request's time.
        self._is_eager = expected_s < _LONG_EXECUTION_S and batch.is_one_request
        self._lock.release()
        try:
            if wake_background:
                self._background_wakeup.set()
            result = run(assembled or assemble(batch, clock), clock)
        finally:
            self._lock.acquire()
            self._running = None
        worker.finish(batch, result, clock())
        return True

    def _needs_background(self, batch: Batch, expected_s: float, idle_s: float) -> bool:
        """After a pause the background thread sleeps longer, and must be woken to resume its looks."""
        if len(self._worker.models) > 1:
            return expected_s > _LONG_EXECUTION_S or idle_s > _LOOK_EVERY_S
        return expected_s > _LONG_EXECUTION_S and (
            max(expected_s, idle_s) > _LOOK_ALONE_S or _is_accelerated(batch)
        )

    # Whichever thread has the sockets

    def _exchange(self, check: bool, was_away: bool = False) -> None:
        if self._stopping and (self._at_once or not self._connections.leaving):
            self._connections.leave(self._at_once)
        self._connections.exchange(clock(), check, was_away)
        while self._worker.notices:
            log.warning("%s", self._worker.notices.pop())

    def _watch_executions(self) -> None:
        for replica in self._worker.watch_executions(clock()):
            log.error(
                "%s has run one batch for over %g s, its run_timeout_s; this worker must be replaced",
                quoted(replica.model.name),
                replica.run_timeout_s,
            )
            self.is_stuck = True
            self._stopping = self._stopping or not self._worker.models

    def _end_if_done(self) -> bool:
        if not self._worker.idle or self._connections.serving:
            return False
        if self.is_stuck:
            self._connections.close()
            os._exit(EXIT_STUCK)
        return True

    # The background thread and the side threads

    def _work_in_background(self) -> None:
        connections, waiter, is_asked = self._connections, Waiter(), False
        while not self._stopped:
            fds, timeout = [self._background_wakeup.fd], connections.heartbeat_s / 2
            is_alone, since_s = len(self._worker.models) <= 1, clock() - self._ran_at
            if since_s < 2 * (every_s := _LOOK_ALONE_S if is_alone else _LOOK_EVERY_S):
                timeout = min(timeout, every_s)
            is_needed = is_asked or not is_alone or since_s > _LOOK_EVERY_S
            if is_needed and self._running and self._lock.acquire(timeout=timeout):
                try:
                    if self._running:
                        self._stand_in(self._running)
                        fds += connections.fds
                        timeout = min(timeout, _LOOK_EVERY_S, self._worker.wake_at - clock())
                finally:
                    self._lock.release()
            ran_at = self._ran_at
            if is_woken := self._background_wakeup.fd in waiter.wait(fds, timeout, eager=False):
                self._background_wakeup.clear()
            is_asked = is_woken or (is_asked and ran_at == self._ran_at)

    def _stand_in(self, batch: Batch) -> None:
        """Do the main thread's other work while it executes `batch`."""
        worker = self._worker
        self._exchange(check=True, was_away=True)
        self._watch_executions()
        self._exchange(check=False)
        while other := worker.next_batch(clock(), hurry=self._stopping):
            self._run_aside(other)
        if worker.has_answers or (self._stopping and not self._connections.leaving):
            self._background_wakeup.set()
        elif self._connections.leaving:
            self._end_if_done()
        may_stage = _is_accelerated(batch) and not self._staged
        if may_stage and (following := worker.take_ahead(batch.replica, clock())):
            self._staged = assemble(following, clock)

    def _run_aside(self, batch: Batch) -> None:
        self._worker.begin(batch, clock())
        self._aside.put(batch)
        if self._idle_side_threads:
            self._idle_side_threads -= 1
        else:
            self._start(self._work_aside, "side")

    def _work_aside(self) -> None:
        while True:
            self._finish_aside(self._aside.get())
            self._wake()

    def _finish_aside(self, batch: Batch) -> None:
        result = run(assemble(batch, clock), clock)
        with self._lock:
            self._worker.finish(batch, result, clock())
            self._idle_side_threads += 1
