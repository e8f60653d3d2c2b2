"""A worker's threads, simulated around the real `Worker`."""

import math

from inferlane_schemas.wire import codec
from inferlane_schemas.wire.common import Goodbye, Heartbeat, Reset, Shared, Welcome
from inferlane_schemas.wire.worker import Jobs, Recall, Released, Standby
from inferlane_worker.batching.text_intake import TextReplica
from inferlane_worker.io.arrivals import Arrivals
from inferlane_worker.running.assembly import assemble
from inferlane_worker.running.runner import run
from inferlane_worker.worker import Worker
from tests.simulation.nodes.peer import TO_WORKER, Peer
from tests.simulation.services import POISON, served_by


class Crash(Exception):
    pass


class WorkerNode(Peer):
    def __init__(self, hubs, batching, hangs):
        """With `hangs`, poison makes an execution last for ever instead of ending the process."""
        super().__init__(hubs)
        self._config, self._batching, self._hangs = hubs[0].config, batching, hangs
        self._shares_memory = self.world.random.random() < 0.8
        self._execution_s = self.world.random.choice([0.0002, 0.002, 0.008, 0.025])
        self._row_s = self.world.random.choice([0, 0.0005])
        self._spent_s = 0.0
        self._other_ports = set()
        self._boot()

    def _boot(self):
        # For each batch being executed: when that ends, and its result.
        self._running, self._has_news = {}, False
        self._acted, self._unread_since = 0.0, math.inf
        self.worker = Worker(self.world.random.randbytes(4).hex(), 1, "cpu", 1, clock=self._clock)
        for replica in self._served().values():
            self.worker.serve(replica)
        for dialer in self.dialers:
            dialer.welcome = None
        self.dial()

    def _served(self):
        served = served_by(self._config, self._batching, self._before_execution, self._other_ports)
        return {each.model.name: each for each in served}

    def reload(self, config=None, flip_ports_of=None):
        """Serve new versions of all in the configuration, and nothing else."""
        self._config = config or self._config
        self._other_ports ^= {flip_ports_of}
        served = self._served()
        for name in self.worker.models.keys() - served.keys():
            self.worker.withdraw(name)
        for each in served.values():
            self.worker.serve(each)
        self.alarm.set(self.world.now)

    def listens(self):
        """During an execution, messages wait in their sockets until it ends or the worker next looks."""
        return not self._running

    def turn(self):
        if self.world.reads_late and self._running and self.alive and not self.is_stalled:
            self._unread_since = self._acted
            self._finish_due(self.world.now)
        super().turn()

    def validate(self):
        self.worker.validate()
        waits = self._running or self.worker.wake_at < math.inf
        assert self.worker.idle or waits or self._has_news or not self.alive, (
            "a worker idles with work in hand"
        )

    def _before_execution(self, x, config):
        rows = len(x)
        assert rows <= config.get("max_batch", math.inf), f"a batch of {rows} rows, with {config}"
        assert rows in config.get("batch_sizes", [rows]), f"a batch of {rows} rows, with {config}"
        self._spent_s += self._execution_s + rows * self._row_s
        if POISON in x:
            raise Crash

    def _clock(self):
        return self.world.now + self._spent_s

    def on_dialed(self, dialer):
        dialer.state = self.worker.add_broker(
            self.world.changes.randbytes(4).hex(), self.world.memory.attach, self.world.memory.create
        )
        dialer.beat, dialer.dismissed, dialer.arrivals = self.world.now, False, Arrivals()
        dialer.hub.open_pulse(dialer)

    def on_dropped(self, dialer):
        self.worker.remove_broker(dialer.state)
        dialer.welcome = None

    def kill(self):
        if self.alive:
            super().kill()
            self.world.after(self.world.random.choice([0.01, 0.1]), self._boot)

    def stop(self):
        if self.alive and not self.stopping:
            self.stopping = True
            for dialer in self.dialers:
                if dialer.welcome:
                    dialer.connection.up(codec.encode(Goodbye()))
                elif dialer.connection:
                    dialer.drop()
            self.alarm.set(self.world.now)

    def _finish_due(self, now):
        for batch, (ends, result) in list(self._running.items()):
            if ends <= now and self.alive:
                del self._running[batch]
                if result:
                    self._check_memory(batch)
                    self.worker.finish(batch, result, now)
                    self._has_news = True
                else:
                    self.world.seen["poisoned"] += 1
                    self.kill()

    def act(self, now):
        self._finish_due(now)
        self._has_news, self._acted, self._unread_since = False, now, math.inf
        if not self.alive:
            return
        if self.worker.watch_executions(now):
            self.world.seen.update(["poisoned", "hung"])
            self._running = {b: end for b, end in self._running.items() if not b.abandoned}
            # Its supervisor replaces it.
            self.world.after(self.world.changes.choice([0.001, 0.05]), self._stop_if_still, self.worker)
        while batch := self.worker.next_batch(now, hurry=self.stopping):
            self._begin(batch, now)
        ends = (min(ends, now + 0.1) for ends, _ in self._running.values())
        self.alarm.set(min([self.worker.wake_at, *ends]))
        for dialer in self.dialers:
            if dialer.connection:
                self._send(dialer, now)
        serving = any(dialer.welcome and not dialer.dismissed for dialer in self.dialers)
        if self.stopping and self.worker.idle and not self._running and not serving:
            self.hang_up()

    def _stop_if_still(self, worker):
        if worker is self.worker:
            self.stop()

    def _begin(self, batch, now):
        self.world.seen["side by side"] += bool(self._running)
        self.world.seen["mixed batch"] += len({piece.broker for piece in batch.pieces}) > 1
        self.world.seen["text batch"] += isinstance(batch.replica, TextReplica)
        self._spent_s = 0.0
        self._check_memory(batch)
        self.worker.begin(batch, now)
        try:
            result = run(assemble(batch, self._clock), self._clock)
        except Crash:
            result = None
        self._spent_s = self._spent_s or self._execution_s
        self._running[batch] = (math.inf if self._hangs and not result else self._clock(), result)

    def _check_memory(self, batch):
        for dialer in self.dialers:
            for piece in batch.pieces if dialer.shared else ():
                for view, sent in dialer.shared.get(piece.job, ()) if piece.broker is dialer.state else ():
                    assert view == sent, "a worker reads another request's values from a slot that was reused"

    def handle(self, dialer, parts):
        self._has_news = True
        message, payload = TO_WORKER.decode(parts)
        match message:
            case Jobs():
                self.world.seen["final retry"] += any(job.final_retry for job in message.jobs)
                self.world.seen["shared job"] += any(job.places for job in message.jobs)
                self.world.seen["chained job"] += any(job.links for job in message.jobs)
                now = self.world.now
                arrived = dialer.arrivals.time_of(message.sent, self._unread_since, now)
                self.world.seen["late job"] += arrived < now
                self.worker.on_jobs(dialer.state, message, payload, arrived)
            case Recall():
                self.world.seen["recall"] += 1
                self.worker.on_recall(dialer.state, message)
            case Welcome():
                dialer.welcome = message
                dialer.connection.up(codec.encode(Shared(self._shares_memory)))
            case Released():
                self.world.seen["lent result" if message.reusable else "forfeited result"] += 1
                dialer.state.lender.on_released(message)
            case Shared():
                dialer.state.lender.arena.on_reply(message.accepted)
            case Standby():
                self.world.seen["standby"] += 1
            case Goodbye():
                dialer.dismissed = True
            case Reset():
                self.world.seen["worker reset"] += 1
                dialer.drop()

    def _send(self, dialer, now):
        for parts in self.worker.outgoing(dialer.state):
            dialer.connection.up(parts)
        if dialer.welcome:
            if now >= dialer.beat + dialer.welcome.heartbeat_ms / 1000:
                dialer.beat = now
                dialer.connection.up(codec.encode(Heartbeat()))
            self.alarm.set(dialer.beat + dialer.welcome.heartbeat_ms / 1000)
