"""The worker's two threads.

The main thread receives, runs and answers, so a lone request crosses no thread. While it is inside a model,
the keeper has the sockets: it receives, sends heartbeats, assembles the next batch for an accelerator, and
ends the process if the run outlasts its limit. `_lock` says whose turn it is.
"""

import logging
import os
import select
import threading
import time
from contextlib import suppress

from inferlane_schemas.codec import Frames
from inferlane_schemas.errors import InferenceError, SetupError, quoted
from inferlane_schemas.messages import Signature
from inferlane_schemas.waiting import Waiter
from inferlane_schemas.wakeup import Wakeup
from inferlane_worker.assembly import Staged, stage
from inferlane_worker.calling import NO_BROKER, outcome
from inferlane_worker.links import Links
from inferlane_worker.runner import run
from inferlane_worker.served import Served
from inferlane_worker.work import Batch

log = logging.getLogger("inferlane.worker")
clock = time.monotonic

EXIT_STUCK = 3
# The keeper is woken at once for a run expected to take this long; otherwise it looks in by itself.
_LONG_RUN_S = 0.002
# Brief runs follow one another for this long before their answers go out together.
_ANSWER_EVERY_S = 0.0005


class WorkerLoop:
    def __init__(self, links: Links) -> None:
        self.wakeup = Wakeup()
        self._links = links
        self._worker = links.worker
        self._lock = threading.Lock()
        self._keeper_wakeup = Wakeup()
        self._running: tuple[Batch, float] | None = None
        self._staged: Staged | None = None
        self._stopping = self._stopped = self._ran_alone = False

    def stop(self) -> None:
        """Finish what is held, then return from `run`. Safe in a signal handler."""
        self._stopping = True
        self.wakeup.set()
        self._keeper_wakeup.set()

    def switch(self, served: Served) -> None:
        with self._lock:
            self._worker.serve(served)
        self.wakeup.set()

    def call(
        self, model: str, tensors: Signature, frames: Frames, deadline: float, priority: int
    ) -> tuple[Signature, Frames]:
        """For a function that this loop is running. The keeper receives the reply."""
        with self._lock:
            if not (link := self._running and self._links.of(self._running[0].pieces[0].account)):
                raise InferenceError(NO_BROKER.code, NO_BROKER.message)
            mailbox = link.call(model, tensors, frames, deadline - clock(), priority)
        self._keeper_wakeup.set()
        return outcome(mailbox)

    def run(self) -> None:
        keeper = threading.Thread(target=self._keep, name="keeper", daemon=True)
        keeper.start()
        try:
            with self._lock:
                self._serve()
        finally:
            self._stopped = True
            self._keeper_wakeup.set()
            keeper.join()

    def _serve(self) -> None:
        links, worker, check, waiter = self._links, self._worker, False, Waiter()
        while True:
            self._exchange(check)
            exchanged, check = clock(), False
            if self._run_next(exchanged):
                while (now := clock()) - exchanged < _ANSWER_EVERY_S and self._run_next(now):
                    pass
                continue
            if worker.has_answers:
                continue
            if links.leaving and worker.idle and not links.serving:
                return
            timeout = min(links.wake_at, worker.wake_at) - clock()
            fds = links.fds
            self._lock.release()
            try:
                ready = waiter.wait((*fds, self.wakeup.fd), timeout, eager=self._ran_alone)
            finally:
                self._lock.acquire()
            check = len(ready) != 1 or ready[0] not in fds[::2]
            if self.wakeup.fd in ready:
                self.wakeup.clear()

    def _exchange(self, check: bool) -> None:
        if self._stopping and not self._links.leaving:
            self._links.leave()
        self._links.exchange(clock(), check)
        while self._worker.notices:
            log.warning("%s", self._worker.notices.pop())

    def _run_next(self, now: float) -> bool:
        worker, staged, self._staged = self._worker, self._staged, None
        if not (batch := staged.batch if staged else worker.next_batch(now, hurry=self._stopping)):
            return False
        kind = batch.pieces[0].plan.kind
        long = not kind.cost.observed or kind.cost.expected(batch.rows) > _LONG_RUN_S
        self._running, self._ran_alone = (batch, now), batch.is_one_request
        self._lock.release()
        try:
            if long:
                self._keeper_wakeup.set()
            ran = run(staged or stage(batch, clock), clock)
        finally:
            self._lock.acquire()
            self._running = None
        worker.finish(batch, ran, clock())
        return True

    def _keep(self) -> None:
        links = self._links
        while not self._stopped:
            fds, timeout = [self._keeper_wakeup.fd], links.heartbeat_s / 2
            if self._running and self._lock.acquire(timeout=timeout):
                try:
                    if self._running:
                        self._attend(*self._running)
                        fds += links.fds
                finally:
                    self._lock.release()
            elif links.beat_if_overdue(clock()):
                # Sending may have swallowed the signal that the main thread waits for.
                self.wakeup.set()
            # The main thread may close the socket meanwhile.
            with suppress(OSError):
                if self._keeper_wakeup.fd in select.select(fds, [], [], timeout)[0]:
                    self._keeper_wakeup.clear()

    def _attend(self, batch: Batch, started: float) -> None:
        model = batch.served.model
        if clock() - started > model.config.run_timeout_s:
            # Nothing can interrupt a run inside one operator.
            log.error(
                "model %s has run one batch for over %g s, its run_timeout_s; ending this worker",
                quoted(model.name),
                model.config.run_timeout_s,
            )
            os._exit(EXIT_STUCK)
        try:
            self._exchange(check=True)
            self._worker.still_running(batch, clock() - started)
            self._exchange(check=False)
        except SetupError as error:
            log.error("%s", error)
            os._exit(1)
        if model.accelerated and not self._staged and (following := self._worker.full_batch(clock())):
            self._staged = stage(following, clock)
